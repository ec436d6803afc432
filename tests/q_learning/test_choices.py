"""MultiDiscrete, MultiBinary and binned Box actions."""

import itertools

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import DoubleDuelingPERDQN, RainbowDQN, Transitions, export_onnx
from sb3_ext.q_learning.choices import make_choices
from sb3_ext.q_learning.heads import HEADS
from tests.agents import STEADY, At, assert_same_weights, every_agent, reloaded, small
from tests.envs import Pay

UNEQUAL = spaces.MultiDiscrete([2, 3, 3, 4], start=[5, -1, 0, 2])
SPACES = {
    "unequal": (UNEQUAL, None),
    "matrix": (spaces.MultiDiscrete([[2, 3], [1, 2]], dtype=np.int8), None),
    "bits": (spaces.MultiBinary([2, 2]), None),
    "box": (spaces.Box(np.array([-0.1, 0, 3]), np.array([0.1, 0.7, 3]), dtype=np.float64), 3),
    "whole": (spaces.Box(0, 10, (2,), np.int32), 4),
    "scalar": (spaces.Box(-1, 1, ()), 4),
}
both_forms = pytest.mark.parametrize("factored", [False, True])
OBS = np.zeros(2, np.float32)


class Masked(Pay):
    """The sign of the first observation forbids the last or the first option of the last choice."""

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        self.mask = np.arange(12) != (11 if obs[0] > 0 else 8)
        return obs, info

    def action_masks(self):
        return self.mask

    def step(self, action):
        assert self.mask[8 + action[3] - 2]
        return super().step(action)


@both_forms
@pytest.mark.parametrize("name", SPACES)
def test_every_action_is_in_the_space_and_has_its_shape(name, factored):
    space, bins = SPACES[name]
    model = small(RainbowDQN, make_vec_env(lambda: Pay(space), 2), action_bins=bins, factored=factored).learn(48)
    for deterministic in (False, True):
        assert space.contains(model.predict(OBS, deterministic=deterministic)[0])
        assert model.predict(np.zeros((5, 2)), deterministic=deterministic)[0].shape == (5, *space.shape)
    choices, stored = model.policy.choices, model.replay_buffer.actions[:24].reshape(48, -1)
    decoded = choices.actions(choices.columns(th.from_numpy(stored))).numpy()
    np.testing.assert_allclose(decoded.reshape(48, -1), stored, atol=1e-7)


def test_bins_are_evenly_spaced_with_the_bounds_and_a_value_between_counts_as_the_nearer():
    env = Pay(spaces.Box(-2, 6, (1,)))
    choices = small(RainbowDQN, env, action_bins=5, learning_starts=99).learn(90).policy.choices
    assert np.unique(env.actions).tolist() == [-2, 0, 2, 4, 6]
    assert choices.columns(th.tensor([[-9.0], [0.9], [1.1], [6.0]])).ravel().tolist() == [0, 1, 2, 4]


def test_no_two_bins_are_equal():
    assert make_choices(spaces.Box(np.array([0, 0]), np.array([2, 9]), dtype=np.int64), 4).sizes == [3, 4]
    assert make_choices(SPACES["box"][0], 3).sizes == [3, 3, 1]


def test_sacs_buffer_is_read_in_the_envs_units_and_logs_must_keep_to_the_bounds(tmp_path):
    env = Pay(spaces.Box(0, 10, (1,)))
    SAC("MlpPolicy", env, buffer_size=20, device="cpu").learn(20).save_replay_buffer(tmp_path / "buffer")
    model = small(RainbowDQN, Pay(env.action_space), action_bins=3)
    model.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_allclose(model.replay_buffer.actions[:, 0], env.actions, atol=1e-5)
    with pytest.raises(ValueError, match=r"actions has 50\.0 in row 1"):
        model.learn_offline(Transitions(np.zeros((2, 2)), [[1], [50]], [0, 0], np.zeros((2, 2)), [1, 1]), 1)


