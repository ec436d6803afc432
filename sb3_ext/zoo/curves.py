"""A sweep's learning curves."""

import math
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter

from sb3_ext.plots.axes import plain
from sb3_ext.zoo.records import Record
from sb3_ext.zoo.statistics import iqm, iqm_interval
from sb3_ext.zoo.table import Results

_N_GRID_POINTS = 200
_N_RESAMPLES = 1000
_MAX_COLUMNS = 3

Unit = Literal["steps", "seconds"]


def on_common_grid(records: list[Record], unit: Unit) -> tuple[np.ndarray, np.ndarray]:
    """Points from where every seed has been evaluated to where the last one ends, and the returns, (seeds, points).

    A seed that has ended keeps its last return.
    """
    curves = [np.array(record.evaluations)[:, [0 if unit == "steps" else 1, 2]].T for record in records]
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[grid >= max(x[0] for x, _ in curves)]
    if len(grid) > _N_GRID_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _N_GRID_POINTS).round().astype(int)]
    return grid, np.array([np.interp(grid, x, returns) for x, returns in curves])


def _draw(ax: Axes, records: list[Record], unit: Unit, style: dict) -> None:
    x, returns = on_common_grid(records, unit)
    ax.plot(x, iqm(returns), marker="o" if len(x) == 1 else None, **style)
    if interval := iqm_interval(returns, _N_RESAMPLES):
        ax.fill_between(x, *interval, color=style["color"], alpha=0.15, lw=0)


def learning_curves(results: Results, unit: Unit) -> Figure:
    """One panel for each env: each algorithm's IQM over seeds, in its 95% bootstrap band."""
    algos = dict.fromkeys(algo for by_algo in results.values() for algo in by_algo)
    styles: dict[str, dict] = {
        algo: {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "--"} for index, algo in enumerate(algos)
    }
    n_columns = min(math.ceil(math.sqrt(len(results))), _MAX_COLUMNS)
    n_rows = math.ceil(len(results) / n_columns)
    figure = Figure((max(5 * n_columns, 6.4), 3.4 * n_rows + 0.5), layout="constrained")
    for index, (env, by_algo) in enumerate(results.items()):
        ax = figure.add_subplot(n_rows, n_columns, index + 1)
        for algo, records in by_algo.items():
            if evaluated := [record for record in records if record.evaluations]:
                _draw(ax, evaluated, unit, styles[algo])
        ax.set(title=plain(env), ylabel="evaluation return", xlabel="env steps" if unit == "steps" else "seconds")
        ax.grid(alpha=0.25)
        if not ax.lines:
            ax.text(0.5, 0.5, "no evaluations: lower --eval-freq", ha="center", transform=ax.transAxes)
        elif unit == "steps":
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        else:
            ax.set_xscale("log")
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
            ax.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.4)))
    handles = [Line2D([], [], label=plain(algo), **style) for algo, style in styles.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=min(len(handles), 5), frameon=False)
    return figure
