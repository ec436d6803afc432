"""From a CSV of a pump's past to a better rule for servicing it, a plot of that rule's risk, and an ONNX file.

python examples/pump_logs.py
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_ext import QRTD, DoubleDuelingPERDQN, Transitions, export_onnx
from sb3_ext.plots import plot_return_distribution

DAYS, SMOOTH, GAMMA = 20, 2.0, 0.99
#: The days left in the month, and the vibration in mm/s. Action 0 runs the pump, and action 1 services it.
SPACES = spaces.Box(0, np.inf, (2,)), spaces.Discrete(2)
START = np.float32([DAYS, SMOOTH])
COLUMNS = ["days_left", "vibration", "serviced", "profit", "next_days_left", "next_vibration", "month_over"]

Rule = Callable[[np.ndarray], int]


def month(rule: Rule, rng: np.random.Generator) -> Iterator[tuple]:
    """Stands in for the plant. Only the CSV and the final check come from it. Profit is in thousands of euros."""
    vibration = SMOOTH
    for days_left in range(DAYS, 0, -1):
        serviced = int(rule(np.float32([days_left, vibration])))
        if serviced:
            profit, after = -0.2, SMOOTH
        elif rng.random() < ((vibration - SMOOTH) / 8) ** 3:
            profit, after = -6.0, SMOOTH
        else:
            profit, after = 1.0, round(vibration + rng.uniform(0, 1.5), 2)
        yield days_left, vibration, serviced, profit, days_left - 1, after, days_left == 1
        vibration = after


def write_csv(path: Path, rng: np.random.Generator) -> None:
    def operator(observation: np.ndarray) -> int:
        return observation[1] > 7 or rng.random() < 0.1

    pd.DataFrame([day for _ in range(1000) for day in month(operator, rng)], columns=COLUMNS).to_csv(path, index=False)


def read_csv(path: Path) -> Transitions:
    frame = pd.read_csv(path)
    return Transitions(
        observations=frame[["days_left", "vibration"]],
        actions=frame["serviced"],
        rewards=frame["profit"],
        next_observations=frame[["next_days_left", "next_vibration"]],
        terminations=frame["month_over"],
    )


def monthly_returns(profit: np.ndarray) -> np.ndarray:
    return np.reshape(profit, (-1, DAYS)) @ GAMMA ** np.arange(DAYS)


def describe(returns: np.ndarray) -> str:
    return f"mean {returns.mean():.1f}, worst tenth {np.sort(returns)[: len(returns) // 10].mean():.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("runs/pump"))
    arguments = parser.parse_args()
    folder, seed, rng = arguments.folder, arguments.seed, np.random.default_rng(arguments.seed)
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(folder / "pump.csv", rng)

    logs = read_csv(folder / "pump.csv")
    # The operators have tried both actions nearly everywhere, so little caution is needed.
    model = DoubleDuelingPERDQN.from_spaces("MlpPolicy", *SPACES, cql_alpha=0.1, gamma=GAMMA, seed=seed)
    model.learn_offline(logs, n_updates=5_000)
    risk = QRTD.from_spaces("MlpPolicy", *SPACES, agent=model, deterministic=True, gamma=GAMMA, seed=seed)
    risk.learn_offline(logs, n_updates=10_000)
    export_onnx(model, folder / "pump.onnx")

    def learned(observation: np.ndarray) -> int:
        return model.predict(observation, deterministic=True)[0]

    before = monthly_returns(logs.rewards)
    after = monthly_returns([day[3] for _ in range(1000) for day in month(learned, rng)])
    print(f"The logged months: {describe(before)}")
    print(f"The new rule, from the logs: mean {risk.value(START):.1f}, worst tenth {risk.cvar(START, 0.1):.1f}")
    print(f"The new rule, in the plant: {describe(after)}. The logs cover {risk.coverage:.0%} of what it does.")

    axes = plot_return_distribution(risk, START, labels=["new rule, from the logs"], samples=after)
    axes.lines[-1].set_label(f"new rule, in the plant (mean {after.mean():.3g})")
    axes.ecdf(before, color="C1", label=f"logged months (mean {before.mean():.3g})")
    axes.set(xlabel="a month's discounted profit, in thousands of euros", xlim=(-5, 18))
    axes.legend(frameon=False)
    axes.figure.savefig(folder / "pump_risk.png", dpi=110)
    print(f"Saved {folder / 'pump.onnx'} and {folder / 'pump_risk.png'}")


if __name__ == "__main__":
    main()
