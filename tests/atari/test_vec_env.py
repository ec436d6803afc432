import os
import sys

import cv2
import numpy as np
import psutil
import pytest

from sb3_ext.atari.vec_env import covers_every_core, fire_steps


def play(env, n_steps):
    """The observations of a reset and of `n_steps` fixed actions."""
    actions = np.random.default_rng(0).integers(env.action_space.n, size=(n_steps, 1)).repeat(env.num_envs, axis=1)
    return np.stack([env.reset()] + [env.step(action)[0] for action in actions])


def idle(env):
    return env.step(np.zeros(env.num_envs, dtype=int))


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [("Breakout", {}), ("Breakout", {"training": False}), ("ALE/Breakout-v5", {"frame_skip": 1})],
)
def test_an_agent_that_never_fires_finishes_games_of_breakout(make, env_id, settings):
    env = make(env_id, **settings)
    env.reset()
    infos = [idle(env)[3][0] for _ in range(1200 // settings.get("frame_skip", 4))]
    assert sum("episode" in info for info in infos) == 2


def test_breakout_stalls_without_fire_reset(make):
    env = make("Breakout", fire_reset=False)
    env.reset()
    assert {idle(env)[3][0]["lives"] for _ in range(60)} == {5}


@pytest.mark.parametrize(("sticky", "frame_skip", "steps"), [(0, 4, 1), (0.01, 4, 1), (0.25, 4, 2), (0.25, 1, 7)])
def test_fire_is_held_longer_under_sticky_actions(sticky, frame_skip, steps):
    assert fire_steps(sticky, frame_skip) == steps


def test_fire_replaces_only_the_first_action_and_not_in_the_callers_array(make):
    env, by_hand = make("Breakout"), make("Breakout", fire_reset=False)
    env.reset()
    by_hand.reset()
    actions = np.array([2])
    for expected in [1, 2, 2, 2]:
        np.testing.assert_array_equal(env.step(actions)[0], by_hand.step(np.array([expected]))[0])
    assert actions[0] == 2


def test_a_life_lost_at_the_frame_limit_is_terminal(make):
    # An idle paddle misses the first ball in frame 97.
    env = make("Breakout", noop_max=0, max_episode_frames=100)
    env.reset()
    obs, _, done, (info,) = [idle(env) for _ in range(25)][-1]
    assert done[0] and info["life_lost"] and "episode" in info and not info["TimeLimit.truncated"]
    assert info["terminal_observation"][0].any() and not obs[0, 0].any()


def test_each_env_plays_its_own_game_and_outputs_are_never_overwritten(make):
    settings = {"max_episode_frames": 130}
    together, alone = make("ALE/Breakout-v5", 2, n_threads=2, **settings), make("ALE/Breakout-v5", seed=1, **settings)
    together.reset()
    alone.reset()
    kept, ends = [], set()
    for actions in np.random.default_rng(0).integers(4, size=(100, 2)):
        obs, rewards, dones, infos = together.step(actions)
        expected_obs, _, expected_done, (expected_info,) = alone.step(actions[1:])
        assert obs.flags.c_contiguous and obs[0] in together.observation_space and rewards.dtype == np.float32
        assert dones[1] == expected_done[0]
        ends.add(tuple(info["TimeLimit.truncated"] for info in infos))
        kept.append((obs[1], expected_obs[0].copy()))
        if dones[1]:
            kept.append((infos[1]["terminal_observation"], expected_info["terminal_observation"].copy()))
    assert {(True, False), (False, True)} <= ends
    assert all(np.array_equal(*pair) for pair in kept)


def test_a_seed_repeats_a_run_once_whatever_came_before(make):
    env = make("ALE/Pong-v5", seed=2**32 - 1)
    first = play(env, 30)
    assert not np.array_equal(play(env, 30), first)
    env.step_async(np.array([2]))
    env.seed(2**32 - 1)
    np.testing.assert_array_equal(play(env, 30), first)


@pytest.mark.parametrize(
    ("env_id", "settings", "random"),
    [
        ("Breakout", {}, False),
        ("BreakoutNoFrameskip-v4", {}, False),
        ("ALE/Breakout-v5", {}, True),
        ("BreakoutNoFrameskip-v0", {}, True),
        ("Breakout", {"sticky_action_probability": 0.25}, True),
    ],
)
def test_sticky_actions_follow_the_id_unless_given(make, env_id, settings, random):
    games = play(make(env_id, 2, noop_max=0, **settings), 20)
    assert np.array_equal(games[:, 0], games[:, 1]) != random


def test_games_start_after_zero_to_noop_max_frames(make):
    env = make("Pong", noop_max=2, frame_skip=1, max_episode_frames=5)
    env.reset()
    infos = [idle(env)[3][0] for _ in range(100)]
    assert {5 - info["episode"]["l"] for info in infos if "episode" in info} == {0, 1, 2}


def test_the_colour_twin_stays_in_step_through_resets_without_a_seed(make):
    env = make("ALE/Breakout-v5", 2, seed=None, color_render=True, max_pool=False, max_episode_frames=130)
    env.reset()
    for actions in np.random.default_rng(0).integers(4, size=(80, 2)):
        for stack, image in zip(env.step(actions)[0], env.get_images(), strict=True):
            grey = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (84, 84), interpolation=cv2.INTER_AREA)
            assert np.abs(grey.astype(int) - stack[-1]).max() <= 2


def test_the_default_render_tiles_the_agents_newest_frames(make):
    env = make("Pong", 2)
    newest = play(env, 3)[-1, :, -1]
    np.testing.assert_array_equal(env.render(), np.dstack([np.vstack(newest)] * 3))
    assert (env.render_mode, env.metadata["render_fps"], env.unwrapped.metadata["render_fps"]) == ("rgb_array", 15, 15)


def test_attributes_and_methods_of_the_games(make):
    env = make("Breakout", 2, full_action_space=True)
    assert env.action_space.n == 18
    assert env.get_attr("render_mode") == ["rgb_array"] * 2
    assert [meanings[:3] for meanings in env.env_method("get_action_meanings", indices=1)] == [["NOOP", "FIRE", "UP"]]
    assert env.has_attr("spec") and not env.has_attr("action_masks")
    env.reset()
    assert env.reset_infos == [{"lives": 5}] * 2
    with pytest.raises(AttributeError, match="frameskip"):
        env.set_attr("frameskip", 2)
    with pytest.raises(ValueError, match="options"):
        env.set_options({"difficulty": 1})


def test_calls_that_would_hang_the_emulators_are_refused(make):
    env = make("Breakout")
    with pytest.raises(RuntimeError, match="reset"):
        idle(env)
    env.reset()
    for actions in [[4], [-1], [0, 0], [0.5]]:
        with pytest.raises(ValueError, match=r"actions .* from 0 to 3"):
            env.step(np.array(actions))
    with pytest.raises(RuntimeError, match="No step is running"):
        env.step_wait()
    env.step_async(np.array([0]))
    with pytest.raises(RuntimeError, match="already running"):
        idle(env)


def test_close_stops_the_threads_even_during_a_step(make):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    env = make("Pong", 2, n_threads=1)
    (worker,) = threads() - before
    env.reset()
    env.step_async(np.array([0, 0]))
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()
    # The kernel lists a joined thread for a moment longer.
    assert any(worker not in threads() for _ in range(1000))


@pytest.mark.skipif(sys.platform != "linux", reason="threads are pinned on Linux only")
@pytest.mark.parametrize(
    ("n_threads", "allowed", "pinned"), [(4, 4, True), (16, 4, True), (3, 4, False), (4, 2, False)]
)
def test_threads_are_pinned_only_when_they_fill_the_whole_machine(monkeypatch, n_threads, allowed, pinned):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)))
    assert covers_every_core(n_threads) == pinned
