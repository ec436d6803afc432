"""Draws each run's scaled score, task by task."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.suite.report import columns_of, scaled_score
from benchmarks.suite.tasks import TASKS


def draw(results: list[dict[str, Any]], path: Path) -> None:
    columns = columns_of(results)
    names = [name for name in TASKS if any(name in column for column in columns.values())]
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(columns)
    for index, (label, column) in enumerate(columns.items()):
        places = {name: at - 0.4 + (index + 0.5) * width for at, name in enumerate(names) if name in column}
        axes.bar(list(places.values()), [scaled_score(column[name]) for name in places], width, label=label)
        runs = [(place, scaled_score([run])) for name, place in places.items() for run in column[name]]
        axes.scatter(*zip(*runs, strict=True), s=3, color="black", zorder=3, clip_on=False)
    axes.set_xticks(range(len(names)), [name + "*" * TASKS[name].set_aside for name in names], rotation=35, ha="right")
    axes.set(ylim=(0, 1), xlim=(-0.6, len(names) - 0.4), ylabel="score: 0 is no skill, 1 is the best known")
    axes.set_xlabel("bars are medians, dots are seeds, and * marks the tasks set aside")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(columns), frameon=False)
    figure.savefig(path, dpi=110)
