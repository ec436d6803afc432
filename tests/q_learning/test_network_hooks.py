"""Hooks on a Q-network, and overrides of its forward."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ext import DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from sb3_ext.q_learning.heads import HEADS, QuantileHead
from sb3_ext.q_learning.networks import ActionValueNetwork
from sb3_ext.q_learning.policies import MlpPolicy, QuantileMlpPolicy
from tests.agents import small
from tests.envs import Counter

AGENTS = [
    (DoubleDuelingPERDQN, {}),
    (PrioritizedQRDQN, {}),
    (RainbowDQN, {"head": "implicit"}),
    (RainbowDQN, {}),
]


@pytest.mark.parametrize(("agent", "settings"), AGENTS)
def test_a_hook_that_only_watches_sees_both_networks_and_changes_nothing(agent, settings):
    plain = small(agent, Counter(), accelerate="never", **settings).learn(60)
    watched, seen = small(agent, Counter(), accelerate="never", **settings), set()
    for network in watched.policy.networks:
        network.register_forward_hook(lambda module, args, _: seen.add((module, len(args), th.is_grad_enabled())))
    watched.learn(60)
    online, target = watched.policy.networks
    assert seen == {(online, 1, True), (online, 1, False), (target, 1, False)}
    th.testing.assert_close(watched.policy.state_dict(), plain.policy.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", ["hook", "in place", "instance"])
@pytest.mark.parametrize(("agent", "settings"), AGENTS)
def test_a_changed_result_is_honoured_or_refused(agent, settings, way):
    model = small(agent, Counter(), **settings)
    obs, online = model.get_env().reset(), model.policy.networks[0]
    before, forward = model.q_values(obs), online.forward
    worst = before.argmin()
    bonus = 100 * th.eye(before.shape[1])[worst]
    if way == "instance":
        online.forward = lambda obs: forward(obs) + bonus
    else:
        online.register_forward_hook(lambda _, __, result: result + bonus if way == "hook" else result.add_(bonus))
    if online.head_name == "categorical":
        with pytest.raises(ValueError, match="replaces the Q-values"):
            model.predict(obs, deterministic=True)
    else:
        np.testing.assert_allclose(model.q_values(obs), before + bonus.numpy(), atol=1e-4)
        assert model.predict(obs, deterministic=True)[0] == worst


def test_a_subclass_may_build_its_forward_on_the_networks_own_methods():
    class Doubled(ActionValueNetwork):
        def forward(self, obs):
            return 2 * self.distribution(obs).mean()

    policy = type("Policy", (MlpPolicy,), {"network_class": Doubled})
    network, obs = policy(spaces.Box(0, 1, (3,)), spaces.Discrete(2), lambda _: 0.1).q_net, th.rand(4, 3)
    th.testing.assert_close(network(obs), 2 * network.q_net(obs))
    th.testing.assert_close(network.scores(obs), 2 * network.q_net(obs))


def test_the_quantile_policy_passes_its_head_kwargs_on(monkeypatch):
    class Tagged(QuantileHead):
        def __init__(self, n_quantiles, tag=None):
            super().__init__(n_quantiles)
            self.tag = tag

    monkeypatch.setitem(HEADS, "tagged", Tagged)
    arguments = {"n_quantiles": 5, "head": "tagged", "head_kwargs": {"tag": 7}}
    head = QuantileMlpPolicy(spaces.Box(0, 1, (3,)), spaces.Discrete(2), lambda _: 0.1, **arguments).quantile_net.head
    assert (head.n_outputs, head.tag) == (5, 7)
