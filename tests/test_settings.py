"""Every setting, changed from a callback and through ``load``, has the same effect on every path, or is refused."""

import inspect
import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from sb3_ext import QRTD, REINFORCE, DoubleDuelingPERDQN, RainbowDQN, Transitions
from sb3_ext.off_policy import learner
from sb3_ext.policy_gradient import sampler
from tests.agents import AGENTS, STEADY, At, assert_same_weights, reloaded, small, weights
from tests.envs import Noise, image_space

#: The arguments that say where and with whom the model runs, and not how it learns.
NOT_SETTINGS = {"self", "policy", "env", "agent", "device", "verbose", "tensorboard_log", "_init_setup_model"}

QUANTILE, SCALAR, MUNCHAUSEN = {"head": "quantile"}, {"head": "scalar"}, {"munchausen": True}
# name: (the new value, the arguments to start from)
CHANGES = {
    "learning_rate": (0.02, {}),
    "learning_starts": (60, {}),
    "batch_size": (5, {}),
    "tau": (0.3, {}),
    "gamma": (0.5, {}),
    "train_freq": (2, {}),
    "gradient_steps": (2, {}),
    "n_steps": (5, {}),
    "target_update_interval": (7, {}),
    "exploration_fraction": (0.9, {"exploration_fraction": 0.1}),
    "exploration_initial_eps": (1.0, {"exploration_fraction": 1, "exploration_initial_eps": 0.1}),
    "exploration_final_eps": (1.0, {"exploration_fraction": 0.1}),
    "max_grad_norm": (1e-4, {}),
    "seed": (5, {}),
    "double_q": (False, {"learning_rate": 0.05}),
    "target_rule": ("munchausen", {}),
    "munchausen": (True, {}),
    "munchausen_alpha": (0.1, MUNCHAUSEN),
    "munchausen_tau": (1.0, MUNCHAUSEN),
    "munchausen_clip": (0.0, MUNCHAUSEN),
    "per_mode": ("rank", {}),
    "per_alpha": (3.0, {}),
    "per_beta": (4.0, {}),
    "per_final_beta": (4.0, {}),
    "per_eps": (10.0, {}),
    "td_loss": ("huber", SCALAR),
    "kappa": (0.1, QUANTILE),
    "cvar_alpha": (0.2, QUANTILE),
    "match_mean": (False, QUANTILE),
    "cut_windows": (False, {}),
    "exploration_half_life": (1, {}),
    "exploration_hold": (1, {}),
    "cql_alpha": (5.0, {"logs": True}),
    "sequence_length": (12, {"recurrent": True, "sequence_length": 8, "n_steps": 3, "batch_size": 2}),
    "augment": (True, {"grid": True}),
}
#: They take effect, but leave the weights as they are.
NEUTRAL = {"accelerate": "never", "stats_window_size": 1}
REFUSED = {
    "policy_kwargs": {"net_arch": [4]},
    "dueling": False,
    "noisy": False,
    "noisy_std": 0.3,
    "slow_noise": False,
    "head": "scalar",
    "n_atoms": 5,
    "v_min": -5,
    "v_max": 5,
    "mixed_precision": True,
    "normalize_observations": False,
    "normalize_returns": False,
    "layer_norm": False,
    "weight_averaging": 0,
    "recurrent": True,
    "action_bins": 3,
    "factored": True,
}
#: An empty buffer follows these, as in a model that has just been loaded. A filled one refuses them.
FOR_AN_EMPTY_BUFFER = {
    "buffer_size": (30, lambda buffer: buffer.buffer_size == 30),
    "replay_buffer_class": (NStepReplayBuffer, lambda buffer: type(buffer) is NStepReplayBuffer),
    "replay_buffer_kwargs": (
        {"handle_timeout_termination": False},
        lambda buffer: not buffer.handle_timeout_termination,
    ),
    "optimize_memory_usage": (True, lambda buffer: buffer.optimize_memory_usage),
}
QRTD_CHANGES = {
    name: (CHANGES[name][0], {})
    for name in inspect.signature(QRTD.__init__).parameters
    if name in CHANGES and name != "kappa"
} | {"n_steps": (1, {"gamma": 0.5, "learning_rate": 0.05}), "kappa": (5.0, {}), "deterministic": (True, {})}
REINFORCE_CHANGES = {name: CHANGES[name] for name in ("learning_rate", "gamma", "max_grad_norm", "seed")} | {
    "n_episodes": (4, {}),
    "n_steps": (9, {"returns": "average_reward", "n_episodes": None, "n_steps": 20}),
    "returns": ("average_reward", {"n_episodes": None}),
    "baseline": ("none", {}),
    "optimal_baseline": (True, {}),
    "normalize_advantage": (True, {}),
    "ent_coef": (5.0, {}),
    "vf_coef": (0.0, {}),
    "vf_steps": (1, {}),
    "normalize_returns": (False, {}),
}


