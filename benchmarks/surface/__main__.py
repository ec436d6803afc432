"""Every feature through every interface, beside the nearest stock equivalent.

python -m benchmarks.surface [part of a case's name ...]

The two sides take turns, and a ratio is the median over those rounds. Start-up is left out; speed.py reports it.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable

from benchmarks.surface import calls, features, learning
from benchmarks.surface.case import Case

CASES = [*calls.CASES, *learning.CASES, *features.CASES]


def timed(function: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats


def measure(case: Case, n_rounds: int, seconds: float) -> list[list[float]]:
    """Each round's seconds per unit of work, for the reference and for ours."""
    sides = [case.build(False), case.build(True)]
    gc.collect()
    repeats = [max(round(seconds / min(timed(side) for _ in range(case.warm_ups))), 1) for side in sides]
    return [[timed(*turn) / case.units for turn in zip(sides, repeats, strict=True)] for _ in range(n_rounds)]


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 0.999e-3 else (1e3, "ms") if seconds < 0.999 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the cases whose names contain one of these; by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.2, help="the least length of a turn")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if not any(name in case.name for case in CASES)]:
        parser.error(f"no case's name contains {unknown[0]!r}")

    print("| case | against | its time | ours | ratio (range) |\n|---|---|---|---|---|")
    for case in CASES:
        if not arguments.names or any(name in case.name for name in arguments.names):
            rounds = measure(case, arguments.rounds, arguments.seconds)
            ratios = sorted(reference / ours for reference, ours in rounds)
            times = [duration(statistics.median(side)) for side in zip(*rounds, strict=True)]
            ratio = f"{statistics.median(ratios):.2f}× ({ratios[0]:.1f} to {ratios[-1]:.1f})"
            print(f"| {' | '.join([case.name, case.against, *times, ratio])} |", flush=True)


if __name__ == "__main__":
    main()
