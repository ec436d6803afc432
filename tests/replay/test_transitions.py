"""Logs as users hand them over: what is accepted, what is refused, and which rows share a window."""

import copy
import io

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from sb3_ext import Transitions
from sb3_ext.replay.logs import LogBuffer

BOX, ACTIONS = spaces.Box(-100, 100, (2,)), spaces.Discrete(3)
CSV = """x,is_on,action,reward,next_x,next_is_on,done,may_0,may_1,may_2
0.1,True,0,1.5,0.2,False,False,True,False,True
0.2,False,1,0,0.3,True,TRUE,False,True,True
7,True,2,-1,8,True,false,True,True,True
"""


def columns(**changes):
    """Six rows of one episode. A change is a whole column, or a dict of the rows to replace."""
    states = [[float(step), 0.0] for step in range(7)]
    arguments = {
        "observations": states[:-1],
        "actions": [0, 1, 2, 0, 1, 2],
        "rewards": [1.0] * 6,
        "next_observations": states[1:],
        "terminations": [False] * 6,
        "truncations": [False] * 6,
        "action_masks": [[True] * 3] * 6,
        "next_action_masks": [[True] * 3] * 6,
    }
    for name, change in changes.items():
        is_by_row = isinstance(change, dict) and change and all(isinstance(row, int) for row in change)
        arguments[name] = [change.get(*entry) for entry in enumerate(arguments[name])] if is_by_row else change
    return arguments


def buffer_of(logs, observation_space=BOX):
    return LogBuffer(logs, observation_space, ACTIONS, th.device("cpu"))


def from_csv(text):
    frame = pd.read_csv(io.StringIO(text))
    before, after = frame[["x", "is_on"]], frame[["next_x", "next_is_on"]]
    return Transitions(
        before, frame.action, frame[["reward"]], after, frame.done, action_masks=frame.filter(like="may")
    )


BAD_ENTRIES = [
    ("rewards", np.nan, "not finite"),
    ("rewards", None, "not finite"),
    ("rewards", 1e39, "too large"),
    ("rewards", "n/a", "'n/a'"),
    ("rewards", [1.0, 2.0], "numbers"),
    ("observations", [0.0, np.inf], "not finite"),
    ("observations", [0.0], "numbers"),
    ("observations", [0.0, [1.0]], "numbers"),
    ("next_observations", [0.0, "high"], "'high'"),
    ("actions", 3, "outside Discrete"),
    ("actions", -1, "outside Discrete"),
    ("actions", 0.5, "outside Discrete"),
    ("actions", "left", "'left'"),
    ("terminations", 2, "neither true nor false"),
    ("terminations", "yes", "'yes'"),
    ("truncations", np.nan, "not finite"),
    ("action_masks", [False] * 3, "forbids every action"),
    ("action_masks", [True, True], "numbers"),
    ("next_action_masks", [False] * 3, "forbids every action"),
    ("next_action_masks", [1, 0.5, 1], "neither true nor false"),
]


@pytest.mark.parametrize("row", [0, 4])
@pytest.mark.parametrize(("name", "entry", "problem"), BAD_ENTRIES)
def test_a_bad_entry_is_refused_with_its_column_and_row(name, entry, problem, row):
    with pytest.raises(ValueError, match=rf"^{name} .*row {row}\b") as error:
        buffer_of(Transitions(**columns(**{name: {row: entry}})))
    assert problem in str(error.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_masks": {4: [True, False, True]}}, "actions has 1 in row 4, which is forbidden"),
        ({"action_masks": None, "next_action_masks": {3: [True, False, True]}}, "1 in row 4, which is forbidden"),
        ({"rewards": []}, "empty"),
        ({"rewards": [1.0] * 5}, r"observations has shape \(6, 2\), but rewards has 5 rows"),
        ({"rewards": np.ones((6, 2))}, r"rewards has shape \(6, 2\)"),
        ({"actions": [0] * 7}, r"actions has shape \(7,\)"),
        ({"actions": np.eye(3)[[0] * 6]}, r"actions has shape \(6, 3\)"),
        ({"terminations": False}, r"terminations has shape \(\)"),
        ({"next_observations": np.ones((6, 3))}, r"next_observations has shape \(6, 3\)"),
        ({"next_observations": {"x": np.ones((6, 2))}}, "next_observations has shape {'x'"),
        ({"observations": {"x": {"y": np.ones(6)}}}, r"observations\['x'\] must be an array"),
        ({"observations": {}}, "observations must be an array"),
        (dict.fromkeys(["observations", "next_observations"], np.ones((6, 3))), r"\(6, 2\) is needed"),
        ({"action_masks": [True] * 6}, r"action_masks has shape \(6,\)"),
        ({"action_masks": np.ones((6, 4)), "next_action_masks": None}, "4 columns"),
    ],
)
def test_columns_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        buffer_of(Transitions(**columns(**changes)))


