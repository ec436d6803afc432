"""``from_spaces``, ``act`` and ``observe``."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

from sb3_ext import QRTD, DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from sb3_ext.off_policy import learner
from tests.agents import assert_same_weights, every_agent, has_changed, small, weights
from tests.envs import Counter, Noise, assert_only_true_counter_windows, image_space
from tests.off_policy.test_masks import Forbidding


class FromSpaces:
    """Lets ``small`` build a model with no env."""

    def __init__(self, agent, **extra):
        self.agent, self.extra = agent, extra

    def __call__(self, policy, env, policy_kwargs, **kwargs):
        quantiles = {"n_quantiles": 8} if self.agent is PrioritizedQRDQN else {}
        spaces = env.observation_space, env.action_space
        return self.agent.from_spaces(policy, *spaces, policy_kwargs=policy_kwargs | quantiles, **kwargs | self.extra)


def drive(model, env, n_steps, obs=None, overrule=lambda action: action):
    """A user's loop. Returns the observation to carry on from."""
    masks = getattr(env, "action_masks", lambda: None)
    obs = env.reset(seed=0)[0] if obs is None else obs
    for _ in range(n_steps):
        action = overrule(model.act(obs, masks()))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        model.observe(obs, action, reward, next_obs, terminated, truncated, masks())
        obs = env.reset()[0] if terminated or truncated else next_obs
    return obs


@every_agent
@pytest.mark.parametrize(
    ("make", "policy"),
    [
        (lambda: gym.make("CartPole-v1"), "MlpPolicy"),
        (lambda: Forbidding(reports_final_mask=True), "MlpPolicy"),
        (lambda: Noise(spaces.Dict(grid=image_space(7, 7, 3), cell=spaces.Discrete(3))), "MultiInputPolicy"),
    ],
)
def test_the_loop_gives_the_weights_that_learn_gives(agent, make, policy):
    whole = small(agent, make(), policy).learn(200)
    looped = small(FromSpaces(agent, total_timesteps=200), make(), policy)
    drive(looped, make(), 200)
    assert_same_weights(looped, whole)
    assert [(e["r"], e["l"]) for e in looped.ep_info_buffer] == [(e["r"], e["l"]) for e in whole.ep_info_buffer]


def test_so_does_a_loop_over_several_envs():
    whole = small(RainbowDQN, make_vec_env("CartPole-v1", 3)).learn(240)
    env = make_vec_env("CartPole-v1", 3, seed=0)
    model, obs = small(FromSpaces(RainbowDQN, n_envs=3, total_timesteps=240), env), env.reset()
    for _ in range(80):
        actions = model.act(obs)
        new_obs, rewards, dones, infos = env.step(actions)
        reached = [info.get("terminal_observation", new) for info, new in zip(infos, new_obs, strict=True)]
        model.observe(obs, actions, rewards, reached, dones, [False] * 3)
        obs = new_obs
    assert_same_weights(model, whole)


def test_a_loop_survives_a_save_and_a_load_with_no_env(tmp_path):
    whole, cut = (small(FromSpaces(RainbowDQN), Counter()) for _ in range(2))
    drive(whole, Counter(), 150)
    obs = drive(cut, env := Counter(), 73)
    cut.save(tmp_path / "model")
    cut.save_replay_buffer(tmp_path / "buffer")
    loaded = RainbowDQN.load(tmp_path / "model", device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer")
    drive(loaded, env, 77, obs)
    assert_same_weights(loaded, whole)


def test_a_loop_is_recorded_at_once_and_compiled_once_it_is_long(monkeypatch, traced_not_compiled):
    monkeypatch.setitem(learner.UPDATES_TO_REPAY, "compiled", 20)
    model = small(FromSpaces(DoubleDuelingPERDQN), env := Counter())
    obs = drive(model, env, 60)
    assert model.plan.path == "recorded"
    drive(model, env, 60, obs)
    assert (model.plan.path, len(traced_not_compiled)) == ("compiled", 2)


def test_a_loop_logs(tmp_path):
    model = small(FromSpaces(RainbowDQN), Counter())
    model.set_logger(configure(str(tmp_path), ["csv"]))
    drive(model, Counter(), 60)
    log = np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True, deletechars="")
    assert (log["rollout/ep_rew_mean"].tolist(), log["time/total_timesteps"].tolist()) == ([7, 7], [28, 56])
    assert np.isfinite(log["train/loss"]).all()


