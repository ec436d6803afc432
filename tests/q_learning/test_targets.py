from types import SimpleNamespace

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import tensor

from sb3_ext.off_policy.update import weighted_mean
from sb3_ext.q_learning.loss import QLearningLoss
from sb3_ext.q_learning.networks import ActionValueNetwork


def constant_network(biases, n_actions, **switches):
    space = spaces.Box(-1, 1, (1,))
    network = ActionValueNetwork(space, spaces.Discrete(n_actions), FlattenExtractor(space), 1, [], **switches)
    network.q_net[0].bias.data = tensor(biases, dtype=th.float32)
    return network


def error_of(online, target, double_q, masks=None, **settings):
    """For r = 1, γ = 0.5 and action 0."""
    zero = th.zeros(1, 1)
    batch = SimpleNamespace(observations=zero, actions=zero, next_observations=zero, rewards=zero + 1)
    batch.next_action_masks = masks
    networks = (constant_network(values, len(values)) for values in (online, target))
    return QLearningLoss(*networks, double_q, {"td_loss": "mse"}, **settings)(batch, zero + 0.5, None, None)


@pytest.mark.parametrize(("double_q", "target"), [(True, 1.0), (False, 5.5)])
def test_double_q_values_the_online_choice_with_the_target_network(double_q, target):
    loss, error, q = error_of([1, 3, 2], [5, 0, 9], double_q)
    assert (q.item(), error.item(), loss.item()) == (1, target - 1, (target - 1) ** 2)


@pytest.mark.parametrize("double_q", [False, True])
def test_the_bootstrap_skips_masked_actions(double_q):
    _, error, _ = error_of([0, -1], [9, 1], double_q, masks=tensor([[False, True]]))
    assert error.item() == 1 + 0.5 * 1


def test_the_greedy_action_has_the_best_mean_not_the_most_best_quantiles():
    network = constant_network([0, 2, 0, 2, 9, 2], 2, head="quantile", head_kwargs={"n_quantiles": 3})
    assert network.outputs(th.zeros(1, 1)).tolist() == [[[0, 0, 9], [2, 2, 2]]]
    assert network.act(th.zeros(1, 1)).item() == 0


def test_a_dueling_network_combines_its_streams():
    assert constant_network([2, 1, 2, 6], 3, dueling=True)(th.zeros(2, 1)).tolist() == [[0, 1, 5]] * 2


def test_importance_weights_multiply_their_own_samples():
    assert weighted_mean(tensor([2.0, 4]), tensor([[1.0], [0.5]])).item() == 2