def test_a_csv_comes_in_as_pandas_reads_it():
    logs = from_csv(CSV)
    np.testing.assert_array_equal(buffer_of(logs).observations[:, 0], np.float32([[0.1, 1], [0.2, 0], [7, 1]]))
    assert (logs.rewards.tolist(), logs.terminations.tolist()) == ([1.5, 0, -1], [False, True, False])
    assert logs.next_action_masks.tolist() == [[False, True, True], [True] * 3, [True] * 3]
    assert repr(logs) == "Transitions(3 rows in 2 sequences)"


@pytest.mark.parametrize(
    ("cell", "typo", "message"),
    [
        ("TRUE", "", "terminations has nan in row 1"),
        ("TRUE", "yes", "terminations .* row 1 has 'yes'"),
        ("\n7,", "\nseven,", "observations .* row 2 .*seven"),
        ("\n7,True", "\n7,Tru", "observations .* row 2 .*Tru"),
        (",-1,", ",-1 €,", "rewards .* row 2 .*€"),
        (",2,", ",,", "actions has nan in row 2"),
    ],
)
def test_a_bad_cell_of_a_csv_is_found(cell, typo, message):
    with pytest.raises(ValueError, match=message):
        from_csv(CSV.replace(cell, typo))


def test_pandas_columns_of_arrays_and_of_nullable_types_are_taken_by_position():
    frame = pd.DataFrame(columns(), index=[9, 3, 5, 1, 0, 7]).convert_dtypes()
    np.testing.assert_array_equal(Transitions(**frame).observations, columns()["observations"])
    frame.loc[1, "terminations"] = pd.NA
    with pytest.raises(ValueError, match=r"terminations .*row 3"):
        Transitions(**frame)


def test_the_users_arrays_are_neither_changed_nor_shared_with_the_buffer():
    given = columns(terminations={2: True}, next_action_masks={2: [False] * 3})
    given = {name: np.array(values) for name, values in given.items()}
    given |= {name: np.float32(given[name]) for name in ("observations", "next_observations", "rewards")}
    before = copy.deepcopy(given)
    tables = buffer_of(Transitions(**given)).storage.tables.values()
    np.testing.assert_equal(given, before)
    assert not any(np.shares_memory(table.host, array) for table in tables for array in given.values())


@pytest.mark.parametrize("as_dict", [False, True])
def test_windows_match_a_naive_twin_on_logs_with_gaps(as_dict):
    rng, n_rows, gamma = np.random.default_rng(0), 60, 0.5
    # Only the second number shows a gap. An episode's end shows in no observation.
    steps = np.cumsum(rng.choice([1, 1, 1, 2], n_rows))
    obs, next_obs = (np.stack([np.zeros(n_rows), steps + ahead], axis=1) for ahead in (0, 1))
    rewards, (terminations, truncations) = rng.normal(size=n_rows), rng.random((2, n_rows)) < 0.15
    split = (lambda x: {"a": x[:, 0], "b": x[:, 1]}) if as_dict else (lambda x: x)
    logs = Transitions(split(obs), np.zeros(n_rows), rewards, split(next_obs), terminations, truncations)
    buffer = buffer_of(logs, spaces.Dict(dict.fromkeys("ab", spaces.Box(0, 200, (1,)))) if as_dict else BOX)
    buffer.n_steps, buffer.gamma = 3, gamma

    def window(first):
        last = first
        while last < min(first + 2, n_rows - 1):
            if terminations[last] or truncations[last] or steps[last + 1] != steps[last] + 1:
                break
            last += 1
        total = sum(gamma ** (row - first) * rewards[row] for row in range(first, last + 1))
        return total, gamma ** (last + 1 - first), terminations[last], steps[last] + 1

    batch = buffer.sample(600, rng=rng)
    reached = batch.next_observations["b"] if as_dict else batch.next_observations[:, 1:]
    assert set(batch.indices.tolist()) == set(range(n_rows))
    found = th.cat([batch.rewards, batch.discounts, batch.dones, reached], dim=1)
    np.testing.assert_allclose(found, [window(row) for row in batch.indices.tolist()], atol=1e-6)