def arguments_of(algorithm):
    parameters = inspect.signature(algorithm.__init__).parameters.values()
    return {one.name for one in parameters if one.kind != one.VAR_KEYWORD} - NOT_SETTINGS


def test_no_argument_is_missing_from_the_tables():
    shared = {*NEUTRAL, *REFUSED, *FOR_AN_EMPTY_BUFFER}
    for agent in AGENTS:
        assert arguments_of(agent) <= {*CHANGES, *shared}
    assert arguments_of(QRTD) <= {*QRTD_CHANGES, *shared}
    assert arguments_of(REINFORCE) <= {*REINFORCE_CHANGES, *shared, "max_episode_steps", "log_gradient_variance"}


class Coin:
    def predict(self, obs, state=None, episode_start=None, deterministic=False):
        return np.array([0 if deterministic else int(row[2] > 0) for row in obs]), state


def build(algorithm, **kwargs):
    if algorithm is REINFORCE:
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: env.unwrapped.state[2] * 10 + 1)
        return REINFORCE("MlpPolicy", env, seed=0, device="cpu", **{"n_episodes": 1} | kwargs)
    if algorithm is QRTD:
        return QRTD(
            "MlpPolicy",
            "CartPole-v1",
            Coin(),
            learning_starts=20,
            batch_size=8,
            target_update_interval=30,
            seed=0,
            device="cpu",
            policy_kwargs=STEADY | {"net_arch": [8], "n_quantiles": 4},
            **kwargs,
        )
    if kwargs.pop("grid", False):
        kwargs |= {"env": Noise(image_space(1, 5, 5)), "policy": "CnnPolicy"}
    has_logs = kwargs.pop("logs", False)
    model = small(algorithm, policy_kwargs=STEADY, **kwargs)
    obs = np.random.default_rng(0).normal(size=(21, 4))
    return model.learn_offline(Transitions(obs[:-1], [0] * 20, [1] * 20, obs[1:], [0] * 20), 0) if has_logs else model


def run(algorithm, start, changes, through_load=False, accelerate="never"):
    if through_load:
        # A loaded model builds its functions anew, so the steps before the save can be eager.
        saved = build(algorithm, accelerate="never", **start).learn(72, At(34))
        return reloaded(saved, **{"accelerate": accelerate} | changes).resume()
    return build(algorithm, accelerate=accelerate, **start).learn(72, At(34, partial(assign, changes)))


def assign(changes, model):
    for name, value in changes.items():
        setattr(model, name, value)


def gap(first, second):
    return max(
        (tensor.float() - weights(second)[name].float()).abs().nan_to_num().max()
        for name, tensor in weights(first).items()
    )


CASES = [
    (algorithm, name, *table[name])
    for algorithm, table in ((RainbowDQN, CHANGES), (QRTD, QRTD_CHANGES), (REINFORCE, REINFORCE_CHANGES))
    for name in table
]


@pytest.mark.parametrize(("algorithm", "name", "value", "start"), CASES, ids=[f"{c[0].__name__}-{c[1]}" for c in CASES])
def test_a_change_has_the_same_effect_on_every_path(algorithm, name, value, start, monkeypatch, traced_not_compiled):
    monkeypatch.setitem(learner.UPDATES_TO_REPAY, "recorded", 0)
    monkeypatch.setitem(sampler.CALLS_TO_REPAY, "recorded", 0)
    unchanged = run(algorithm, start, {})
    for through_load in (False, True):
        eager = run(algorithm, start, {name: value}, through_load)
        assert gap(eager, unchanged) > 3e-5
        for accelerate, path in (("auto", "recorded"), ("always", "compiled")):
            fast = run(algorithm, start, {name: value}, through_load, accelerate)
            assert fast.plan.path == path
            assert_same_weights(fast, eager, atol=3e-5)


