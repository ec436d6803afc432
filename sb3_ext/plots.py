"""Return distributions and learning curves. Needs the ``plots`` extra.

Each function draws on ``ax``, or on a new figure, and returns the axes: ``ax.figure.savefig(path)`` writes it.
"""

import csv
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.acting.actor import Observation
from sb3_ext.arguments import require_choice, require_finite, require_integer

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.ticker import EngFormatter
except ImportError as error:
    raise ImportError("sb3_ext.plots needs the plots extra: pip install 'sb3-ext[plots]'") from error

__all__ = ["plot_learning_curves", "plot_return_distribution"]

_N_BINS = 40
_N_GRID_POINTS = 500


def _new_axes() -> Axes:
    return plt.subplots(figsize=(6.4, 4), layout="constrained")[1]


def _plain(label: object) -> str:
    """Matplotlib reads $...$ as maths, and leaves a label that starts with an underscore out of the legend."""
    text = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def _series(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} ({values!r}) must be a sequence of numbers") from error
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} has shape {array.shape}; it must be a sequence of one or more numbers")
    require_finite(name, array)
    return array


# Return distributions


def _named_distributions(
    model: Any, observation: Observation, labels: Sequence[str] | None
) -> list[tuple[str, np.ndarray, np.ndarray]]:
    if not hasattr(model, "return_distribution"):
        raise ValueError(f"model ({type(model).__name__}) has no return distribution; learn one with QRTD(agent=model)")
    if model.policy.prepare(observation)[1]:
        raise ValueError("observation is a batch; pass one observation, such as obs[0] from a VecEnv")
    values, masses = model.return_distribution(observation)
    if values.ndim == 1:
        names, values, masses = [type(model).__name__], values[None], masses[None]
    else:
        names = [f"action {model.action_space.start + index}" for index in range(len(values))]
    if labels is not None and (isinstance(labels, str) or len(labels) != len(names)):
        raise ValueError(f"labels ({labels!r}) must be a list of {len(names)}, one for each distribution")
    return list(zip(names if labels is None else labels, values, masses, strict=True))


def _bin_edges(supports: list[np.ndarray]) -> np.ndarray:
    """Bins that cover every value. Each gets the same number of evenly spaced atoms, or false spikes appear."""
    edges = np.histogram_bin_edges(np.concatenate(supports), _N_BINS)
    gaps = np.diff(supports[0])
    if len(gaps) < 2 or gaps[0] == 0 or not np.allclose(gaps, gaps[0], rtol=1e-2, atol=0):
        return edges
    gap = gaps.mean()
    width, origin = gap * max(round((edges[1] - edges[0]) / gap), 1), supports[0][0] - gap / 2
    return origin + width * np.arange((edges[0] - origin) // width, (edges[-1] - origin) // width + 2)


def plot_return_distribution(
    model: Any,
    observation: Observation,
    *,
    labels: Sequence[str] | None = None,
    samples: ArrayLike | None = None,
    kind: str = "cdf",
    ax: Axes | None = None,
) -> Axes:
    """Draw the return distribution of each action in a state, or of the state for ``QRTD``. The legend has the means.

    :param model: a Q-learning agent with a distributional head, or a ``QRTD``
    :param observation: one observation, as for ``predict``
    :param labels: a name for each action, or one name for ``QRTD``
    :param samples: returns to compare with, from Monte Carlo rollouts say, drawn in grey
    :param kind: ``"cdf"``, which shows every atom or quantile exactly, or ``"histogram"``
    :param ax: the axes to draw on
    """
    require_choice("kind", kind, ("cdf", "histogram"))
    drawn: list[tuple[str, np.ndarray, np.ndarray, dict[str, Any]]] = [
        (*distribution, {"linewidth": 1.6}) for distribution in _named_distributions(model, observation, labels)
    ]
    if samples is not None:
        returns = np.sort(_series("samples", samples))
        grey = {"color": "0.7", "linewidth": 4, "zorder": 0.9}
        drawn.append(("samples", returns, np.full(len(returns), 1 / len(returns)), grey))

    ax = ax or _new_axes()
    edges = _bin_edges([values.astype(float) for _, values, _, _ in drawn])
    for name, values, masses, style in drawn:
        if kind == "cdf":
            x, y = np.r_[edges[0], values, edges[-1]], np.r_[0, masses.cumsum(), masses.sum()]
        else:
            x, y = np.r_[edges[0], edges], np.r_[0, np.histogram(values, edges, weights=masses)[0], 0]
        (line,) = ax.step(x, y, where="post", label=f"{_plain(name)} (mean {values @ masses:.3g})", **style)
        if kind == "histogram":
            ax.fill_between(x, y, step="post", color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel="return", ylabel="cumulative probability" if kind == "cdf" else "probability")
    ax.legend(frameon=False)
    return ax


# Learning curves


class _Curve(NamedTuple):
    x: np.ndarray
    returns: np.ndarray
    unit: str = "env steps"


def _from_episodes(source: object, episodes: list[tuple[float, float, float]]) -> _Curve:
    """:param episodes: (time of ending, length, return), from any number of envs"""
    if not episodes:
        raise ValueError(f"runs has no finished episode in {source}; train for longer")
    _, lengths, returns = np.array(sorted(episodes, key=lambda episode: episode[0])).T
    return _Curve(lengths.cumsum(), returns)


def _episodes_in_file(path: str | os.PathLike) -> list[tuple[float, float, float]]:
    # A run that is still going, or was killed, may have left half a line at the end.
    lines = Path(path).read_text().split("\n")[:-1]
    try:
        start = json.loads(lines[0].removeprefix("#"))["t_start"]
        return [(start + float(row["t"]), float(row["l"]), float(row["r"])) for row in csv.DictReader(lines[1:])]
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"runs has {path}, which is not a Monitor CSV file ({error!r})") from error


