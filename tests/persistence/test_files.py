import errno
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import save_util
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import DoubleDuelingPERDQN, PrioritizedQRDQN, PrioritizedReplayBuffer, RainbowDQN
from sb3_ext.replay import buffer as buffer_module
from sb3_ext.replay import chunks
from tests.agents import assert_same_weights, every_agent, has_changed, small, weights
from tests.envs import Counter, Noise, assert_only_true_counter_windows, image_space


@every_agent
def test_files_move_between_devices_and_paths(agent, tmp_path, device):
    model = small(agent, device=device).learn(60)
    stream = io.BytesIO()
    model.save(stream)
    model.save_replay_buffer(tmp_path / "new" / "folder" / "buffer")
    moved = (tmp_path / "new" / "folder" / "buffer.pkl").rename(tmp_path / "moved.pkl")
    for target in {"cpu", device}:
        loaded = agent.load(stream, model.env, device=target)
        loaded.load_replay_buffer(moved)
        assert_same_weights(loaded, model)
        np.testing.assert_array_equal(loaded.replay_buffer.priorities, model.replay_buffer.priorities)
        assert has_changed(loaded.learn(20, reset_num_timesteps=False), weights(model))


def test_a_full_disk_leaves_the_previous_files_whole(tmp_path, monkeypatch):
    model = small(RainbowDQN).learn(40)
    saves = (lambda: model.save(tmp_path / "model"), lambda: model.save_replay_buffer(tmp_path / "buffer"))
    for save in saves:
        save()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    model.learn(40)
    monkeypatch.setattr(save_util, "get_system_info", fail)
    monkeypatch.setattr(chunks._Chunk, "__reduce__", fail)
    for save in saves:
        with pytest.raises(OSError, match="No space"):
            save()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("share", [0, 0.3, 0.99])
def test_truncated_files_are_named_and_change_nothing(share, tmp_path):
    model = small(RainbowDQN).learn(40)
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    before, buffer = weights(model), model.replay_buffer
    for load, name in (
        (RainbowDQN.load, "model.zip"),
        (model.set_parameters, "model.zip"),
        (model.load_replay_buffer, "buffer.pkl"),
    ):
        with pytest.raises(ValueError, match=f"{name} is truncated"):
            load(tmp_path / name)
    assert model.replay_buffer is buffer
    assert not has_changed(model, before)


@pytest.mark.parametrize(
    ("saver", "message"),
    [
        (lambda: small(DoubleDuelingPERDQN), "DoubleDuelingPERDQN saved it"),
        (lambda: small(QRDQN), "another algorithm"),
        (lambda: PPO("MlpPolicy", "CartPole-v1"), "another algorithm"),
    ],
)
def test_another_algorithms_file_is_refused_and_changes_nothing(saver, message, tmp_path):
    saver().save(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        RainbowDQN.load(tmp_path / "model")
    model = small(RainbowDQN, seed=1).learn(40)
    before = weights(model)
    with pytest.raises((RuntimeError, ValueError)):
        model.set_parameters(tmp_path / "model")
    assert not has_changed(model, before)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: small(RainbowDQN, "Acrobot-v1"), "observation_space"),
        (lambda: small(RainbowDQN, make_vec_env("CartPole-v1", 2)), "n_envs"),
    ],
)
def test_a_buffer_that_does_not_suit_is_refused(other, message, tmp_path):
    other().learn(10).save_replay_buffer(tmp_path / "buffer")
    model = small(RainbowDQN).learn(12)
    with pytest.raises(ValueError, match=message):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 12


def test_another_class_of_buffer_is_not_swapped_in(tmp_path):
    small(RainbowDQN).learn(10).save_replay_buffer(tmp_path / "ours")
    with pytest.raises(ValueError, match="holds a PrioritizedReplayBuffer"):
        small(RainbowDQN, replay_buffer_class=ReplayBuffer).load_replay_buffer(tmp_path / "ours")
    (tmp_path / "list.pkl").write_bytes(pickle.dumps([]))
    with pytest.raises(ValueError, match="not a replay buffer"):
        small(RainbowDQN).load_replay_buffer(tmp_path / "list")


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    model = small(RainbowDQN).learn(10)
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("data", json.dumps({"sb3_ext_format": 99}))
    monkeypatch.setattr(buffer_module, "FORMAT_VERSION", 99)
    model.save_replay_buffer(tmp_path / "buffer")
    for load, name in ((RainbowDQN.load, "model"), (model.load_replay_buffer, "buffer")):
        with pytest.raises(ValueError, match="format version 99"):
            load(tmp_path / name)


