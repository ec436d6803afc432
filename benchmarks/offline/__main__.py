"""Learn from logs with default arguments, then from the env, and print the tables of docs/logs.md.

    python -m venv runs/d3rlpy && runs/d3rlpy/bin/pip install d3rlpy
    python -m benchmarks.offline --d3rlpy runs/d3rlpy/bin/python --speed

Each result is saved as it finishes, and a rerun skips it. After a change to the agents, use a new file.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import torch as th

from benchmarks.offline.loggers import KINDS, TASKS
from benchmarks.offline.report import report
from benchmarks.offline.runs import AGENTS, PEERS, run_ours, run_peers, seconds_to_load, updates_per_second
from benchmarks.suite.runs import append_result, read_results

FIELDS = ("agent", "task", "logs", "seed")


def print_speed(python: str | None, n_updates: int, n_rounds: int = 3) -> None:
    """The agents take turns, so that the machine's other work weighs on all alike."""
    rates: dict[str, list[float]] = {}
    for seed in range(n_rounds):
        for agent in AGENTS:
            rates.setdefault(agent, []).append(updates_per_second(agent, "battery", "mixed", seed, n_updates))
        runs = [(peer, "battery", "mixed", seed) for peer in (*PEERS, "cql_quantiles")]
        # Its rate leaves out the start, so a longer run would tell no more.
        for (peer, *_), result in zip(runs, run_peers(python, runs, 1000), strict=True) if python else ():
            rates.setdefault(peer, []).append(result["rate"])
    for agent, values in rates.items():
        print(f"{agent}: {np.median(values):.0f} updates a second ({min(values):.0f} to {max(values):.0f})")
    print(f"A million rows: {seconds_to_load():.2f} s to the end of the first update")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", nargs="*", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[201, 202, 203])
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="the interpreter of an environment that has d3rlpy")
    parser.add_argument("--speed", action="store_true", help="also time the updates, and the loading of logs")
    parser.add_argument("--out", type=Path, default=Path("runs/offline.jsonl"))
    arguments = parser.parse_args()
    th.set_num_threads(1)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    def results() -> list[dict]:
        return [result for result in read_results(arguments.out) if result["updates"] == arguments.updates]

    def unfinished(agents: list[str], kinds: list[str | None], seed: int) -> list[tuple]:
        done = {tuple(result[field] for field in FIELDS) for result in results()}
        return [run for run in product(agents, arguments.tasks, kinds, [seed]) if run not in done]

    def save(run: tuple, result: dict) -> None:
        append_result(arguments.out, dict(zip(FIELDS, run, strict=True)) | {"updates": arguments.updates} | result)

    for seed in arguments.seeds:
        if arguments.d3rlpy and (runs := unfinished(list(PEERS), list(KINDS), seed)):
            for run, result in zip(runs, run_peers(arguments.d3rlpy, runs, arguments.updates), strict=True):
                save(run, result)
        for run in unfinished(arguments.agents, [*KINDS, None], seed):
            save(run, run_ours(*run, arguments.updates))
    print(report(results()))
    if arguments.speed:
        print_speed(arguments.d3rlpy, arguments.updates)


if __name__ == "__main__":
    main()