def test_either_kind_of_mask_gives_the_other_only_where_rows_follow_on():
    masks, everything = ~np.eye(3, dtype=bool)[[1, 2, 0, 1, 2, 0]], [True] * 3
    logs = Transitions(**columns(truncations={2: True}, action_masks=masks, next_action_masks=None))
    np.testing.assert_array_equal(logs.next_action_masks, [*masks[1:3], everything, *masks[4:], everything])
    logs = Transitions(**columns(truncations={2: True}, action_masks=None, next_action_masks=masks))
    np.testing.assert_array_equal(logs.action_masks, [everything, *masks[:2], everything, *masks[3:5]])


@pytest.fixture
def minari_dataset(tmp_path, monkeypatch):
    """Writes episodes to disk and opens them again. Minari's DataCollector makes the same files, but needs JAX."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def make(episodes, **kwargs):
        minari.create_dataset_from_buffers("logs-v0", [EpisodeBuffer(**episode) for episode in episodes], **kwargs)
        return minari.load_dataset("logs-v0")

    return make


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset_gives_its_steps_and_masks(minari_dataset):
    env, episodes, steps = gym.make("Taxi-v4"), [], []
    for seed, length in enumerate([4, 1, 3]):
        obs, info = env.reset(seed=seed)
        states, masks, actions, rewards = [obs], [info["action_mask"]], [], []
        for _ in range(length):
            actions.append(int(masks[-1].argmax()))
            obs, reward, _, _, info = env.step(actions[-1])
            steps.append((states[-1], actions[-1], reward, obs, masks[-1], info["action_mask"]))
            states, masks, rewards = [*states, obs], [*masks, info["action_mask"]], [*rewards, reward]
        # The first is terminated, and the others are left open.
        ends = {"terminations": [False] * (length - 1) + [seed == 0], "truncations": [False] * length}
        infos = {"action_mask": np.array(masks)}
        episodes.append({"observations": states, "actions": actions, "rewards": rewards, "infos": infos, **ends})
    logs = Transitions.from_minari(minari_dataset(episodes, env=env))
    names = ("observations", "actions", "rewards", "next_observations", "action_masks", "next_action_masks")
    for name, expected in zip(names, zip(*steps, strict=True), strict=True):
        np.testing.assert_array_equal(getattr(logs, name), expected)
    assert (np.flatnonzero(logs.terminations).tolist(), np.flatnonzero(logs.truncations).tolist()) == ([3], [4, 7])


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("as_dict", [True, False])
def test_minaris_dict_observations_are_kept_and_its_tuples_refused(as_dict, minari_dataset):
    parts, kinds = {"a": np.arange(3), "b": np.ones((3, 2), np.float32)}, {"a": ACTIONS, "b": BOX}
    episode = {"actions": [0, 1], "rewards": [1, 2], "terminations": [False, True], "truncations": [False, False]}
    dataset = minari_dataset(
        [episode | {"observations": parts if as_dict else tuple(parts.values())}] * 2,
        observation_space=spaces.Dict(kinds) if as_dict else spaces.Tuple(kinds.values()),
        action_space=ACTIONS,
    )
    if as_dict:
        buffer = buffer_of(Transitions.from_minari(dataset), dataset.observation_space)
        assert buffer.next_observations["a"].ravel().tolist() == [1, 2, 1, 2]
    else:
        with pytest.raises(ValueError, match="Tuple"):
            Transitions.from_minari(dataset)


def test_a_datasets_name_is_not_a_dataset():
    with pytest.raises(ValueError, match=r"minari\.load_dataset"):
        Transitions.from_minari("logs-v0")


def test_pandas_labels_in_another_order_are_refused_and_shifted_ones_are_not():
    frame = pd.DataFrame(np.arange(12.0).reshape(6, 2), columns=["a", "b"])
    zeros = np.zeros(6)
    with pytest.raises(ValueError, match="next_observations has the columns of observations in another order"):
        Transitions(frame, zeros, zeros, frame[["b", "a"]], zeros)
    with pytest.raises(ValueError, match="rewards has the index of observations in another order"):
        Transitions(frame, zeros, frame["a"][::-1], frame, zeros)
    assert Transitions(frame[:-1], zeros[1:], frame["a"][1:], frame[1:], zeros[1:]).goes_on.sum() == 4
