import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext.policy_gradient import REINFORCE, LinearSoftmaxPolicy
from tests.policy_gradient.envs import AnySpaces, Bandit, Calls, Counter, Loop, Masked, arms, stop_at, weights


def counters(*lengths, **ending):
    return DummyVecEnv([lambda length=length: Monitor(Counter(length, **ending)) for length in lengths])


def valuing_the_observation(model):
    """Make B(s) = 4 s, on a linear baseline."""
    model.policy.value_net.weight.data.fill_(4.0)
    return model


def test_each_env_gives_its_quota_of_whole_episodes_to_every_update():
    rollouts = []
    model = REINFORCE("MlpPolicy", counters(2, 7, 3), n_episodes=5, seed=0)
    model.learn(100, Calls(rollout_end=lambda _: rollouts.append(model.rollout_buffer.observations.ravel().tolist())))
    assert rollouts == 3 * [[*range(2)] * 2 + [*range(7)] * 2 + [*range(3)] * 2]
    assert model.num_timesteps == 3 * 14 * 3
    assert sorted(info["l"] for info in model.ep_info_buffer) == [2] * 6 + [3] * 6 + [7] * 6


def test_the_default_quota_comes_from_the_previous_rollouts_lengths():
    sizes = []
    model = REINFORCE("MlpPolicy", counters(30, 30), seed=0)
    model.learn(1000, Calls(rollout_end=lambda _: sizes.append(model.rollout_buffer.size())))
    assert sizes == [60, 8 * 60, 1020]


@pytest.mark.parametrize(
    ("ending", "settings", "expected"),
    [
        ((False, True), {}, [4, 6]),
        ((True, False), {}, [2, 2]),
        ((True, True), {}, [2, 2]),
        ((False, True), {"optimal_baseline": True}, [2, 2]),
        ((False, True), {"baseline": 8.0}, [2, 2]),
        ((False, True), {"returns": "trajectory"}, [2, 2]),
    ],
)
def test_a_time_limit_bootstraps_only_from_a_true_value_function(ending, settings, expected):
    model = REINFORCE("MlpPolicy", Counter(2, *ending), gamma=0.5, policy_kwargs={"net_arch": []}, **settings)
    assert valuing_the_observation(model).learn(1).rollout_buffer.returns.tolist() == expected


@pytest.mark.parametrize(("ending", "expected"), [((True, False), [4, 4.5, 4, 4.5]), ((False, True), [8, 8.5, 8, 8.5])])
def test_average_reward_runs_through_a_termination_and_is_cut_at_a_time_limit(ending, expected):
    model = REINFORCE(
        "MlpPolicy", Counter(2, *ending), n_steps=4, returns="average_reward", policy_kwargs={"net_arch": []}
    )
    model.policy.value_net.bias.data.fill_(4.0)
    model.policy.value_net.weight.data.fill_(2.0)
    assert model.learn(1).rollout_buffer.returns.tolist() == expected


def test_a_continuing_task_is_never_reset():
    model = REINFORCE("MlpPolicy", counters(-1, -1), n_steps=3, returns="average_reward").learn(12)
    assert model.rollout_buffer.observations.ravel().tolist() == [3, 4, 5, 3, 4, 5]


def test_an_episode_that_never_ends_is_an_error_at_the_stated_limit():
    model = REINFORCE("MlpPolicy", Loop(), max_episode_steps=50)
    with pytest.raises(ValueError, match=r"max_episode_steps \(50\).*average_reward"):
        model.learn(10)
    assert model.num_timesteps == 50
    assert REINFORCE("MlpPolicy", Counter(50), n_episodes=2, max_episode_steps=50).learn(1).num_timesteps == 100


def test_the_default_limit_stops_large_observations_before_they_fill_the_memory(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 4 * 3 * 4000}))
    with pytest.raises(ValueError, match=r"max_episode_steps \(3\)"):
        REINFORCE("MlpPolicy", AnySpaces(spaces.Box(0, 1, (1000,))), seed=0).learn(1000)


class Faulty(gym.Wrapper):
    """Gives NaN once: as the reward, the observation or the final observation."""

    def __init__(self, where):
        super().__init__(Counter(3, terminated=False, truncated=True))
        self.where = where

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        if self.where and truncated == (self.where == "final observation"):
            obs, reward = (obs, np.nan) if self.where == "reward" else (obs * np.nan, reward)
            self.where = None
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize("where", ["reward", "observation", "final observation"])
def test_nan_is_named_and_the_model_carries_on(where):
    model = REINFORCE("MlpPolicy", Faulty(where), n_episodes=2, seed=0)
    with pytest.raises(ValueError, match=f"The {where} must be finite"):
        model.learn(20)
    assert model.resume().num_timesteps >= 20
    assert np.isfinite(weights(model)).all()


