"""The same actions, played on a single gymnasium env under SB3's wrappers, give the same game."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv, MaxAndSkipEnv, WarpFrame
from stable_baselines3.common.monitor import Monitor

NO_HELP = {"noop_max": 0, "fire_reset": False}


def oracle(game, frame_skip=4, size=84):
    env = gym.make(f"{game}NoFrameskip-v4", obs_type="grayscale")
    env = MaxAndSkipEnv(env, frame_skip) if frame_skip > 1 else env
    # Pooling in grey, as ale-py does; WarpFrame wants three channels.
    space = gym.spaces.Box(0, 255, (*env.observation_space.shape, 3), np.uint8)
    env = WarpFrame(gym.wrappers.TransformObservation(env, lambda grey: np.dstack([grey] * 3), space), size, size)
    env.reset(seed=0)
    return env


def assert_same_frame(ours, theirs):
    # The two resizers may round differently.
    assert np.abs(ours.astype(int) - theirs[..., 0]).max() <= 1


@pytest.mark.parametrize(("game", "n_life_ends"), [("Breakout", 4), ("MsPacman", 2)])
def test_a_training_game_matches_sb3s_wrappers(make, game, n_life_ends):
    env, reference = make(game, **NO_HELP), ClipRewardEnv(EpisodicLifeEnv(Monitor(oracle(game))))
    previous = env.reset()
    assert_same_frame(previous[0, -1], reference.reset()[0])
    assert not previous[0, :-1].any()
    life_ends = clipped_total = 0
    while True:
        action = env.action_space.sample()
        obs, reward, done, (info,) = env.step(np.array([action]))
        frame, expected_reward, terminated, _, expected_info = reference.step(action)
        assert (reward[0], done[0], info["TimeLimit.truncated"]) == (expected_reward, terminated, False)
        assert ("terminal_observation" in info) == terminated
        np.testing.assert_array_equal(info.get("terminal_observation", obs[0])[:-1], previous[0, 1:])
        clipped_total += reward[0]
        if "episode" in expected_info:
            break
        assert "episode" not in info
        assert info["lives"] == expected_info["lives"]
        assert_same_frame(obs[0, -1], frame)
        if terminated:
            life_ends += 1
            np.testing.assert_array_equal(info["terminal_observation"], obs[0])
        previous = obs

    assert life_ends == n_life_ends
    assert [info["episode"][key] for key in "rl"] == [expected_info["episode"][key] for key in "rl"]
    assert game == "Breakout" or info["episode"]["r"] >= 10 * clipped_total > 0
    assert not obs[0, :-1].any()


def test_evaluation_gives_raw_rewards_and_plays_on_after_a_lost_life(make):
    env, reference = make("MsPacman", training=False, **NO_HELP), oracle("MsPacman")
    env.reset()
    rewards, info = [], {"life_lost": False}
    while not info["life_lost"]:
        action = env.action_space.sample()
        _, reward, done, (info,) = env.step(np.array([action]))
        assert (reward[0], done[0]) == reference.step(action)[1:3]
        rewards.append(reward[0])
    assert max(rewards) >= 10


@pytest.mark.parametrize(
    ("env_id", "frame_skip"), [("Breakout", 1), ("ALE/Breakout-v5", 4), ("BreakoutNoFrameskip-v4", 3)]
)
def test_the_frame_limit_truncates_on_the_true_last_frame(make, env_id, frame_skip):
    settings = {"frame_skip": frame_skip, "screen_size": 64, "n_stack": 2, "sticky_action_probability": 0}
    env = make(env_id, max_episode_frames=24, **settings, **NO_HELP)
    reference = oracle("Breakout", frame_skip, size=64)
    first = env.reset()
    assert first.shape == (1, 2, 64, 64)
    actions = [1] + [2] * (24 // frame_skip - 1)
    dones = []
    for action in actions:
        obs, _, done, (info,) = env.step(np.array([action]))
        assert_same_frame(info.get("terminal_observation", obs[0])[-1], reference.step(action)[0])
        dones.append(done[0])
    assert dones == [False] * (len(actions) - 1) + [True]
    assert info["TimeLimit.truncated"] and info["episode"]["l"] == len(actions)
    assert (info["terminal_observation"][0] != info["terminal_observation"][1]).any()
    np.testing.assert_array_equal(obs, first)


def test_color_render_without_max_pool_is_the_emulators_screen(make):
    env = make("Breakout", color_render=True, max_pool=False, **NO_HELP)
    reference = gym.make("ALE/Breakout-v5", repeat_action_probability=0.0)
    env.reset()
    reference.reset(seed=0)
    for action in [1, 2, 2, 3, 0, 3]:
        env.step(np.array([action]))
        np.testing.assert_array_equal(env.render(), reference.step(action)[0])
