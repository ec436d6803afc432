import copy
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer

from sb3_ext import PrioritizedReplayBuffer
from sb3_ext.replay import priorities

BOX = spaces.Box(-np.inf, np.inf, (1,), np.float32)


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def make(size=16, device="cpu", **kwargs):
    return PrioritizedReplayBuffer(size, BOX, spaces.Discrete(2), device, **kwargs)


def add(buffer, obs=0.0, next_obs=0.0, reward=0.0, done=False, timeout=False):
    n = buffer.n_envs
    infos = [{"TimeLimit.truncated": timeout}] * n
    buffer.add(
        np.full((n, 1), obs), np.full((n, 1), next_obs), np.zeros(n), np.full(n, reward), np.full(n, done), infos
    )


def filled(errors, **kwargs):
    buffer = make(**kwargs)
    for _ in errors:
        add(buffer)
    buffer.update_priorities(np.arange(len(errors)), np.array(errors))
    return buffer


def frequencies(buffer, n=40_000):
    return np.bincount(buffer.sample(n).indices.cpu(), minlength=buffer.size() * buffer.n_envs) / n


def sample_of(buffer, index):
    batch = buffer.sample(500)
    row = batch.indices.tolist().index(index)
    return batch._make(None if part is None else part[row].item() for part in batch)


def test_proportional_probabilities_and_weights(device):
    buffer = filled([1, -4, 9, 16], alpha=0.5, beta=0.5, eps=0, device=device)
    np.testing.assert_allclose(frequencies(buffer), [0.1, 0.2, 0.3, 0.4], atol=0.01)
    assert [sample_of(buffer, i).weights for i in range(4)] == pytest.approx([1, 0.7071, 0.5774, 0.5], abs=1e-4)


def test_a_new_item_gets_the_largest_priority_so_far():
    buffer = filled([6.25, 1], alpha=0.5, eps=0)
    buffer.update_priorities([0], [1.0])
    add(buffer)
    assert buffer.priorities.ravel().tolist() == [1, 1, 2.5]


def test_an_item_that_overwrites_another_does_not_inherit_its_priority():
    buffer = filled([0.01, 9, 1], size=3, alpha=1, eps=0)
    add(buffer)
    assert buffer.priorities.ravel().tolist() == [9, 9, 1]


def test_rank_probabilities(device):
    buffer = filled([3, 100, 0.5, 2], mode="rank", alpha=1, device=device)
    np.testing.assert_allclose(frequencies(buffer), [0.24, 0.48, 0.12, 0.16], atol=0.01)


def test_rank_mode_sorts_seldom_and_ranks_updated_items_in_between(monkeypatch):
    buffer = filled(np.arange(1.0, 2001), size=2000, mode="rank", alpha=1)
    buffer.sample(1)
    sorts = []
    refresh = priorities.RankBased.refresh
    monkeypatch.setattr(priorities.RankBased, "refresh", lambda *args: (sorts.append(1), refresh(*args)))
    buffer.update_priorities([0], [1998.5])
    assert buffer.priorities[0, 0] == pytest.approx(1 / 3)
    for _ in range(200):
        buffer.update_priorities(buffer.sample(8).indices, np.random.rand(8))
    assert len(sorts) == 200 * 8 // 500


@pytest.mark.parametrize("mode", ["proportional", "rank", "uniform"])
@pytest.mark.parametrize("seed", range(3))
def test_sampling_matches_a_naive_twin_on_random_histories(mode, seed):
    rng = np.random.default_rng(seed)
    buffer = make(36, n_envs=3, mode=mode, alpha=0.7, eps=0.01)
    errors, largest = np.zeros(36), 0.99
    for step in range(int(rng.integers(5, 40))):
        add(buffer)
        errors[step % 12 * 3 :][:3] = largest
        size = min(step + 1, 12) * 3
        indices = rng.choice(size, 2, replace=False)
        errors[indices] = rng.exponential(size=2)
        largest = max(largest, errors[indices].max())
        buffer.update_priorities(indices, errors[indices])
    errors = errors[:size]
    if mode == "rank":
        errors = rng.exponential(size=size)
        buffer.update_priorities(np.arange(size), errors)
    twin = {"proportional": errors + 0.01, "rank": 1 / (1 + (-errors).argsort().argsort()), "uniform": np.ones(size)}
    expected = twin[mode] ** 0.7 / (twin[mode] ** 0.7).sum()
    np.testing.assert_allclose(frequencies(buffer), expected, atol=0.008)
    batch = buffer.sample(16)
    weights = (size * expected[batch.indices]) ** -0.4
    np.testing.assert_allclose(batch.weights[:, 0], weights / weights.max(), rtol=1e-4)


def test_each_step_of_each_env_has_its_own_priority():
    buffer = make(40, n_envs=4)
    for step in range(5):
        obs = 10.0 * step + np.arange(4)[:, None]
        buffer.add(obs, obs, np.zeros(4), np.zeros(4), np.zeros(4), [{}] * 4)
    buffer.update_priorities([2 * 4 + 3], [1e6])
    assert (buffer.sample(2000).observations == 23).float().mean() > 0.98


@pytest.mark.parametrize("mode", ["proportional", "rank", "uniform"])
def test_a_part_filled_buffer_never_gives_an_empty_slot(mode):
    buffer = filled([0.0] * 3, size=100_000, mode=mode, eps=0)
    batch = buffer.sample(3000)
    assert set(batch.indices.tolist()) == {0, 1, 2}
    assert batch.weights.isfinite().all()