def test_a_final_state_may_leave_a_choice_no_option():
    model = small(RainbowDQN, Pay(spaces.MultiDiscrete([2, 3])), munchausen=True)
    for _ in range(30):
        model.observe(OBS, model.act(OBS), 1.0, OBS, True, False, np.array([0, 0, 1, 1, 1]))
    assert model._n_updates and np.isfinite(model.q_values(OBS)).all()


@pytest.mark.parametrize("dueling", [False, True])
def test_the_best_factored_action_is_the_best_of_all_combinations(dueling):
    th.manual_seed(0)
    choices, streams, masks = make_choices(UNEQUAL, None, True), th.randn(20, 12 + dueling, 1), th.rand(20, 12) < 0.6
    masks[:, [0, 2, 5, 8]] = True
    outputs, groups = choices.outputs(streams, dueling), [range(2), range(2, 5), range(5, 8), range(8, 12)]
    best = choices.best(choices.masked(outputs[:, :, 0], masks))
    log_policy = choices.log_softmax(choices.masked(outputs[:, :, 0], masks))
    for row, (raw, mask) in enumerate(zip(streams[:, :, 0], masks, strict=True)):
        value, raw = (raw[0], raw[1:]) if dueling else (raw.mean(), raw)
        table = {
            columns: value + sum(raw[c] - raw[list(group)].mean() for c, group in zip(columns, groups, strict=True)) / 4
            for columns in itertools.product(*groups)
            if mask[list(columns)].all()
        }
        assert tuple(best[row].tolist()) == max(table, key=table.get)
        assert choices.pick(outputs, best)[row].item() == pytest.approx(max(table.values()).item(), abs=1e-5)
        softmax = th.stack(list(table.values())).log_softmax(0).max()
        assert log_policy[row, best[row]].sum().item() == pytest.approx(softmax.item(), abs=1e-5)


@every_agent
def test_choices_that_interact_come_out_right_by_default(agent):
    """The climbing game (Claus and Boutilier 1998): on average each option of the best pair is a bad one."""
    payoff = np.array([[11, -30, 0], [-30, 7, 6], [0, 0, 5]])
    env = Pay(spaces.MultiDiscrete([3, 3], start=[1, 1]), lambda action: payoff[tuple(action - 1)])
    model = agent("MlpPolicy", env, seed=0, device="cpu").learn(1100)
    assert model.predict(OBS, deterministic=True)[0].tolist() == [1, 1]
    np.testing.assert_allclose(model.q_values(OBS).reshape(3, 3), payoff, atol=2)


@every_agent
def test_a_large_space_is_factored_and_learned(agent):
    best = np.arange(10) % 5
    env = Pay(spaces.MultiDiscrete([5] * 10), lambda action: (action == best).sum())
    model = agent("MlpPolicy", env, seed=0, device="cpu").learn(1500)
    assert model.q_values(OBS).shape == (50,)
    assert model.predict(OBS, deterministic=True)[0].tolist() == best.tolist()


def test_a_factored_network_grows_with_the_sum_of_the_sizes():
    model = small(DoubleDuelingPERDQN, Pay(spaces.MultiDiscrete([1000] + [2] * 100))).learn(30)
    assert sum(parameter.numel() for parameter in model.q_net.parameters()) < 1300 * 17


