import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_ext import QRTD, REINFORCE, DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from sb3_ext.acceleration import calls
from sb3_ext.acceleration.recorded import Recorded
from sb3_ext.q_learning.heads import HEADS
from tests.acceleration.test_paths import CHANGES, Dropping, Normalising
from tests.agents import STEADY, At, assert_same_weights, built, every_agent, small
from tests.envs import Noise, image_space
from tests.persistence.test_resume import SETUPS

pytestmark = pytest.mark.filterwarnings("error")


def assert_agrees(build, n_steps=100, callback=lambda: None):
    models = []
    for mode in ("never", "auto"):
        model = build()
        model.accelerate, model.policy.optimizer.param_groups[0]["eps"] = mode, 1e-4
        models.append(model.learn(n_steps, callback()))
    eager, recorded = models
    assert isinstance(built(recorded, "update")._step, Recorded)
    assert_same_weights(eager, recorded, atol=1e-5)
    np.testing.assert_array_equal(eager.replay_buffer.actions, recorded.replay_buffer.actions)


@pytest.mark.parametrize(("head", "on"), list(itertools.product(HEADS, [False, True])))
def test_every_head_agrees_with_eager(head, on, records_at_once):
    switches = {"double_q": on, "dueling": on, "noisy": on, "per_mode": "proportional" if on else "uniform"}
    assert_agrees(lambda: small(RainbowDQN, head=head, **switches))


