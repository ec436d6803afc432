"""From the forms that a user may give a run in, to curves."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.arguments import require_finite
from sb3_ext.plots.monitor_files import Episode, read_episodes


def series(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} ({values!r}) must be a sequence of numbers") from error
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} has shape {array.shape}; it must be a sequence of one or more numbers")
    require_finite(name, array)
    return array


class Curve(NamedTuple):
    x: np.ndarray
    returns: np.ndarray
    unit: str = "env steps"


def _from_episodes(source: object, episodes: list[Episode]) -> Curve:
    if not episodes:
        raise ValueError(f"runs has no finished episode in {source}; train for longer")
    _, lengths, returns = np.array(sorted(episodes, key=lambda episode: episode[0])).T
    return Curve(lengths.cumsum(), returns)


def _episodes_in_env(env: Monitor | VecEnv) -> list[Episode]:
    names = ("episode_times", "episode_lengths", "episode_returns")
    if isinstance(env, Monitor):
        return list(zip(*(getattr(env, name) for name in names), strict=True))
    if not all(map(env.has_attr, names)):
        raise ValueError(
            "runs has a VecEnv whose envs lack Monitor, so it keeps no list of episodes; add Monitor, or pass the "
            "file that VecMonitor wrote (for make_atari_vec_env, its monitor_dir)"
        )
    per_env = zip(*map(env.get_attr, names), strict=True)
    return [episode for columns in per_env for episode in zip(*columns, strict=True)]


def _starts_with_number(source: Any) -> bool:
    if hasattr(source, "__array__"):
        source = np.asarray(source).tolist()
    return isinstance(source, Sequence) and len(source) > 0 and isinstance(source[0], int | float | np.number)


def read_runs(source: Any) -> list[Curve]:
    """One curve for each run in ``source``, whose forms ``plot_learning_curves`` lists."""
    if isinstance(source, Monitor | VecEnv):
        return [_from_episodes(source, _episodes_in_env(source))]
    if isinstance(source, str | os.PathLike):
        return [_from_episodes(source, read_episodes(source))]
    if _starts_with_number(source):
        returns = series("returns", source)
        return [Curve(np.arange(1, len(returns) + 1), returns, "episodes")]
    if not isinstance(source, Sequence | np.ndarray) or not len(source):
        raise ValueError(f"runs has {source!r}; give a Monitor, a VecEnv, a path, returns, or (steps, returns)")
    if isinstance(source, tuple) and len(source) == 2 and _starts_with_number(source[0]):
        steps, returns = series("steps", source[0]), series("returns", source[1])
        if len(steps) != len(returns) or (np.diff(steps) < 0).any():
            raise ValueError(
                f"runs has a tuple of {len(steps)} steps and {len(returns)} returns; (steps, returns) needs ascending "
                "steps, one for each return, and several runs go in a list"
            )
        return [Curve(steps, returns)]
    return [curve for run in source for curve in read_runs(run)]
