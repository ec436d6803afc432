import signal

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn.utils import parametrize

from sb3_ext import REINFORCE, DoubleDuelingPERDQN, RainbowDQN
from sb3_ext.acceleration.recorded import Recorded
from tests.agents import STEADY, At, assert_same_weights, built, small

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("records_at_once")]


def new_last_layers(model):
    for network in model.policy.networks:
        network.q_net[2] = nn.Linear(16, 3)
    model.policy.optimizer = th.optim.Adam(model.q_net.parameters(), eps=1e-4)


def assign_target(model):
    doubled = {name: 2 * tensor for name, tensor in model.q_net.state_dict().items()}
    model.q_net_target.load_state_dict(doubled, assign=True)


def parametrize_both(model):
    for network in model.policy.networks:
        parametrize.register_parametrization(network.q_net[0], "weight", nn.Tanh())


SURGERY = {
    "last layers": new_last_layers,
    "assigned": assign_target,
    "activation": lambda model: model.q_net.q_net.__setitem__(1, nn.Tanh()),
    "appended": lambda model: model.q_net.q_net.append(nn.Tanh()),
    "parametrized": parametrize_both,
    "slope": lambda model: setattr(model.q_net.q_net[1], "negative_slope", 0.9),
}


@pytest.mark.parametrize("in_a_callback", [False, True])
@pytest.mark.parametrize("change", SURGERY)
def test_a_changed_network_is_the_one_that_acts_and_learns(change, in_a_callback):
    def run(mode):
        arguments = {"exploration_initial_eps": 0.1, "policy_kwargs": STEADY | {"activation_fn": nn.LeakyReLU}}
        model = small(DoubleDuelingPERDQN, accelerate=mode, layer_norm=False, **arguments)
        if in_a_callback:
            return model.learn(160, At(80, lambda model: (SURGERY[change](model), True)))
        SURGERY[change](model.learn(80))
        return model.learn(80, reset_num_timesteps=False)

    eager, fast = run("never"), run("auto")
    assert_same_weights(eager, fast, atol=1e-5)
    np.testing.assert_array_equal(eager.replay_buffer.actions, fast.replay_buffer.actions)


def test_reinforce_acts_with_a_replaced_parameter():
    model = REINFORCE("MlpPolicy", "Pendulum-v1", n_episodes=2, seed=0, device="cpu").learn(1)
    model.policy.log_std = nn.Parameter(th.full((1,), -5.0))
    assert np.std(model.learn(1).rollout_buffer.actions) < 0.1


def test_reinforce_calls_a_hook_from_the_step_after_it_is_added():
    calls, paths = [], []

    def add_hook(model):
        paths.append(model._runner.plan.path)
        model.policy.action_net.register_forward_hook(lambda *_: calls.append(model.num_timesteps))

    REINFORCE("MlpPolicy", "Pendulum-v1", n_episodes=2, seed=0, device="cpu").learn(1, At(10, add_hook))
    assert (paths, calls[:2]) == (["recorded"], [10, 11])


def test_an_unchanged_network_is_traced_once():
    model = small(RainbowDQN).learn(80)
    update, actor = built(model, "update"), built(model, "act")
    model.predict(model._last_obs)
    model.set_parameters(model.get_parameters())
    model.learn(80, reset_num_timesteps=False)
    assert (built(model, "update"), built(model, "act")) == (update, actor)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_so_is_reinforces(env):
    model = REINFORCE("MlpPolicy", env, n_episodes=2, seed=0, device="cpu").learn(1)
    actor = built(model, "act")
    model.predict(model._last_obs)
    assert built(model.learn(500), "act") is actor


class Selecting(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.linear = nn.Linear(4, 8)

    def forward(self, obs):
        return self.linear(obs) + obs[obs > 0].sum()


class Branching(Selecting):
    def forward(self, obs):
        return self.linear(obs if obs.sum() > 0 else -obs)


@pytest.mark.parametrize("extractor", [Selecting, Branching])
def test_a_forward_that_depends_on_values_runs_eagerly_and_the_plan_says_so(extractor):
    eager, auto = (
        small(DoubleDuelingPERDQN, accelerate=mode, policy_kwargs={"features_extractor_class": extractor}).learn(80)
        for mode in ("never", "auto")
    )
    assert str(auto.plan).startswith("Running eagerly: capturing failed")
    assert_same_weights(eager, auto)
    update = built(auto, "update")
    assert built(auto.learn(80), "update") is update


def test_a_global_hook_sees_every_forward_pass():
    def count(mode):
        calls = []
        with nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
            small(DoubleDuelingPERDQN, accelerate=mode).learn(80)
        return len(calls)

    assert count("auto") == count("never") > 100


def test_ctrl_c_waits_for_the_end_of_a_trace():
    total, reached = th.zeros(()), []

    def function():
        signal.raise_signal(signal.SIGINT)
        reached.append(total.add_(1))
        return total

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Recorded(function)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (len(reached), total.item()) == (1, 0)
