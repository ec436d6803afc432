"""When an agent does not learn, it says why."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import AS_PUBLISHED, REINFORCE, DoubleDuelingPERDQN, RainbowDQN
from tests.agents import At, small
from tests.envs import Counter
from tests.q_learning.test_units import Bandit


class Latest(KVWriter):
    def write(self, key_values, key_excluded, step=0):
        self.values = dict(key_values)


def logged(model, n_steps):
    model.set_logger(Logger(None, [writer := Latest()]))
    model.learn(n_steps)
    return {key.removeprefix("diagnostics/"): value for key, value in writer.values.items() if "diagnostics/" in key}


class Countdown(Counter):
    """Observes the step alone, always terminates, and pays 1 for the last of its 4 steps."""

    def reset(self, **kwargs):
        super().reset(**kwargs)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        obs = super().step(action)[0] * [0, 1]
        return obs, float(self.steps == 4), self.steps == 4, False, {}


def test_the_figures_of_a_task_with_known_returns():
    model = small(
        DoubleDuelingPERDQN, Countdown(), gamma=0.5, exploration_final_eps=1, learning_rate=0.01, buffer_size=1000
    )
    figures = logged(model, 800)
    assert [figures.pop("realised_return"), figures.pop("predicted_return")] == pytest.approx([15 / 32] * 2, abs=0.1)
    assert figures == pytest.approx({"rewarded_share": 0.25} | {f"action_share_{a}": 1 / 3 for a in range(3)}, abs=0.07)


BUILDERS = [lambda env: RainbowDQN("MlpPolicy", env, gradient_steps=0), lambda env: REINFORCE("MlpPolicy", env)]


@pytest.mark.parametrize("build", BUILDERS)
def test_no_reward_is_reported_once(build):
    model = build(gym.wrappers.TransformReward(Counter(), lambda _: 0.0))
    with pytest.warns(UserWarning, match="no reward in") as caught:
        model.learn(2000).learn(20)
    assert len(caught) == 1


@pytest.mark.parametrize("build", BUILDERS)
def test_observations_that_never_change_are_reported_except_in_a_bandit(build):
    with pytest.warns(UserWarning, match="observations have not changed"):
        build(gym.wrappers.TransformObservation(Counter(), np.zeros_like, None)).learn(1300)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        build(Bandit(lambda action, *_: float(action))).learn(1300)


def test_values_that_diverge_are_reported():
    def blow_up(model):
        model.q_net.q_net[-1].bias.data += 1e5

    with pytest.warns(UserWarning, match="values have diverged"):
        small(DoubleDuelingPERDQN, **AS_PUBLISHED).learn(520, At(300, blow_up))


@pytest.mark.filterwarnings("error")
def test_many_envs_get_time_to_reach_their_first_reward():
    def pays_late():
        env = gym.wrappers.TimeLimit(gym.make("MountainCar-v0").unwrapped, 100)
        return gym.wrappers.TransformReward(env, lambda _: float(env._elapsed_steps == 100))

    model = small(DoubleDuelingPERDQN, make_vec_env(pays_late, 64), target_update_interval=64)
    assert model.learn(6400).replay_buffer.rewards.any()


@pytest.mark.filterwarnings("error")
def test_values_in_vec_normalizes_units_have_not_diverged():
    env = make_vec_env(lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda paid: 1e-4 * paid))
    assert logged(small(RainbowDQN, VecNormalize(env), train_freq=1), 1200)["predicted_return"] > 0.1
