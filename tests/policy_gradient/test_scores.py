import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ext.policy_gradient import GaussianPolicy, LinearSoftmaxPolicy, SoftmaxPolicy
from sb3_ext.policy_gradient.scores import actor_parameters, squared_gradient_norms
from tests.policy_gradient.envs import arms

VECTORS = spaces.Box(-1, 1, (3,))


def rate(_):
    return 1e-3


def test_softmax_score_is_the_features_minus_their_mean():
    policy = LinearSoftmaxPolicy(VECTORS, spaces.Discrete(2), rate, features=arms(2))
    policy.theta.copy_(th.tensor([np.log(3), 0]))
    th.testing.assert_close(policy.get_distribution(th.zeros(1, 3)).distribution.probs, th.tensor([[0.75, 0.25]]))
    th.testing.assert_close(policy.score(np.zeros(3), 0), th.tensor([0.25, -0.25]))
    th.testing.assert_close(policy.score(th.zeros(2, 3), th.tensor([0, 1])), th.tensor([[0.25, -0.25], [-0.75, 0.75]]))


def test_gaussian_score_is_the_scaled_error_times_the_features():
    settings = {"net_arch": [], "std": 0.5, "learn_std": False, "bias": False}
    policy = GaussianPolicy(spaces.Box(-5, 5, (2,)), spaces.Box(-1, 1, (1,)), rate, **settings)
    policy.action_net.weight.data.copy_(th.tensor([[0.5, 0.25]]))
    th.testing.assert_close(policy.score(np.array([1.0, 2]), [2.0]), th.tensor([4.0, 8]))
    assert list(policy.actor_parameters()) == ["action_net.weight"]


def test_a_forbidden_action_takes_no_part_in_the_score():
    policy = LinearSoftmaxPolicy(VECTORS, spaces.Discrete(3), rate, features=arms(3))
    th.testing.assert_close(policy.score(np.zeros(3), 0, np.array([1, 0, 1])), th.tensor([0.5, 0, -0.5]))


def test_score_refuses_the_wrong_number_of_actions():
    with pytest.raises(ValueError, match="actions has shape"):
        SoftmaxPolicy(VECTORS, spaces.Discrete(3), rate).score(np.zeros((4, 3)), [0, 1])


class TiedAndNormalized(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.layer, self.norm = nn.Linear(3, 3), nn.LayerNorm(3)

    def forward(self, obs):
        return self.norm(self.layer(obs).tanh() @ self.layer.weight)


class StackedHalves(BaseFeaturesExtractor):
    """Plain tensor code whose linear layer does not see one row for each sample."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = nn.Linear(3, 2)

    def forward(self, obs):
        return th.cat(self.layer(th.cat([obs, obs.square()])).chunk(2), dim=1)


def three_features():
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Unflatten(1, (2, 3)))


POLICIES = {
    "stacked": lambda: SoftmaxPolicy(VECTORS, spaces.Discrete(3), rate, features_extractor_class=StackedHalves),
    "mlp": lambda: SoftmaxPolicy(VECTORS, spaces.Discrete(3, start=-1), rate, net_arch=[5, 4]),
    "in place": lambda: SoftmaxPolicy(VECTORS, spaces.MultiBinary(2), rate, activation_fn=lambda: nn.ELU(inplace=True)),
    "gaussian": lambda: GaussianPolicy(VECTORS, spaces.Box(-1, 1, (2,)), rate, net_arch=[4]),
    "custom": lambda: SoftmaxPolicy(VECTORS, spaces.Discrete(2), rate, features_extractor_class=TiedAndNormalized),
    "linear": lambda: LinearSoftmaxPolicy(VECTORS, spaces.Discrete(2), rate, features=three_features()),
    "stock": lambda: ActorCriticPolicy(VECTORS, spaces.MultiDiscrete([2, 3]), rate, net_arch=[4]),
    "cnn": lambda: SoftmaxPolicy(
        spaces.Box(0, 255, (1, 36, 36), np.uint8),
        spaces.Discrete(2),
        rate,
        features_extractor_kwargs={"features_dim": 8},
    ),
}


@pytest.mark.parametrize("name", POLICIES)
def test_scores_and_their_norms_agree_with_one_backward_pass_a_step(name):
    th.manual_seed(0)
    policy = POLICIES[name]()
    theta = list(actor_parameters(policy).values())
    for parameter in policy.action_net.parameters():
        nn.init.normal_(parameter)
    lengths = np.array([1, 3, 2, 9, 1, 1, 20, 4])
    n = int(lengths.sum())
    policy.observation_space.seed(0)
    obs = th.as_tensor(np.array([policy.observation_space.sample() for _ in range(n)]))
    actions, coefficients = policy(obs)[0].detach(), th.randn(n)

    def log_probs(rows):
        return policy.evaluate_actions(obs[rows], actions[rows])[1]

    naive = th.stack([nn.utils.parameters_to_vector(th.autograd.grad(log_probs([t]), theta)) for t in range(n)])
    if name != "stock":
        th.testing.assert_close(policy.score(obs, actions), naive, atol=1e-4, rtol=1e-4)
    for groups in (lengths, np.ones(n, dtype=int)):
        expected = [part.sum(dim=0).square().sum() for part in (coefficients[:, None] * naive).split(groups.tolist())]
        for max_steps in (1000, 8):
            norms = squared_gradient_norms(policy, lambda rows: coefficients[rows] * log_probs(rows), groups, max_steps)
            np.testing.assert_allclose(norms, expected, rtol=1e-3, atol=1e-6)
