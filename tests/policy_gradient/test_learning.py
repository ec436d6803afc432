"""Tasks whose optimum is known."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from sb3_ext.policy_gradient import REINFORCE, LinearSoftmaxPolicy
from tests.policy_gradient.envs import Calls, LinearQuadratic, Loop, ShortCorridor, arms


def test_it_finds_a_stochastic_optimum():
    policy_kwargs = {"features": arms(2), "net_arch": []}
    settings = {"gamma": 1.0, "max_grad_norm": None, "policy_kwargs": policy_kwargs}
    model = REINFORCE(LinearSoftmaxPolicy, ShortCorridor(), 0.03, 15, seed=0, **settings)
    model.policy.theta[0] = 1.0
    right = []
    model.learn(40_000, Calls(rollout_end=lambda _: right.append(model.policy.theta.softmax(dim=0)[1].item())))
    # It starts at 0.27, and a uniform policy is 0.086 off. The mean over updates varies far less than the last one.
    assert np.mean(right[len(right) // 4 :]) == pytest.approx(2 - np.sqrt(2), abs=0.05)


def test_it_finds_the_gain_of_a_linear_quadratic_task():
    gains, variance, cost = np.linspace(-1, 0, 1001), 1.0, 0.0
    for _ in range(8):
        cost += variance * (1 + gains**2)
        variance = variance * (1 + gains) ** 2 + 0.3**2
    policy_kwargs = {"net_arch": {"pi": [], "vf": [32]}, "std": 0.3, "learn_std": False, "bias": False}
    rate = LinearSchedule(0.03, 0, 1)
    model = REINFORCE("MlpPolicy", LinearQuadratic(), rate, 50, gamma=1.0, policy_kwargs=policy_kwargs, seed=0)
    assert model.learn(40_000).policy.action_net.weight.item() == pytest.approx(gains[cost.argmin()], abs=0.05)


@pytest.mark.parametrize(
    ("settings", "best_action"),
    [({}, 1), ({"baseline": "none"}, 1), ({"gamma": 0.3}, 0)],
    ids=["value", "no baseline", "short-sighted"],
)
def test_the_average_reward_prefers_the_tour_to_the_greedy_step(settings, best_action):
    env = make_vec_env(Loop, 4)
    model = REINFORCE("MlpPolicy", env, 3e-3, n_steps=32, returns="average_reward", seed=0, **settings).learn(10_000)
    assert model.policy.get_distribution(th.tensor([0])).distribution.probs[0, best_action] > 0.9
    assert model.rollout_buffer.rewards.mean() == pytest.approx(1 + best_action, abs=0.15)
