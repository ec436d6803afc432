"""Logged experience: the records of whoever has been in control."""

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from sb3_ext import rows
from sb3_ext.acting.masks import INFO_KEY
from sb3_ext.config import given_arguments
from sb3_ext.observations import Observation, map_parts


class Transitions:
    """One row for each step, in the order that the steps happened. Bad input raises ``ValueError``, naming the row.

    The rows may come from many episodes, and may have gaps. A row follows on from the one before only if its
    observation equals that row's next observation, and only such rows share an n-step window.

    :param observations: (rows, ...), or a dict of such arrays for Dict observations
    :param actions: (rows, ...), those that were taken
    :param rewards: (rows,)
    :param next_observations: like ``observations``; at the end of an episode, its final observation
    :param terminations: (rows,), true where the task ended
    :param truncations: (rows,), true where an episode was cut short, as by a time limit
    :param action_masks: (rows, n_actions), true for the actions that were allowed. By default they are the previous
        row's ``next_action_masks``.
    :param next_action_masks: the same for ``next_observations``. By default they are the next row's ``action_masks``.
    """

    def __init__(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminations: Any,
        truncations: Any = None,
        action_masks: Any = None,
        next_action_masks: Any = None,
    ) -> None:
        _require_same_order("index", given_arguments(locals()))
        _require_same_order("columns", {"observations": observations, "next_observations": next_observations})
        n_rows = len(np.atleast_1d(rewards := rows.numbers("rewards", rewards)))
        if not n_rows:
            raise ValueError("The logs are empty: rewards has no rows")
        self.rewards = rows.shaped("rewards", rewards, (), n_rows)
        self.observations: Observation = _observations("observations", observations, n_rows)
        self.next_observations: Observation = _observations("next_observations", next_observations, n_rows)
        shapes = [map_parts(np.shape, part) for part in (self.observations, self.next_observations)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"next_observations has shape {shapes[1]}, but observations has {shapes[0]}")
        self.actions = _column("actions", actions, n_rows)
        self.terminations = rows.flags("terminations", terminations, n_rows)
        self.truncations = rows.flags("truncations", np.zeros(n_rows) if truncations is None else truncations, n_rows)

        ended = self.terminations | self.truncations
        before, after = (
            map_parts(lambda part, at=at: part[at], obs)  # type: ignore[misc]
            for obs, at in ((self.next_observations, slice(-1)), (self.observations, slice(1, None)))
        )
        #: (rows,), true where the next row is the next step of the same episode.
        self.goes_on = np.append(rows.are_equal(before, after), False) & ~ended
        self.action_masks, self.next_action_masks = self._masks(action_masks, next_action_masks, ended)

    def _masks(self, masks: Any, next_masks: Any, ended: np.ndarray) -> tuple[Any, Any]:
        """Either kind gives the other, wherever the rows follow on. Elsewhere all actions count as allowed."""
        if masks is None and next_masks is None:
            return None, None
        name, given = ("next_action_masks", next_masks) if masks is None else ("action_masks", masks)
        shape = _column(name, given, len(self)).shape[1:]
        if len(shape) != 1:
            raise ValueError(f"{name} has shape {(len(self), *shape)}, but (rows, n_actions) is needed")
        if masks is not None:
            masks = rows.flags("action_masks", masks, len(self), shape)
            rows.require_a_choice("action_masks", masks)
        if next_masks is not None:
            next_masks = rows.flags("next_action_masks", next_masks, len(self), shape)
            # A final state may allow nothing.
            next_masks[ended & ~next_masks.any(axis=1)] = True
            rows.require_a_choice("next_action_masks", next_masks)
        if masks is None:
            masks = np.roll(next_masks | ~self.goes_on[:, None], 1, axis=0)
        return masks, np.roll(masks, -1, axis=0) | ~self.goes_on[:, None] if next_masks is None else next_masks

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Transitions({len(self)} rows in {np.count_nonzero(~self.goes_on)} sequences)"

    @classmethod
    def from_minari(cls, dataset: Any) -> "Transitions":
        """All the episodes of a dataset, with the masks in ``infos["action_mask"]`` if every episode has them.

        :param dataset: a ``minari.MinariDataset``, as from ``minari.load_dataset``
        """
        if not hasattr(dataset, "iterate_episodes"):
            raise ValueError(f"dataset ({dataset!r}) must be a MinariDataset; open one with minari.load_dataset")
        episodes = list(dataset.iterate_episodes())
        if not episodes:
            raise ValueError("The logs are empty: the dataset has no episodes")
        # An episode has an observation and an info more than it has steps.
        observations = [episode.observations for episode in episodes]
        masks = [(episode.infos or {}).get(INFO_KEY) for episode in episodes]
        has_masks = all(mask is not None for mask in masks)
        terminations = _joined(episode.terminations for episode in episodes)
        truncations = _joined(episode.truncations for episode in episodes)
        truncations[np.cumsum([len(episode.rewards) for episode in episodes]) - 1] = True
        return cls(
            _joined(observations, slice(-1)),
            _joined(episode.actions for episode in episodes),
            _joined(episode.rewards for episode in episodes),
            _joined(observations, slice(1, None)),
            terminations,
            truncations & ~terminations,
            _joined(masks, slice(-1)) if has_masks else None,
            _joined(masks, slice(1, None)) if has_masks else None,
        )


def _require_same_order(axis: str, arguments: dict[str, Any]) -> None:
    """Rows and columns are matched by position, where a user of pandas may expect them to be matched by label."""
    labels: dict[str, Any] = {name: getattr(values, axis, None) for name, values in arguments.items()}
    labelled = [(name, index) for name, index in labels.items() if getattr(index, "is_unique", False)]
    for (first, ours), (name, theirs) in combinations(labelled, 2):
        if not ours.equals(theirs) and len(ours) == len(theirs) and ours.isin(theirs).all():
            raise ValueError(f"{name} has the {axis} of {first} in another order; put them in the same order")


def _observations(name: str, values: Any, n_rows: int) -> Observation:
    if isinstance(values, Mapping) and values:
        return {key: _column(f"{name}[{key!r}]", part, n_rows) for key, part in values.items()}
    return _column(name, values, n_rows)


def _column(name: str, values: Any, n_rows: int) -> np.ndarray:
    array = rows.numbers(name, values)
    if array.shape[:1] != (n_rows,):
        raise ValueError(f"{name} has shape {array.shape}, but rewards has {n_rows} rows")
    return array


def _joined(episodes: Iterable[Any], steps: slice = slice(None)) -> Any:
    """Those steps of each episode's array, or dict of arrays, end to end."""
    parts = list(episodes)
    if isinstance(parts[0], dict):
        return {key: _joined((part[key] for part in parts), steps) for key in parts[0]}
    if not isinstance(parts[0], np.ndarray):
        raise ValueError(
            f"The dataset has a {type(parts[0]).__name__} where SB3 needs an array, as for a Tuple or a Text space; "
            "turn its episodes into arrays, and give those to Transitions"
        )
    return np.concatenate([part[steps] for part in parts])