class TwoDoors(gym.Env):
    """A step along a corridor, then a choice: action 0 pays 1, and action 1 costs 1."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        at_doors, self.state = self.state == 1, 1
        return 1, (1.0 - 2 * action) * at_doors, at_doors, False, {}


def test_overruled_actions_do_not_count_against_the_steps_before_them():
    rng = np.random.default_rng(0)
    settings = {"n_steps": 3, "gamma": 1, "learning_rate": 0.01, "train_freq": 1, "batch_size": 32}
    no_exploring = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0}
    model = small(FromSpaces(DoubleDuelingPERDQN), TwoDoors(), **settings, **no_exploring)
    drive(model, TwoDoors(), 700, overrule=lambda action: int(rng.random() < 0.7))
    np.testing.assert_allclose(model.q_values(np.arange(2)), [[1, 1], [1, -1]], atol=0.1)


def test_unannounced_resets_and_turns_between_learn_and_a_loop_join_no_episodes():
    model = small(RainbowDQN, Counter(), gamma=1).learn(24)
    for first_episode in (100, 200):
        drive(model, Counter(first_episode), 10)
    assert_only_true_counter_windows(model.learn(12, reset_num_timesteps=False).replay_buffer)


def test_masks_given_only_to_act_reach_the_step_before():
    model, env = small(FromSpaces(RainbowDQN), Forbidding(), n_steps=1), Forbidding()
    obs = env.reset()[0]
    for _ in range(6):
        action = model.act(obs, env.action_masks())
        model.observe(obs, action, 1.0, obs := env.step(action)[0], False, False)
    model.act(obs, env.action_masks())
    batch = model.replay_buffer.sample(50)
    np.testing.assert_array_equal(batch.next_action_masks, np.arange(3) != batch.next_observations[:, 1:].numpy() % 3)
    assert model.trained_with == ("masks",)


def test_a_loop_that_acts_ahead_keeps_its_windows():
    model = small(FromSpaces(RainbowDQN), Counter(), gamma=1, n_steps=3, cut_windows=False)
    action = model.act([1, 0])
    for step in range(6):
        action, taken = model.act([1, step + 1]), action
        model.observe([1, step], taken, 1.0, [1, step + 1], False, False)
    assert model.replay_buffer.sample(50).rewards.max() == 3


def test_a_learning_rate_that_has_run_out_is_not_used_in_silence():
    model = small(RainbowDQN, Counter(), learning_rate=lambda left: left / 100).learn(40)
    with pytest.raises(ValueError, match="learning_rate has fallen to 0"):
        model.act([1, 0])
    model.learning_rate, before = 1e-3, weights(model)
    drive(model, Counter(), 8)
    assert has_changed(model, before)


GOOD = {"obs": [1, 0], "action": 3, "reward": 1.0, "next_obs": [1, 1], "terminated": False, "truncated": False}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"obs": [1, 0, 0]}, r"obs has shape \(3,\)"),
        ({"obs": ([1, 0], {})}, "tuple"),
        ({"next_obs": [1, np.nan]}, "next_obs has nan"),
        ({"next_obs": [1, 1e300]}, "next_obs .* not finite"),
        ({"reward": np.inf}, "reward has inf"),
        ({"reward": None}, "reward"),
        ({"reward": [1, 2]}, "reward has shape"),
        ({"action": 5}, "action has 5, which is outside"),
        ({"action": 3.5}, "action has 3.5, which is outside"),
        ({"action": "left"}, "action must be an array of numbers"),
        ({"action": 2}, "action has 2, which is forbidden"),
        ({"terminated": 2}, "terminated has 2"),
        ({"truncated": {}}, "truncated"),
        ({"next_action_masks": [1, 1]}, "next_action_masks has shape"),
        ({"next_action_masks": [0, 0, 0]}, "next_action_masks forbids every action"),
    ],
    ids=str,
)
def test_bad_input_is_named_and_nothing_is_stored(bad, message):
    model = small(FromSpaces(RainbowDQN), Forbidding())
    model.act(GOOD["obs"], [False, True, True])
    with pytest.raises(ValueError, match=message):
        model.observe(**GOOD | bad)
    assert (model.num_timesteps, model.replay_buffer.size()) == (0, 0)
    model.observe(**GOOD)
    assert model.replay_buffer.size() == 1


def test_an_action_that_the_last_steps_mask_forbids_is_refused_without_act():
    model = small(FromSpaces(RainbowDQN), Forbidding())
    model.observe(**GOOD, next_action_masks=[True, False, True])
    with pytest.raises(ValueError, match="forbidden"):
        model.observe(**GOOD | {"obs": [1, 1]})


@pytest.mark.parametrize("schedule", [{"learning_rate": lambda left: left / 100}, {"exploration_fraction": 0.5}])
def test_a_schedule_over_the_run_needs_its_length(schedule):
    with pytest.raises(ValueError, match=f"{next(iter(schedule))} .* total_timesteps"):
        small(FromSpaces(RainbowDQN), Counter(), **schedule).act([0, 0])


def test_qrtd_follows_a_plain_function_in_learn_and_in_a_loop():
    def agent(obs):
        return int(obs[1]) % 3

    settings = {"learning_starts": 20, "seed": 0, "device": "cpu"}
    whole = QRTD("MlpPolicy", env := Counter(), agent, **settings).learn(100)
    assert env.actions[:4] == [0, 1, 2, 0]
    looped = QRTD.from_spaces(
        "MlpPolicy", env.observation_space, env.action_space, total_timesteps=100, agent=agent, **settings
    )
    drive(looped, Counter(), 100)
    assert_same_weights(looped, whole)


def test_qrtd_needs_no_agent_to_observe():
    model = QRTD.from_spaces("MlpPolicy", spaces.Discrete(2), spaces.Box(-1, 1, (2,)), learning_starts=4)
    before = weights(model)
    for _ in range(12):
        model.observe(0, [0.5, 0], 1.0, 1, True, False)
    assert has_changed(model, before)
    with pytest.raises(ValueError, match="agent is None"):
        model.act(0)


def chain_of_ten(model):
    for _ in range(20):
        for state in range(10):
            arrays = map(np.array, ([state], [min(state + 1, 9)], [0], [1.0], [state == 9]))
            model.replay_buffer.add(*arrays, [{}])
    for _ in range(900):
        model._on_step()
        model.train(1, 32)
    return model


@pytest.mark.parametrize("agent", [RainbowDQN, QRTD])
def test_upkeep_needs_neither_learn_nor_a_logger(agent):
    model = agent.from_spaces(
        "MlpPolicy", spaces.Discrete(10), spaces.Discrete(1), gamma=1, target_update_interval=20, seed=0, device="cpu"
    )
    answer = model.q_values if agent is RainbowDQN else model.value
    assert chain_of_ten(model) and answer(0).item() == pytest.approx(10, abs=0.7)
