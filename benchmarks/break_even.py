"""Whole runs with an empty compile cache: ``accelerate="auto"`` against ``"never"`` and against the stock agent.

python benchmarks/break_even.py

The budgets are the smallest at which "auto" records and compiles, which is where it has the most to lose.
"""

import argparse
import itertools
import json

from speed import CASES, PLAIN, SHARED, SMALL, build, in_fresh_process, timed

from sb3_ext.off_policy.learner import UPDATES_TO_REPAY

SIDES = ("stock", "never", "auto")
# The cheapest eager run, and so the one that compiling helps least: no switches, and an update at every step.
CASES["cartpole-no-switches"] = CASES["cartpole-per_dqn"]._replace(
    settings=SMALL | {"train_freq": 1}, own_settings=PLAIN
)
DEFAULT_CASES = ["cartpole-per_dqn", "cartpole-rainbow", "cartpole-per_dqn-zoo", "cartpole-no-switches"]


def run(name: str, path: str, side: str) -> float:
    case = CASES[name]
    steps_per_update = case.settings["train_freq"] // case.settings["gradient_steps"]
    model = build(case._replace(own_settings=(*case.own_settings, ("accelerate", side))), ours=side != "stock")
    seconds = timed(model, UPDATES_TO_REPAY[path] * steps_per_update + SHARED["learning_starts"])
    if side == "auto" and model.plan.path != path:
        raise RuntimeError(str(model.plan))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    parser.add_argument("--paths", nargs="+", default=["recorded", "compiled"], choices=UPDATES_TO_REPAY)
    parser.add_argument("--worker", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps(run(arguments.cases[0], arguments.paths[0], arguments.worker)))
        return

    print('| case | updates | stock | `"never"` | `"auto"`, cold |\n|---|---|---|---|---|')
    for path, name in itertools.product(arguments.paths, arguments.cases):
        cells = [f"{in_fresh_process(__file__, name, '--paths', path, '--worker', side):.3g} s" for side in SIDES]
        print(f"| {name} | {UPDATES_TO_REPAY[path]:,}, {path} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