@pytest.mark.parametrize(("timeout", "target"), [(True, 4), (False, 2)])
def test_a_short_window_bootstraps_from_the_final_observation_at_a_time_limit_only(timeout, target):
    buffer = make(n_steps=3, gamma=0.5)
    add(buffer, 0, 1, reward=1)
    add(buffer, 1, 8, reward=2, done=True, timeout=timeout)
    add(buffer, -5, -6, reward=100)
    sample = sample_of(buffer, 0)
    assert sample.rewards + (1 - sample.dones) * sample.discounts * sample.next_observations == target


def test_time_limits_are_terminations_when_asked():
    buffer = make(handle_timeout_termination=False)
    add(buffer, done=True, timeout=True)
    assert sample_of(buffer, 0).dones == 1


def test_a_window_stops_at_the_newest_transition_of_a_full_buffer():
    buffer = make(4, n_steps=3, gamma=1)
    for step in range(6):
        add(buffer, step, step + 1, reward=10**step)
    sample = sample_of(buffer, 0)
    assert (sample.observations, sample.next_observations, sample.rewards, sample.dones) == (4, 6, 110_000, 0)


def test_one_step_samples_leave_the_discount_to_the_agent():
    assert filled([1.0]).sample(1).discounts is None


@pytest.mark.parametrize("seed", range(12))
def test_windows_match_sb3s_n_step_buffer_on_random_histories(seed, device):
    rng = np.random.default_rng(seed)
    n_envs, n_rows, n_steps = int(rng.integers(1, 4)), int(rng.integers(1, 12)), int(rng.choice([2, 3, 20]))
    arguments = (n_rows * n_envs, BOX, spaces.Discrete(5))
    ours = PrioritizedReplayBuffer(*arguments, device, n_envs, n_steps=n_steps, gamma=0.9, mode="uniform")
    stock = NStepReplayBuffer(*arguments, "cpu", n_envs, n_steps=n_steps, gamma=0.9)
    for step in range(30):
        done = rng.random(n_envs) < 0.2
        infos = [{"TimeLimit.truncated": ended and rng.random() < 0.5} for ended in done]
        obs = step * 10.0 + np.arange(n_envs)[:, None]
        transition = (obs, rng.normal(size=(n_envs, 1)), rng.integers(5, size=n_envs), rng.normal(size=n_envs), done)
        for buffer in (ours, stock):
            buffer.add(*transition, infos)
        tables = [th.cat([part.float().cpu() for part in b.sample(600)[:6]], dim=1) for b in (ours, stock)]
        np.testing.assert_allclose(
            *(table[np.unique(table[:, 0], return_index=True)[1]] for table in tables), atol=1e-5
        )
        assert (ours.pos, ours.full, ours.size()) == (stock.pos, stock.full, stock.size())
    for name in ("actions", "rewards", "dones"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(stock, name))


@pytest.mark.parametrize("optimize_memory_usage", [False, True])
def test_dict_observations_of_every_kind_come_back_as_given(optimize_memory_usage, device):
    parts = {
        "cell": spaces.Discrete(5),
        "cells": spaces.MultiDiscrete([3, 4]),
        "bits": spaces.MultiBinary(3),
        "image": spaces.Box(0, 255, (2, 32, 32), np.uint8),
        "vector": spaces.Box(-1, 1, (3,), np.float32),
    }
    space = spaces.Dict(parts, seed=0)
    buffer = PrioritizedReplayBuffer(8, space, spaces.Discrete(2), device, 1, optimize_memory_usage, n_steps=2)
    given = [{key: np.array([value]) for key, value in space.sample().items()} for _ in range(4)]
    for step in range(3):
        buffer.add(given[step], given[step + 1], np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    batch = buffer.sample(20)
    for row, index in enumerate(batch.indices.tolist()):
        for key in parts:
            assert batch.observations[key][row].ravel().tolist() == given[index][key].ravel().tolist()
            assert batch.next_observations[key][row].ravel().tolist() == given[min(index + 2, 3)][key].ravel().tolist()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(("field", "name"), [("reward", "reward"), ("obs", "observation"), ("next_obs", "observation")])
def test_a_value_that_is_not_finite_is_named_and_not_stored(field, name, bad):
    buffer = filled([1.0, 1.0], size=2)
    with pytest.raises(ValueError, match=name):
        add(buffer, **{field: bad})
    assert buffer.pos == 0
    assert all(part.isfinite().all() for part in buffer.sample(50) if part is not None)


@pytest.mark.parametrize(
    ("indices", "errors", "message"),
    [([0, 1], [5, np.nan], "NaN"), ([0], [np.inf], "error"), ([2], [1], "indices"), ([0, 1], [1], "2 indices but 1")],
)
def test_a_bad_priority_update_is_named_and_changes_nothing(indices, errors, message):
    buffer = filled([2.0, 3.0], alpha=1, eps=0)
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(indices, errors)
    assert buffer.priorities.ravel().tolist() == [2, 3]


@pytest.mark.parametrize("bad", [{"n_steps": 0}, {"mode": "best"}, {"alpha": -1}, {"gamma": 1.5}, {"eps": np.nan}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        make(**bad)


def test_an_empty_buffer_says_so():
    buffer = filled([1.0])
    buffer.reset()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)


@pytest.mark.parametrize("mode", ["proportional", "rank", "uniform"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer, 4))])
def test_a_copy_draws_the_same_batches(mode, clone, device):
    buffer = filled(np.random.rand(150), size=300, mode=mode, n_steps=2, device=device)
    add(buffer, reward=3)
    batches = [b.sample(64, rng=np.random.default_rng(0)) for b in (clone(buffer), buffer)]
    th.testing.assert_close(*batches, rtol=0, atol=0)
