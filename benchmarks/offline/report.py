"""The results as Markdown tables of means over seeds."""

from itertools import product
from typing import Any

import numpy as np

from benchmarks.offline.loggers import KINDS, TASKS, random_and_logger
from benchmarks.offline.runs import AGENTS, GOOD, PEERS

Results = list[dict[str, Any]]


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def _matching(results: Results, **fields: Any) -> Results:
    return [result for result in results if fields.items() <= result.items()]


def _scores(results: Results) -> str:
    """Scaled from a random policy (0) to the logger (1), with the raw score in brackets."""
    agents = [agent for agent in (*AGENTS, *PEERS) if _matching(results, agent=agent)]
    rows, scaled = [["task", "logs", "random", "logger", *agents]], {agent: [] for agent in agents}
    for task, kind in product(TASKS, KINDS):
        if runs := _matching(results, task=task, logs=kind):
            low, high = random_and_logger(task, kind)
            rows.append([task, kind, f"{low:.0f}", f"{high:.0f}"])
            for agent in agents:
                score = np.mean([run["score"] for run in _matching(runs, agent=agent)] or np.nan)
                scaled[agent].append((score - low) / (high - low))
                rows[-1].append(f"{scaled[agent][-1]:.2f} ({score:.0f})")
    return _table([*rows, ["mean", "", "", "", *(f"{np.mean(scaled[agent] or np.nan):.3f}" for agent in agents)]])


def _steps(results: Results) -> str:
    """Env steps to a good policy. ">" marks a mean with a run that never had one."""
    rows = [["task", "agent", "from nothing", *(f"after {kind}" for kind in KINDS)]]
    for task, agent in product(TASKS, AGENTS):
        if _matching(results, task=task, agent=agent):
            rows.append([task, agent])
            for kind in (None, *KINDS):
                runs = _matching(results, task=task, agent=agent, logs=kind)
                failed = any(TASKS[task].scale(score) < GOOD for run in runs for score in run["online_scores"][-1:])
                rows[-1].append(f"{'> ' * failed}{np.mean([run['steps'] for run in runs] or np.nan):,.0f}")
    return _table(rows)


def report(results: Results) -> str:
    return f"{_scores(results)}\n\n{_steps(results)}"