@pytest.mark.parametrize(
    ("agent", "arguments"),
    [
        (RainbowDQN, {"munchausen": True, "per_mode": "rank"}),
        (RainbowDQN, {"head": "implicit", "cvar_alpha": 0.3}),
        (PrioritizedQRDQN, {"policy_kwargs": {"n_quantiles": 70}}),
        (DoubleDuelingPERDQN, {"td_loss": "huber", "batch_size": 128, "policy_kwargs": {"net_arch": [128, 128]}}),
        (DoubleDuelingPERDQN, {"policy_kwargs": {"features_extractor_class": Normalising}}),
        (DoubleDuelingPERDQN, {"policy_kwargs": {"features_extractor_class": Dropping}}),
        (DoubleDuelingPERDQN, {"policy_kwargs": {"optimizer_class": th.optim.AdamW}}),
        (DoubleDuelingPERDQN, {"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}),
    ],
    ids=str,
)
def test_options_agree_with_eager(agent, arguments, records_at_once):
    assert_agrees(lambda: small(agent, **arguments))


def test_every_kind_of_observation_agrees_with_eager(records_at_once):
    parts = {
        "cell": spaces.Discrete(3),
        "cells": spaces.MultiDiscrete([2, 3]),
        "bits": spaces.MultiBinary(4),
        "long": spaces.Box(-1, 1, (300,)),
        "precise": spaces.Box(-1, 1, (2, 2), np.float64),
    }
    assert_agrees(lambda: small(DoubleDuelingPERDQN, Noise(spaces.Dict(parts)), "MultiInputPolicy"))


@pytest.mark.parametrize("setup", ["many envs", "episodes", "normalised", "masks", "overlap", "her"])
def test_it_agrees_beside_sb3s_other_features(setup, records_at_once):
    assert_agrees(SETUPS[setup], 80)


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changes_takes_effect(change, tmp_path, records_at_once):
    def callback():
        return At(50, lambda model: (CHANGES[change](model, tmp_path / "buffer"), True))

    assert_agrees(lambda: small(DoubleDuelingPERDQN, policy_kwargs=STEADY), callback=callback)


def test_qrtd_agrees_with_eager(records_at_once):
    followed = small(DoubleDuelingPERDQN)
    assert_agrees(lambda: QRTD("MlpPolicy", "CartPole-v1", agent=followed, learning_starts=20, seed=0, device="cpu"))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_reinforce_takes_the_same_actions(env, records_at_once, capsys):
    eager, recorded = (
        REINFORCE("MlpPolicy", env, n_episodes=2, accelerate=mode, seed=0, device="cpu", verbose=1).learn(500)
        for mode in ("never", "auto")
    )
    assert "Running from a recording" in capsys.readouterr().out
    assert_same_weights(eager, recorded, atol=1e-5)


@every_agent
def test_a_resumed_run_equals_an_unbroken_one(agent, records_at_once, tmp_path):
    whole = small(agent).learn(120)
    broken = small(agent).learn(120, At(70))
    broken.save(tmp_path / "model")
    broken.save_replay_buffer(tmp_path / "buffer")
    resumed = agent.load(tmp_path / "model", broken.env, "cpu", force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert resumed.resume().plan.path == "recorded"
    assert_same_weights(whole, resumed)


def test_a_copy_learns_in_its_own_memory(records_at_once):
    model = small(DoubleDuelingPERDQN).learn(60)
    twin = copy.deepcopy(model)
    for each in (model, twin):
        each.set_random_seed(1)
        each.learn(60)
    assert isinstance(built(twin, "update")._step, Recorded)
    assert_same_weights(model, twin)


def test_auto_records_from_500_updates():
    assert small(DoubleDuelingPERDQN).learn(2016, At(30)).plan.path == "eager"
    assert small(DoubleDuelingPERDQN).learn(2020, At(30)).plan.path == "recorded"


@pytest.mark.parametrize("shape", [(2, 12, 12), (4, 84, 84)])
@pytest.mark.parametrize("arguments", [{}, {"augment": True, "batch_size": 48}], ids=str)
def test_convolutions_agree_with_eager(shape, arguments, records_at_once):
    assert_agrees(lambda: small(RainbowDQN, Noise(image_space(*shape)), "CnnPolicy", **arguments), 36)


def test_agents_in_threads_learn_as_they_do_alone(records_at_once):
    def build(seed):
        model = small(RainbowDQN, gym.make("CartPole-v1"), seed=seed)
        model.action_space.seed(seed)
        return model

    call = nn.Module.__call__
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda model: model.learn(200), [build(seed) for seed in range(3)]))
    assert nn.Module.__call__ is call
    for seed, model in enumerate(together):
        assert_same_weights(model, build(seed).learn(200))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class InBfloat16(nn.Sequential):
    def forward(self, inputs):
        with th.autocast("cpu", th.bfloat16):
            return super().forward(inputs.bfloat16()).float()


# What modules.py lists and plain_forward.py allows, on (batch, 2, 4, 4) inputs.
ACTIVATIONS = (nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Softplus)
LAYERS = {
    **{cls.__name__: cls() for cls in ACTIVATIONS},
    "in place": nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.ELU(inplace=True)),
    "no bias": nn.Linear(4, 3, bias=False),
    "layer norm": nn.LayerNorm(4),
    "bare layer norm": nn.LayerNorm(4, elementwise_affine=False),
    "group norm": nn.GroupNorm(2, 2),
    "batch norm": nn.BatchNorm2d(2),
    "held batch norm": nn.BatchNorm2d(2).eval(),
    "bfloat16 batch norm": InBfloat16(nn.BatchNorm2d(2)),
    "bfloat16 held batch norm": InBfloat16(nn.BatchNorm2d(2).eval()),
    "bfloat16 layer norm": InBfloat16(nn.LayerNorm(4)),
    "bfloat16 group norm": InBfloat16(nn.GroupNorm(2, 2)),
    "bfloat16 instance norm": InBfloat16(nn.InstanceNorm2d(2, affine=True, track_running_stats=True)),
    "bfloat16 others": InBfloat16(nn.Conv2d(2, 2, 1), nn.PReLU(), nn.MaxPool2d(2, 1), nn.LogSigmoid(), nn.Softmax(1)),
    "dropout": nn.Sequential(nn.Dropout(0.3), nn.Dropout2d(0.3)),
    "max pools": nn.Sequential(nn.MaxPool2d(2, 1), nn.AdaptiveMaxPool2d(2)),
    "mean pools": nn.Sequential(nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(2), nn.AdaptiveAvgPool2d(1)),
    "embedding": nn.Sequential(Calling(lambda x: (x > 0).long()), nn.Embedding(3, 2, padding_idx=0)),
    "rms norm": nn.RMSNorm(4),
    "instance norm": nn.InstanceNorm2d(2, affine=True, track_running_stats=True),
    "other dropouts": nn.Sequential(nn.AlphaDropout(0.3), nn.Dropout3d(0.3), nn.FeatureAlphaDropout(0.3)),
    "other activations": nn.Sequential(nn.PReLU(), nn.Hardswish(), nn.LogSigmoid(), nn.GLU(), nn.ReLU6(), nn.CELU()),
    "resizing": nn.Sequential(nn.ReflectionPad2d(1), nn.Upsample(scale_factor=2), nn.PixelUnshuffle(2), nn.Unfold(2)),
    "constants": Calling(lambda x: x * (th.arange(4) + 0.5) + th.ones(4).mul_(2) + th.zeros(4)[:2].add_(1).sum()),
    "unused draws": Calling(lambda x: x + (th.rand(4), th.rand(4))[1]),
    "shapes": Calling(lambda x: th.stack(x.permute(0, 2, 3, 1).reshape(5, -1).chunk(2, 1)).transpose(0, 1)),
    "parts": Calling(lambda x: th.cat([x[:, 1, ::2], x.unbind(1)[0], x[:, 0, [0, 3]]], 1).contiguous()),
    "reductions": Calling(lambda x: x.sum() / 16 + x.mean((1, 2)) * x.amax((1, 3)) - x.amin((2, 1))),
    "arithmetic": Calling(lambda x: (1 - x) / 3 + 2 / (x.square() + 1) - x.abs().sqrt().log1p() * 2 + 2**x + x**3),
    "waves": Calling(lambda x: x.sin() * x.cos().exp() + x.sign() * x.clip(-0.5, 0.5) + x % 2),
    "softmax": Calling(lambda x: F.normalize(x.softmax(1) + x.transpose(2, 3).log_softmax(3))),
    "integers": Calling(lambda x: x * F.one_hot((x[..., 0] > 0).long() * 2 + 1, 4).float() + (x > 0).long() / 2),
    "products": Calling(lambda x: x @ x.transpose(2, 3) @ x[0, 0, 0]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_outputs_gradients_and_state_are_eagers(name):
    def results(wrap):
        th.manual_seed(0)
        layer, inputs = copy.deepcopy(LAYERS[name]), th.zeros(5, 2, 4, 4, requires_grad=True)

        def function():
            outputs = layer(inputs * 1)
            gradients = th.autograd.grad(outputs.sin().sum() + inputs.sum(), [inputs, *layer.parameters()])
            return th.cat([part.detach().flatten() for part in (outputs, *gradients)])

        function, found = wrap(function), []
        for _ in range(3):
            inputs.data.normal_()
            found.append(function())
        return found, layer.state_dict()

    # NumPy rounds otherwise than torch.
    th.testing.assert_close(results(Recorded), results(lambda function: function), rtol=1e-5, atol=1e-4)


def test_a_repeat_is_worked_out_once_unless_its_operand_or_its_result_is_written():
    def build():
        values = th.arange(3.0)

        def function():
            first, again = values.exp(), values.exp()
            values.add_(1)
            later, written = values.exp(), values.exp().mul_(2)
            return th.stack([first, again, later, written, values * 1, (values.long() * 1.0), values.long() * 1])

        return function

    eager, recorded = build(), Recorded(build())
    for _ in range(3):
        th.testing.assert_close(recorded(), eager())
    assert sum(getattr(call, "func", None) is np.exp for call in recorded._calls) == 3


def test_a_recording_that_fails_at_its_first_run_leaves_the_run_to_the_eager_path(records_at_once, monkeypatch):
    def refuse(out, op, *arguments):
        if op is th.ops.aten.native_layer_norm_backward.default:
            raise RuntimeError("not this kernel")
        return run_into(out, op, *arguments)

    run_into = calls._run_into
    monkeypatch.setattr(calls, "_run_into", refuse)
    eager, failed = (small(DoubleDuelingPERDQN, accelerate=mode).learn(100) for mode in ("never", "auto"))
    assert (failed.plan.path, failed.plan.reason) == ("eager", "capturing failed (not this kernel)")
    assert_same_weights(failed, eager)