def _episodes_in_env(env: Monitor | VecEnv) -> list[tuple[float, float, float]]:
    names = ("episode_times", "episode_lengths", "episode_returns")
    if isinstance(env, Monitor):
        return list(zip(*(getattr(env, name) for name in names), strict=True))
    if not all(env.env_is_wrapped(Monitor)):
        raise ValueError("runs has a VecEnv whose envs lack Monitor; add it, or pass the file that VecMonitor wrote")
    per_env = zip(*map(env.get_attr, names), strict=True)
    return [episode for columns in per_env for episode in zip(*columns, strict=True)]


def _read_runs(source: Any) -> list[_Curve]:
    if isinstance(source, Monitor | VecEnv):
        return [_from_episodes(source, _episodes_in_env(source))]
    if isinstance(source, str | os.PathLike):
        files = [source] if os.path.isfile(source) else sorted(Path(source).glob(f"*{Monitor.EXT}"))
        if not files:
            raise ValueError(f"runs has {source}, which is neither a file nor a folder with *{Monitor.EXT} files")
        return [_from_episodes(source, [episode for file in files for episode in _episodes_in_file(file)])]
    if not isinstance(source, Sequence | np.ndarray) or not len(source):
        raise ValueError(f"runs has {source!r}; give a Monitor, a VecEnv, a path, returns, or (steps, returns)")
    if isinstance(source[0], int | float | np.number):
        returns = _series("returns", source)
        return [_Curve(np.arange(1, len(returns) + 1), returns, "episodes")]
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], list | range | np.ndarray):
        steps, returns = _series("steps", source[0]), _series("returns", source[1])
        if len(steps) != len(returns) or (np.diff(steps) < 0).any():
            raise ValueError(
                f"runs has a tuple of {len(steps)} steps and {len(returns)} returns; (steps, returns) needs ascending "
                "steps, one for each return, and several runs go in a list"
            )
        return [_Curve(steps, returns)]
    return [curve for run in source for curve in _read_runs(run)]


def _trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    counts = np.minimum(np.arange(1, len(values) + 1), window)
    return np.convolve(values, np.ones(min(window, len(values))))[: len(values)] / counts


def _on_common_grid(curves: list[_Curve]) -> tuple[np.ndarray, np.ndarray]:
    """The stretch that every curve covers, and their values there, (curves, points)."""
    first, last = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    if first > last:
        raise ValueError(f"runs under one label must overlap, but one ends at {last:g} and one starts at {first:g}")
    grid = curves[0].x
    if not all(np.array_equal(curve.x, grid) for curve in curves):
        grid = np.linspace(first, last, _N_GRID_POINTS)
    elif len(curves) == 1:
        return grid, curves[0].returns[None]
    return grid, np.array([np.interp(grid, curve.x, curve.returns) for curve in curves])


def plot_learning_curves(runs: Any, *, window: int = 20, ax: Axes | None = None) -> Axes:
    """Draw episode returns over training.

    A run is a ``Monitor``, a ``VecEnv`` of them such as ``model.get_env()``, a Monitor CSV file or a folder of them,
    a tuple of arrays ``(steps, returns)``, or an array of returns, which is drawn against the episode's number.
    A list of runs, one for each seed say, is drawn as their mean and range, over the stretch that all of them cover.

    :param runs: a run, a list of runs, or a dict from labels to either
    :param window: each point is the mean of the last so many returns; 1 draws them as they are
    :param ax: the axes to draw on
    """
    require_integer("window", window)
    labelled = isinstance(runs, Mapping)
    groups = {label: _read_runs(source) for label, source in (runs if labelled else {"": runs}).items()}
    units = {curve.unit for curves in groups.values() for curve in curves}
    if not units:
        raise ValueError("runs is empty; give at least one run")
    if len(units) > 1:
        raise ValueError("runs mixes curves over episodes with curves over env steps; give each as (steps, returns)")
    lines = {
        label: _on_common_grid([curve._replace(returns=_trailing_mean(curve.returns, window)) for curve in curves])
        for label, curves in groups.items()
    }

    ax = ax or _new_axes()
    for label, (x, returns) in lines.items():
        (line,) = ax.plot(x, returns.mean(axis=0), marker="o" if x[0] == x[-1] else None, label=_plain(label))
        if len(returns) > 1:
            ax.fill_between(x, returns.min(axis=0), returns.max(axis=0), color=line.get_color(), alpha=0.15, lw=0)
    ax.set(xlabel=units.pop(), ylabel="episode return" + (f", mean of the last {window}" if window > 1 else ""))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    if labelled:
        ax.legend(frameon=False)
    return ax