def test_arguments_of_load_are_honoured_or_refused(tmp_path):
    small(RainbowDQN).save(tmp_path / "model")
    model = RainbowDQN.load(tmp_path / "model", gamma=0.5, n_steps=5, per_mode="uniform", buffer_size=7)
    buffer = model.replay_buffer
    assert (buffer.gamma, buffer.n_steps, buffer.mode, buffer.buffer_size) == (0.5, 5, "uniform", 7)
    for name, value in (("n_steps", 0), ("v_max", 5), ("dueling", False), ("gama", 0.5), ("kappa", 1)):
        with pytest.raises(ValueError, match=name):
            RainbowDQN.load(tmp_path / "model", **{name: value})


def test_load_leaves_the_global_generators_alone_unless_given_a_seed(tmp_path):
    small(RainbowDQN).save(tmp_path / "model")

    def draws(**kwargs):
        np.random.seed(7), th.manual_seed(7)
        if kwargs:
            RainbowDQN.load(tmp_path / "model", **kwargs)
        return np.random.rand(), th.rand(1).item()

    assert draws() == draws(device="cpu") != draws(seed=3)


def test_numpy_scalars_among_the_optimizers_arguments_do_not_spoil_the_file(tmp_path):
    options = {"eps": np.float64(1e-5), "betas": (np.float64(0.8), np.float64(0.9))}
    small(RainbowDQN, policy_kwargs={"optimizer_kwargs": options}).learn(40).save(tmp_path / "model")
    assert RainbowDQN.load(tmp_path / "model").policy.optimizer.param_groups[0]["betas"] == (0.8, 0.9)


def test_loading_a_model_to_play_reserves_no_frames(tmp_path):
    RainbowDQN("CnnPolicy", Noise(image_space(4, 84, 84)), buffer_size=10**7).save(tmp_path / "model")
    assert RainbowDQN.load(tmp_path / "model").replay_buffer.storage.pools[None].frames.numel() == 0


@pytest.mark.parametrize(("stock", "ours"), [(DQN, DoubleDuelingPERDQN), (DQN, RainbowDQN), (QRDQN, PrioritizedQRDQN)])
@pytest.mark.parametrize("n_steps", [1, 2])
def test_a_stock_model_loads_with_its_q_values_and_trains_on(stock, ours, n_steps, tmp_path):
    original = stock("MlpPolicy", "CartPole-v1", n_steps=n_steps, learning_starts=20, device="cpu").learn(60)
    original.save(tmp_path / "stock")
    with pytest.warns(UserWarning, match="dueling and noisy are off"):
        model = ours.load(tmp_path / "stock", original.env, device="cpu")
    obs = th.randn(5, 4)
    expected = original.q_net(obs) if stock is DQN else original.quantile_net(obs).mean(dim=1)
    np.testing.assert_allclose(model.q_values(obs.numpy()), expected.detach(), atol=1e-6)
    assert has_changed(model.learn(40, reset_num_timesteps=False), weights(original))
    assert (type(model.replay_buffer), model.replay_buffer.n_steps) == (PrioritizedReplayBuffer, n_steps)
    model.save(tmp_path / "ours")
    assert_same_weights(ours.load(tmp_path / "ours"), model)


@pytest.mark.parametrize("buffer_size", [30, 200])
def test_a_stock_buffer_becomes_prioritized_and_its_unmarked_resets_are_cut(buffer_size, tmp_path):
    stock = small(DQN, Counter(), buffer_size=buffer_size).learn(24).learn(20)
    stock.save_replay_buffer(tmp_path / "buffer")
    model = small(RainbowDQN, Counter(1000), gamma=1)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == stock.replay_buffer.size()
    buffer = model.learn(40).replay_buffer
    assert len(np.unique(buffer.priorities)) > 5
    assert_only_true_counter_windows(buffer)
