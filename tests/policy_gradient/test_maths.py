import numpy as np
import pytest
import torch as th

from sb3_ext.policy_gradient.baselines import RunningMean
from sb3_ext.policy_gradient.losses import baseline_loss, normalized, policy_gradient_loss, total_variance
from sb3_ext.policy_gradient.returns import differential_returns, reward_to_go, trajectory_returns
from sb3_ext.policy_gradient.value_head import ValueHead

REWARDS = np.array([1.0, 2, 3, 100, 10])
ENDS = np.array([False, False, True, False, True])


def test_reward_to_go_stays_within_each_episode():
    assert reward_to_go(REWARDS, ENDS, 0.5).tolist() == [2.75, 3.5, 3, 105, 10]


def test_trajectory_return_is_the_same_for_every_step_of_an_episode():
    assert trajectory_returns(REWARDS, ENDS, 0.5).tolist() == [2.75, 2.75, 2.75, 105, 105]


def test_a_cut_episode_bootstraps_from_its_final_value():
    assert reward_to_go(np.array([1.0, 2]), np.array([False, True]), 0.5, np.array([0, 8.0])).tolist() == [4, 6]


def test_differential_returns_take_off_the_average_reward_at_every_step():
    assert differential_returns(REWARDS[:3], ENDS[:3], 1.0, 2.0, np.array([0, 0, 5.0])).tolist() == [5, 6, 6]


def test_no_policy_gradient_reaches_the_baseline():
    log_probs, baseline = th.zeros(2, requires_grad=True), th.ones(2, requires_grad=True)
    policy_gradient_loss(log_probs, th.tensor([3.0, 0]) - baseline).sum().backward()
    assert log_probs.grad.tolist() == [-2, 1]
    assert baseline.grad is None


def test_the_weighted_baseline_loss_is_least_at_the_weighted_mean():
    baseline = th.tensor(0.25, requires_grad=True)
    baseline_loss(baseline, th.tensor([1.0, 0]), th.tensor([1.0, 3])).sum().backward()
    assert baseline.grad == 0


def test_normalizing_agrees_with_a2c_and_leaves_a_single_advantage_alone():
    a2c = th.tensor(REWARDS)
    np.testing.assert_allclose(normalized(REWARDS), (a2c - a2c.mean()) / (a2c.std() + 1e-8))
    assert normalized(np.array([3.0])).tolist() == [3]


def test_total_variance_is_the_trace_of_the_sample_covariance():
    g = np.random.default_rng(0).normal(1, 2, (7, 3))
    assert total_variance((g**2).sum(axis=1), (g.sum(axis=0) ** 2).sum()) == pytest.approx(np.cov(g.T).trace())


def test_running_mean_weights_its_values_and_forgets_old_episodes():
    mean = RunningMean()
    assert mean.value == 0
    mean.update(np.array([1.0, 0]), 2, np.array([1.0, 3]))
    assert mean.value == 0.25
    mean.update(np.array([7.0]), 1000)
    assert mean.value == pytest.approx(7)


def test_rescaling_the_value_head_leaves_its_values():
    head, features = ValueHead(3), th.eye(3)
    th.nn.init.constant_(head.weight, 2.0)
    assert head.rescale(np.full(3, -500.0), np.full(3, 2.0)) == 500
    th.testing.assert_close(head(features), th.full((3, 1), 2.0))