def test_a_gradient_that_overflows_never_reaches_the_weights():
    model = REINFORCE("MlpPolicy", Bandit((1e30, 1e30)), normalize_returns=False, seed=0)
    before = weights(model)
    with pytest.raises(ValueError, match="gradient's norm"):
        model.learn(1)
    np.testing.assert_array_equal(weights(model), before)


def test_no_float64_reaches_the_network():
    class Dtypes(th.utils._python_dispatch.TorchDispatchMode):
        seen = set()

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.seen.add(getattr(result, "dtype", None))
            return result

    env = AnySpaces(spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-1, 1, (2,), np.float64))
    with Dtypes():
        settings = {"optimal_baseline": True, "log_gradient_variance": True, "normalize_observations": False}
        model = REINFORCE("MlpPolicy", env, n_episodes=4, seed=0, **settings)
        model.learn(30).policy.score(np.zeros(3), model.predict(np.zeros(3))[0].astype(np.float64))
    assert th.float32 in Dtypes.seen and th.float64 not in Dtypes.seen


def test_masks_hold_while_collecting_resuming_and_under_contribs_evaluation():
    def make():
        return Masked(action_space=spaces.Discrete(3, start=10))

    model = REINFORCE("MlpPolicy", make_vec_env(make, 2), n_episodes=4, ent_coef=0.1, optimal_baseline=True, seed=0)
    model.learn(200, stop_at(30), use_masking=True)
    model.resume(MaskableEvalCallback(Monitor(make()), eval_freq=40, n_eval_episodes=2, verbose=0))
    for deterministic in (True, False):
        assert evaluate_policy(model, Monitor(make()), 20, deterministic=deterministic)[0] > 0
    assert model.predict(np.zeros(3), action_masks=[0, 0, 1])[0] == 12


def test_the_loss_uses_the_masks_that_the_agent_acted_under():
    env = Bandit((1.0, 1.0, 1.0))
    env.action_masks = lambda: [True, False, True]
    policy_kwargs = {"features": arms(3), "optimizer_class": th.optim.SGD}
    model = REINFORCE(
        LinearSoftmaxPolicy, env, 1.0, 1, baseline="none", normalize_returns=False, policy_kwargs=policy_kwargs
    )
    assert model.learn(1).policy.theta.abs().tolist() == pytest.approx([0.5, 0, 0.5])


def test_masks_can_be_switched_off_and_resume_remembers_it():
    model = REINFORCE("MlpPolicy", Masked(), seed=0).learn(500, stop_at(0), use_masking=False)
    with pytest.raises(AssertionError, match="a forbidden action"):
        model.resume()


@pytest.mark.parametrize(
    ("space", "masks", "message"),
    [
        (spaces.Discrete(3), [1, 1], "has shape"),
        (spaces.Discrete(3), [0, 0, 0], "forbids every action"),
        (spaces.MultiDiscrete([2, 2]), [1, 1, 0, 0], "every option in one dimension"),
        (spaces.Box(-1, 1, (1,)), [1], "need discrete actions"),
    ],
)
def test_bad_masks_are_named(space, masks, message):
    with pytest.raises(ValueError, match=message):
        REINFORCE("MlpPolicy", AnySpaces(action_space=space)).predict(np.zeros(3), action_masks=masks)


def test_asking_for_masks_that_the_env_lacks_is_refused():
    with pytest.raises(ValueError, match="ActionMasker"):
        REINFORCE("MlpPolicy", AnySpaces()).learn(1, use_masking=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"baseline": "critic"},
        {"baseline": None},
        {"baseline": True},
        {"baseline": float("nan")},
        {"returns": "gae"},
        {"accelerate": True},
        {"learning_rate": "1e-4"},
        {"gamma": 1.5},
        {"ent_coef": "auto"},
        {"vf_coef": -1},
        {"max_grad_norm": 0},
        {"n_episodes": 0},
        {"n_episodes": 2.5},
        {"optimal_baseline": "yes"},
        {"n_steps": 5},
        {"n_episodes": 4, "returns": "average_reward"},
        {"max_episode_steps": 9, "returns": "average_reward"},
        {"vf_coef": 0.5, "baseline": "none"},
        {"vf_steps": 1, "baseline": "constant"},
        {"optimal_baseline": True, "baseline": 1.0},
        {"normalize_advantage": True, "baseline": "constant"},
        {"log_gradient_variance": True, "n_episodes": 1},
        {"log_gradient_variance": True, "returns": "average_reward"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_with_its_value(settings):
    name, value = next(iter(settings.items()))
    with pytest.raises(ValueError) as error:
        REINFORCE("MlpPolicy", Bandit(), **settings)
    assert str(error.value).startswith(f"{name} ({value!r})")
