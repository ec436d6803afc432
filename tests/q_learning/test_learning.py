"""With default arguments, but for a γ that converges within a test's budget, the agents find the true Q-values."""

import warnings

import numpy as np
import pytest
import torch as th

from sb3_ext import DoubleDuelingPERDQN, RainbowDQN
from sb3_ext.distributions.reward_statistics import RewardStatistics
from sb3_ext.q_learning.heads.categorical import fitted_support
from tests.agents import every_agent, small
from tests.envs import Fork, Ring


def relative_error(agent, env, budget=6_000, **kwargs):
    model = agent("MlpPolicy", env, gamma=0.9, seed=0, device="cpu", **kwargs).learn(budget)
    truth = env.true_q(0.9)
    return np.abs(model.q_values(np.arange(4)) - truth).max() / np.abs(truth).max()


@every_agent
def test_the_true_q_values_of_an_mdp_with_a_time_limit(agent):
    assert relative_error(agent, Fork()) < 0.02


def test_n_step_windows_give_them_too_where_later_actions_do_not_matter():
    assert relative_error(RainbowDQN, Fork(), n_steps=3) < 0.02


def test_the_check_fails_if_time_limits_are_taken_for_terminations():
    assert relative_error(DoubleDuelingPERDQN, Fork(), replay_buffer_kwargs={"handle_timeout_termination": False}) > 0.2


def test_one_step_targets_find_the_optimal_values_whatever_was_explored():
    assert relative_error(DoubleDuelingPERDQN, Ring(), budget=10_000) < 0.02


@pytest.mark.parametrize("env", [{"scale": 0.01}, {"scale": 100}, {"shift": -3}], ids=str)
def test_the_support_finds_rewards_of_any_size_and_sign(env):
    assert relative_error(RainbowDQN, Fork(**env)) < 0.02


@pytest.mark.parametrize("scale", [0.01, -100])
def test_the_support_finds_rewards_that_first_appear_late(scale):
    assert relative_error(RainbowDQN, Fork(scale, silent_steps=2000), 7_000, learning_starts=500) < 0.03


@pytest.mark.parametrize("target", [{"tau": 0.02, "target_update_interval": 1}, {"target_update_interval": 4}], ids=str)
def test_the_support_is_stable_when_the_target_network_follows_closely(target):
    assert relative_error(RainbowDQN, Fork(), **target) < 0.02


@pytest.mark.parametrize(
    ("returns", "support"), [((1, 9), (0, 10)), ((0, 20), (-3, 23)), ((-6, 4), (-7.5, 5.5)), ((4, 6), (3.7, 6.3))]
)
def test_the_support_stays_grows_or_shrinks(returns, support):
    assert fitted_support((0, 10), *returns) == pytest.approx(support)


def test_moving_the_support_keeps_the_values():
    model = small(RainbowDQN, Fork(), gamma=0.9, learning_rate=0.01, train_freq=1).learn(400)
    before, (low, high) = model.q_values(np.arange(4)), model.q_net.head.support
    model.policy.acting_network.calibrate(RewardStatistics(10, 1, low, 2 * high), th.zeros(1))
    assert model.policy.acting_network.head.support[1] > 2 * high
    np.testing.assert_allclose(model.q_values(np.arange(4)), before, atol=0.03 * high)


def test_bounds_that_keep_cutting_off_the_targets_are_reported_and_wide_ones_are_not():
    with pytest.warns(UserWarning, match="v_min=0 and v_max=1 keep cutting off"):
        small(RainbowDQN, Fork(), gamma=0.9, v_min=0, v_max=1, train_freq=1).learn(700)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = small(RainbowDQN, Fork(), gamma=0.9, v_min=0, v_max=10, train_freq=1).learn(700)
    assert model.q_net.head.support == (0, 10)


def test_the_support_does_not_move_without_updates_to_refit_it():
    model = small(RainbowDQN, train_freq=1, target_update_interval=50).learn(400)
    before = model.q_values(np.zeros(4))
    model.learning_starts = 1000
    np.testing.assert_array_equal(model.learn(400).q_values(np.zeros(4)), before)
