"""How much sooner our best agent first reaches each task's floor than the better of the zoo's DQN and QR-DQN.

python benchmarks/time_to_floor.py FOLDER

FOLDER is a sweep's, begun with an empty compile cache: each agent's first seed then shows what compiling costs.
"""

import argparse
import statistics
from collections import defaultdict

from sb3_ext.zoo.agents import AGENTS
from sb3_ext.zoo.records import Record, read_records
from sb3_ext.zoo.statistics import time_to_reach

FLOORS = {"CartPole-v1": 490, "Acrobot-v1": -80, "MountainCar-v0": -115, "LunarLander-v3": 200}


def cold_extra(runs: list[Record]) -> float:
    """How much later the first seed came to its first evaluation than the others."""
    first, *others = (run.evaluations[0][1] for run in runs)
    return first - statistics.median(others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    groups: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in read_records(parser.parse_args().folder):
        groups[record.env][record.algo].append(record)

    print("| env | floor | the zoo's | ours, warm cache | ratio | ours, cold | ratio |\n" + "|---" * 7 + "|")
    ratios = []
    for env, floor in FLOORS.items():
        times = sorted((time_to_reach(runs, floor).seconds, algo) for algo, runs in groups[env].items())
        warm, ours = next(pair for pair in times if pair[1] in AGENTS)
        stock, theirs = next(pair for pair in times if pair[1] not in AGENTS)
        cold = warm + cold_extra(groups[env][ours])
        ratios.append((stock / warm, stock / cold))
        cells = f"{stock:.0f} s ({theirs}) | {warm:.0f} s ({ours}) | {stock / warm:.1f}× | {cold:.0f} s"
        print(f"| {env} | {floor} | {cells} | {stock / cold:.1f}× |")
    warm, cold = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"| geometric mean | | | | **{warm:.1f}×** | | {cold:.1f}× |")


if __name__ == "__main__":
    main()