@both_forms
def test_masks_are_obeyed_in_training_in_predict_and_in_the_onnx_file(factored, tmp_path):
    settings = {"learning_rate": 1e-2, "batch_size": 64, "buffer_size": 1000, "train_freq": 2}
    model = small(DoubleDuelingPERDQN, Masked(UNEQUAL), factored=factored, **settings).learn(900)
    obs, masks = np.array([[0.8, 0], [-0.8, 0]], np.float32), np.arange(12) != np.array([[11], [8]])
    expected = [[6, 1, 2, 4], [6, 1, 2, 5]]
    assert model.predict(obs, deterministic=True, action_masks=masks)[0].tolist() == expected
    assert model.predict(obs, deterministic=True)[0].tolist() == expected
    model.exploration_rate = 1.0
    assert {model.predict(obs[0], action_masks=masks[0])[0][3] for _ in range(50)} == {2, 3, 4}
    export_onnx(model, tmp_path / "policy")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["actions"], {"observation": obs, "action_masks": masks})[0].tolist() == expected
    with pytest.raises(ValueError, match="every option of choice 0"):
        model.act(obs[0], np.arange(12) > 1)


@both_forms
@pytest.mark.parametrize("head", HEADS)
def test_every_head_takes_the_fast_paths(head, factored, records_at_once, traced_not_compiled):
    arguments = {"head": head, "factored": factored, "recurrent": head == "quantile", "policy_kwargs": STEADY}
    eager, *fast = (
        small(RainbowDQN, Masked(UNEQUAL), accelerate=mode, **arguments).learn(36)
        for mode in ("never", "auto", "always")
    )
    assert [model.plan.path for model in fast] == ["recorded", "compiled"]
    for model in fast:
        assert_same_weights(model, eager, atol=5e-5)


@both_forms
def test_logs_with_values_between_the_bins_and_then_a_loop(factored):
    actions, obs = np.random.default_rng(0).uniform(-1, 1, (400, 2)), np.zeros((400, 2))
    logs = Transitions(obs, actions, -np.abs(actions - [1, 0]).sum(axis=1), obs, np.ones(400))
    model = small(DoubleDuelingPERDQN, Pay(spaces.Box(-1, 1, (2,))), action_bins=3, factored=factored, batch_size=64)
    assert model.learn_offline(logs, 300).predict(OBS, deterministic=True)[0].tolist() == [1, 0]
    model.observe(OBS, model.act(OBS), 1.0, OBS, True, False)
    assert model.replay_buffer.size() == 1


@pytest.mark.parametrize("buffer_class", [ReplayBuffer, NStepReplayBuffer])
@pytest.mark.parametrize("name", ["matrix", "bits"])
def test_sb3s_buffers_hold_choices_with_two_axes(name, buffer_class):
    env = Pay(SPACES[name][0])
    model = reloaded(small(DoubleDuelingPERDQN, env, replay_buffer_class=buffer_class).learn(32))
    np.testing.assert_array_equal(model.replay_buffer.actions[:32, 0], np.reshape(env.actions, (32, 4)))
    assert model.learn(8, reset_num_timesteps=False)._n_updates == 5


def test_a_saved_run_resumes_exactly():
    whole, part = (small(RainbowDQN, "Pendulum-v1", action_bins=4, factored=True) for _ in range(2))
    assert_same_weights(reloaded(part.learn(90, At(41))).resume(), whole.learn(90))


@pytest.mark.parametrize(
    ("space", "arguments", "message"),
    [
        (spaces.Box(-1, 1, (2,)), {}, "pass action_bins"),
        (spaces.Box(-1, 1, (2,)), {"action_bins": 1}, "action_bins .* at least 2"),
        (spaces.Box(0, np.inf, (2,)), {"action_bins": 3}, "finite bounds"),
        (UNEQUAL, {"action_bins": 3}, "action_bins .* cannot apply"),
        (spaces.Discrete(3), {"factored": True}, "factored .* cannot apply"),
        (spaces.MultiBinary(40), {"factored": False}, "the limit is 100,000"),
        (UNEQUAL, {"factored": True, "munchausen": True}, "pass factored=False"),
        (spaces.Tuple([spaces.Discrete(2)]), {}, "MultiBinary or Box ones are needed"),
    ],
)
def test_what_cannot_work_is_refused(space, arguments, message):
    with pytest.raises(ValueError, match=message):
        small(RainbowDQN, Pay(space), **arguments)
