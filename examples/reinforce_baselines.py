"""Draws learning curves and gradient variance on CartPole for each of REINFORCE's baselines. Needs matplotlib."""

import argparse
from itertools import pairwise
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import EngFormatter
from stable_baselines3.common.utils import LinearSchedule

from sb3_ext.policy_gradient import REINFORCE

BASELINES = {
    "none": ({"baseline": "none"}, "0.3", "-"),
    "constant": ({"baseline": "constant"}, "C1", "-"),
    "constant, optimal": ({"baseline": "constant", "optimal_baseline": True}, "C1", "--"),
    "value": ({"baseline": "value"}, "C0", "-"),
    "value, optimal": ({"baseline": "value", "optimal_baseline": True}, "C0", "--"),
}


class Recorded(REINFORCE):
    """Keeps, for each update, the env steps so far, the mean episode length (CartPole's return) and the variance."""

    history: list[tuple[int, float, float]]

    def train(self) -> None:
        super().train()
        variance = self.logger.name_to_value["train/gradient_variance"]
        self.history.append((self.num_timesteps, self.rollout_buffer.trajectory_lengths.mean(), variance))


def run(settings: dict, seed: int, steps: int) -> np.ndarray:
    # The estimator in the env's own units, as in the textbook.
    settings = settings | {"normalize_observations": False, "normalize_returns": False, "max_grad_norm": 0.5}
    rate = LinearSchedule(3e-3, 3e-4, 1.0)
    model = Recorded("MlpPolicy", "CartPole-v1", rate, log_gradient_variance=True, seed=seed, device="cpu", **settings)
    model.history = []
    return np.array(model.learn(steps).history)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("reinforce_baselines.png"))
    args = parser.parse_args()

    figure, (curves, variances) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    grid = np.linspace(0, args.steps, 41)
    edges = np.geomspace(20, 500, 8)
    for name, (settings, color, style) in BASELINES.items():
        runs = [run(settings, seed, args.steps) for seed in range(args.seeds)]
        returns = np.array([np.interp(grid, history[:, 0], history[:, 1]) for history in runs])
        mean, error = returns.mean(axis=0), returns.std(axis=0, ddof=min(args.seeds - 1, 1)) / np.sqrt(args.seeds)
        curves.plot(grid, mean, style, color=color, label=name)
        curves.fill_between(grid, mean - error, mean + error, color=color, alpha=0.12, linewidth=0)

        # Variance grows with an episode's length, so baselines are compared at equal lengths, not at equal steps.
        _, lengths, variance = np.concatenate(runs).T
        bins = [(low <= lengths) & (lengths < high) for low, high in pairwise(edges)]
        points = [(lengths[inside].mean(), variance[inside].mean()) for inside in bins if inside.any()]
        variances.loglog(*np.transpose(points), style, color=color, marker="o", markersize=3)
        print(f"{name:18} final return {mean[-1]:3.0f} ± {error[-1]:2.0f}, variance", *(f"{v:.1e}" for _, v in points))

    curves.set(xlabel="env steps", ylabel="training return", title=f"Mean and standard error of {args.seeds} seeds")
    curves.xaxis.set_major_formatter(EngFormatter(sep=""))
    curves.legend(title="baseline", frameon=False)
    variances.set(xlabel="mean episode length", ylabel="total variance", title="One episode's gradient estimate")
    variances.set_xticks([25, 50, 100, 200, 400], ["25", "50", "100", "200", "400"])
    variances.set_xticks([], minor=True)
    figure.savefig(args.output, dpi=110)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
