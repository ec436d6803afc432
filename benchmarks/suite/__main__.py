"""Train agents with their default arguments on the suite's tasks, and score the final models.

    python -m benchmarks.suite --agents rainbow ppo --tasks tuning --seeds 1 2 3 --jobs 2 --out runs/suite.jsonl
    python -m benchmarks.suite --report --out runs/suite.jsonl

Each result is saved as it finishes, and a rerun skips it. After a change to the agents, use a new file.
Choose no default on the tasks that are set aside: run those once, at the end.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from benchmarks.suite.picture import draw
from benchmarks.suite.report import report
from benchmarks.suite.runs import AGENTS, Run, append_result, read_results
from benchmarks.suite.tasks import TASKS

SELECTIONS = {
    "tuning": [name for name, task in TASKS.items() if not task.set_aside],
    "set-aside": [name for name, task in TASKS.items() if task.set_aside],
    "all": list(TASKS),
    **{name: [name] for name in TASKS},
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=["per_dqn", "rainbow", "per_qrdqn", "ppo"])
    parser.add_argument("--tasks", nargs="+", choices=SELECTIONS, default=["tuning"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, help="train for this long, in place of each task's own budget")
    parser.add_argument("--kwargs", type=json.loads, default={}, help="""for every agent, such as '{"gamma": 0.9}'""")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, with one thread each")
    parser.add_argument("--out", type=Path, default=Path("runs/suite.jsonl"))
    parser.add_argument("--report", action="store_true", help="run nothing; print and draw all that --out holds")
    arguments = parser.parse_args(argv)
    if not isinstance(arguments.kwargs, dict):
        parser.error(f"--kwargs ({arguments.kwargs}) must be a JSON object")
    if arguments.jobs < 1 or (arguments.steps is not None and arguments.steps < 1):
        parser.error("--jobs and --steps must be at least 1")
    if arguments.report and not read_results(arguments.out):
        parser.error(f"{arguments.out} holds no results; run without --report first")
    return arguments


def unfinished_runs(arguments: argparse.Namespace) -> list[Run]:
    """Seed by seed, so that a file cut short has about as many runs of each agent and task."""
    names = [name for selection in arguments.tasks for name in SELECTIONS[selection]]
    results = read_results(arguments.out)
    runs = (
        Run(agent, name, seed, arguments.steps or TASKS[name].steps, arguments.kwargs)
        for seed, name, agent in dict.fromkeys(itertools.product(arguments.seeds, names, arguments.agents))
    )
    return [run for run in runs if not run.is_among(results)]


def execute(runs: list[Run], jobs: int, out: Path) -> int:
    """Gives the number of runs that failed. A failure stops no other run, and is not saved, so a rerun tries again."""
    out.parent.mkdir(parents=True, exist_ok=True)
    # The workers' numerical libraries read this as they are imported.
    os.environ["OMP_NUM_THREADS"] = "1"
    pool, failures = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")), 0
    try:
        futures = {pool.submit(run.execute): run for run in runs}
        for future in as_completed(futures):
            if error := future.exception():
                failures += 1
                print(f"{futures[future]} failed:\n", *traceback.format_exception(error), sep="", file=sys.stderr)
            else:
                append_result(out, future.result())
                print(json.dumps(future.result()), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return failures


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    if arguments.report:
        results = read_results(arguments.out)
        print(report(results))
        draw(results, arguments.out.with_suffix(".png"))
    elif failures := execute(unfinished_runs(arguments), arguments.jobs, arguments.out):
        sys.exit(f"{failures} runs failed")


if __name__ == "__main__":
    main()