@pytest.mark.parametrize("algorithm", [RainbowDQN, QRTD, REINFORCE])
@pytest.mark.parametrize("through_load", [False, True])
def test_the_neutral_settings_take_effect(algorithm, through_load, records_at_once):
    model = run(algorithm, {}, NEUTRAL, through_load, "auto")
    assert (model.plan.path, len(model.ep_info_buffer)) == ("eager", 1)


@pytest.mark.parametrize("through_load", [False, True])
def test_so_do_reinforces_own(through_load):
    with pytest.raises(ValueError, match="max_episode_steps"):
        run(REINFORCE, {}, {"max_episode_steps": 2}, through_load)
    model = run(REINFORCE, {"n_episodes": 2}, {"log_gradient_variance": True}, through_load)
    assert model.logger.name_to_value["train/gradient_variance"] > 0


@pytest.mark.parametrize("through_load", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_what_shaped_the_network_is_refused(name, through_load):
    with pytest.raises(ValueError, match=name):
        run(RainbowDQN, {}, {name: REFUSED[name]}, through_load)


@pytest.mark.parametrize("name", FOR_AN_EMPTY_BUFFER)
def test_only_an_empty_buffer_changes_its_shape(name):
    value, is_followed = FOR_AN_EMPTY_BUFFER[name]
    with pytest.raises(ValueError, match=f"{name} .* already holds"):
        run(RainbowDQN, {}, {name: value})
    build(RainbowDQN).learn(40).save(file := io.BytesIO())
    assert is_followed(RainbowDQN.load(file, **{name: value}).replay_buffer)


def test_a_refused_change_costs_nothing_and_can_be_taken_back():
    model = build(RainbowDQN).learn(40)
    with pytest.raises(ValueError, match="gamma"):
        model.gamma = 2
    assert model.gamma == 0.99
    model.kappa = 1.0
    with pytest.raises(ValueError, match="kappa"):
        model.learn(4)
    with pytest.warns(UserWarning, match="saved without .* kappa"):
        model.save(file := io.BytesIO())
    assert RainbowDQN.load(file).kappa is None
    model.kappa, model.gamma = None, 0.5
    assert model.learn(40).replay_buffer.gamma == 0.5


def test_settings_that_belong_together_can_be_written_in_any_order():
    model = build(RainbowDQN)
    model.munchausen_tau, model.munchausen = 0.5, True
    assert (model.config.munchausen_tau, model.munchausen_alpha) == (0.5, 0.9)


def test_the_config_keeps_what_was_given_apart_from_what_was_derived():
    model = build(RainbowDQN, per_beta=0.7)
    assert (model.config.given["per_beta"], model.config.given["per_alpha"]) == (0.7, None)
    model.save(file := io.BytesIO())
    ranked = RainbowDQN.load(file, per_mode="rank")
    assert (ranked.per_alpha, ranked.per_beta, ranked.per_eps) == (0.7, 0.7, None)
    with pytest.raises(AttributeError, match=r"set model\.gamma"):
        model.config.gamma = 0.5


def test_a_setting_written_where_it_takes_effect_is_not_lost():
    model = build(RainbowDQN, head="quantile").learn(40)
    buffer = model.replay_buffer
    buffer.alpha, buffer.beta, buffer.n_steps, model.policy.cvar_alpha = 0.9, 0.1, 2, 0.5
    model.lr_schedule, model.gamma = LinearSchedule(0.25, 0.25, 1), 0.9
    model.learn(40, reset_num_timesteps=False)
    for held in (model, reloaded(model)):
        assert (held.per_alpha, held.per_beta, held.n_steps, held.cvar_alpha, held.gamma) == (0.9, 0.1, 2, 0.5, 0.9)
        assert held.lr_schedule(0.5) == 0.25
    assert (buffer.alpha, buffer.beta, buffer.n_steps, model.policy.cvar_alpha) == (0.9, 0.1, 2, 0.5)


def test_agents_that_share_a_buffer_keep_their_own_settings():
    first, second = build(RainbowDQN, n_steps=2).learn(40), build(RainbowDQN, gamma=0.5)
    second.replay_buffer = first.replay_buffer
    second.learn(40)
    assert (first.learn(40).gamma, first.n_steps, first.replay_buffer.gamma) == (0.99, 2, 0.99)


def test_a_stock_buffer_put_in_by_hand_brings_its_limits():
    model, prioritized = build(RainbowDQN), build(RainbowDQN, per_mode="rank")
    model.replay_buffer = prioritized.replay_buffer = mine = ReplayBuffer(
        50, model.observation_space, model.action_space
    )
    assert (model.learn(40).per_mode, model.n_steps, model.replay_buffer) == ("uniform", 1, mine)
    with pytest.raises(ValueError, match=r"per_mode .*=ReplayBuffer"):
        prioritized.learn(40)


def test_a_buffer_dropped_in_mid_run_is_refilled_before_the_next_update():
    model = build(RainbowDQN).learn(80, At(41, lambda model: setattr(model, "replay_buffer", None)))
    assert (model.replay_buffer.size(), model._n_updates) == (40, 5 + 5)


def test_load_refuses_attributes_that_are_not_settings():
    with pytest.raises(ValueError, match="gae_lambda"):
        reloaded(build(REINFORCE), gae_lambda=0.9)


def test_the_risk_level_reaches_the_policy_at_once():
    model = build(RainbowDQN)
    model.cvar_alpha = 0.1
    assert model.policy.cvar_alpha == 0.1


@pytest.mark.parametrize(("mode", "change"), [("proportional", 0), ("proportional", 0.5), ("rank", 0)])
def test_a_new_exponent_reaches_every_stored_priority(mode, change):
    model = build(DoubleDuelingPERDQN, per_mode=mode, per_alpha=1).learn(100)
    before = model.replay_buffer.priorities
    model.per_alpha = change
    np.testing.assert_allclose(model.replay_buffer.priorities, before**change, rtol=1e-5)


@pytest.mark.parametrize(
    "schedule",
    [
        {"exploration_initial_eps": 0.8, "exploration_final_eps": 0.2, "exploration_fraction": 1},
        {"exploration_schedule": LinearSchedule(0.8, 0.2, 1)},
        {"custom_objects": {"exploration_schedule": LinearSchedule(0.8, 0.2, 1)}},
    ],
)
def test_an_exploration_schedule_given_to_load_runs_over_the_next_call(schedule):
    model = reloaded(build(DoubleDuelingPERDQN).learn(40), **schedule)
    assert model.learn(40, At(60), reset_num_timesteps=False).exploration_rate == pytest.approx(0.5)


def replace_last_layer(model):
    with th.random.fork_rng():
        th.manual_seed(0)
        model.q_net.q_net[-1] = nn.Linear(16, 3)
    model.policy.optimizer = th.optim.Adam(model.q_net.parameters(), eps=1e-4)


def halve_each_step(model):
    step = model.policy.optimizer.step
    model.policy.optimizer.step = lambda: (step(), model.q_net.q_net[0].bias.data.mul_(0.5))


SURGERY = {
    "a replaced layer": replace_last_layer,
    "fewer parameters": lambda model: model.policy.optimizer.param_groups[0]["params"].pop(0),
    "a wrapped step": halve_each_step,
    "a forgotten moment": lambda model: model.policy.optimizer.state.pop(model.q_net.q_net[-1].weight),
    "a hook": lambda model: model.q_net.register_forward_hook(lambda _, __, q: 2 * q),
}


@pytest.mark.parametrize("name", SURGERY)
def test_surgery_in_mid_run_has_the_effect_that_it_has_under_a_plain_optimizer(name, records_at_once):
    class Plain(th.optim.Adam):
        """Not recognised, so it gets ``loss.backward()`` and its own ``step``."""

    def operated(change, **policy_kwargs):
        model = small(DoubleDuelingPERDQN, policy_kwargs=STEADY | policy_kwargs)
        return model.learn(80, At(42, lambda model: (change(model), True)))

    expected = operated(SURGERY[name], optimizer_class=Plain)
    assert gap(expected, operated(lambda model: None)) > 1e-4
    assert_same_weights(operated(SURGERY[name]), expected, atol=1e-5)
