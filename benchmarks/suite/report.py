"""Turns results into Markdown tables."""

import json
from collections import defaultdict
from statistics import mean, median
from typing import Any

from benchmarks.suite.tasks import TASKS

TOLERANCE = 0.05
LEGEND = (
    "A task's cell has the median over seeds: the scaled score, then the raw score and the number of seeds. "
    "Scaled scores are clipped to between 0, for no skill, and 1, for the best known. "
    f"An agent is level with PPO if its scaled score is at most {TOLERANCE} lower after the same steps."
)

# One agent's results on each task.
Column = dict[str, list[dict[str, Any]]]


def label(result: dict[str, Any]) -> str:
    """Runs with other arguments or another budget get a column of their own."""
    kwargs = f" {json.dumps(result['kwargs'], sort_keys=True)}" if result["kwargs"] else ""
    steps = f" at {result['steps']} steps" if result["steps"] != TASKS[result["task"]].steps else ""
    return result["agent"] + kwargs + steps


def raw_score(runs: list[dict[str, Any]]) -> float:
    return median(run["score"] for run in runs)


def scaled_score(runs: list[dict[str, Any]]) -> float:
    return min(max(TASKS[runs[0]["task"]].scale(raw_score(runs)), 0.0), 1.0)


def task_cell(runs: list[dict[str, Any]] | None) -> str:
    return f"{scaled_score(runs):.2f} ({raw_score(runs):.5g}; {len(runs)})" if runs else ""


def mean_cell(column: Column, set_aside: bool) -> str:
    scores = [scaled_score(runs) for name, runs in column.items() if TASKS[name].set_aside == set_aside]
    total = sum(task.set_aside == set_aside for task in TASKS.values())
    return f"{mean(scores):.2f} ({len(scores)} of {total} tasks)" if scores else ""


def worst_cell(column: Column) -> str:
    name = min(column, key=lambda name: scaled_score(column[name]))
    return f"{scaled_score(column[name]):.2f} ({name})"


def against_ppo_cell(column: Column, columns: dict[str, Column]) -> str:
    level = [
        scaled_score(runs) >= scaled_score(rival) - TOLERANCE
        for name, runs in column.items()
        if (rival := columns.get(label({**runs[0], "agent": "ppo", "kwargs": {}}), {}).get(name)) and rival is not runs
    ]
    return f"{mean(level):.0%} ({sum(level)} of {len(level)})" if level else ""


def threshold_cell(runs: list[dict[str, Any]] | None, threshold: float) -> str:
    if not runs:
        return ""
    reached = sum(run["score"] >= threshold for run in runs)
    return f"{'yes' if raw_score(runs) >= threshold else 'no'} ({reached} of {len(runs)} seeds)"


def summary(column: Column, columns: dict[str, Column]) -> dict[str, str]:
    runs = [run for task_runs in column.values() for run in task_runs]
    return {
        "mean over the tasks set aside": mean_cell(column, set_aside=True),
        "mean over the tuning tasks": mean_cell(column, set_aside=False),
        "the worst task's median": worst_cell(column),
        "tasks level with or ahead of PPO": against_ppo_cell(column, columns),
        **{
            f"the median on {name} reaches {task.threshold}": threshold_cell(column.get(name), task.threshold)
            for name, task in TASKS.items()
            if task.threshold is not None
        },
        "runs that warned": f"{sum(bool(run['warnings']) for run in runs)} of {len(runs)}",
        "CPU minutes of training": f"{sum(run['cpu_seconds'] for run in runs) / 60:.1f}",
    }


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def columns_of(results: list[dict[str, Any]]) -> dict[str, Column]:
    columns: dict[str, Column] = defaultdict(lambda: defaultdict(list))
    for result in results:
        columns[label(result)][result["task"]].append(result)
    return columns


def report(results: list[dict[str, Any]]) -> str:
    columns = columns_of(results)
    by_task = [
        [name + " (set aside)" * task.set_aside, f"{task.steps // 1000}k", f"{task.no_skill:g}", f"{task.best:g}"]
        + [task_cell(column.get(name)) for column in columns.values()]
        for name, task in TASKS.items()
        if any(name in column for column in columns.values())
    ]
    summaries = [summary(column, columns) for column in columns.values()]
    overall = [[measure, *(cells[measure] for cells in summaries)] for measure in summaries[0]]
    return "\n\n".join(
        [LEGEND, table(["task", "steps", "no skill", "best", *columns], by_task), table(["", *columns], overall)]
    )
