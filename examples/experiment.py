"""What the examples share: a plain DQN to add one part to, a way to watch it learn, and the command line."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext import AS_PUBLISHED, RainbowDQN

#: Every part off, and every setting stated, so that no example depends on the agents' defaults.
PLAIN_DQN: dict[str, Any] = AS_PUBLISHED | {
    "head": "scalar",
    "double_q": False,
    "dueling": False,
    "noisy": False,
    "per_mode": "uniform",
    "n_steps": 1,
    "gamma": 0.9,
    "learning_rate": 1e-3,
    "max_grad_norm": None,
    "buffer_size": 100_000,
    "learning_starts": 200,
    "batch_size": 32,
    "train_freq": 4,
    "gradient_steps": 1,
    "tau": 1.0,
    "target_update_interval": 100,
    # Acting at random, every variant learns from the same data.
    "exploration_initial_eps": 1.0,
    "exploration_final_eps": 1.0,
    "exploration_fraction": 0.1,
    # The runs are too short to repay compiling.
    "accelerate": "never",
    "device": "cpu",
}


def plain_dqn(
    env: gym.Env, seed: int, net_arch: list[int], n_quantiles: int | None = None, **changes: Any
) -> RainbowDQN:
    """``PLAIN_DQN`` with some changes. ``net_arch=[]`` on numbered states is a table plus a bias for each action."""
    policy_kwargs: dict[str, Any] = {"net_arch": net_arch, "optimizer_kwargs": {"eps": 1e-8}}
    if n_quantiles is not None:
        policy_kwargs["n_quantiles"] = n_quantiles
    return RainbowDQN("MlpPolicy", env, seed=seed, policy_kwargs=policy_kwargs, **PLAIN_DQN | changes)


class Curve(NamedTuple):
    """A run as ``plot_learning_curves`` takes it."""

    steps: np.ndarray
    values: np.ndarray

    def final(self) -> float:
        """The mean over the last fifth."""
        return float(self.values[-len(self.values) // 5 :].mean())


class _Probe(BaseCallback):
    def __init__(self, measure: Callable[[], float], interval: int) -> None:
        super().__init__()
        self.measure, self.interval = measure, interval
        self.history: list[tuple[int, float]] = []

    def _on_step(self) -> bool:
        if self.num_timesteps % self.interval == 0:
            self.history.append((self.num_timesteps, self.measure()))
        return True


def watch(model: RainbowDQN, steps: int, measure: Callable[[], float]) -> Curve:
    """Learn, and call ``measure`` at 50 evenly spaced steps."""
    probe = _Probe(measure, steps // 50)
    model.learn(steps, probe)
    return Curve(*np.transpose(probe.history))


def panels(count: int) -> tuple[Figure, Any]:
    """A figure and its row of axes."""
    return plt.subplots(1, count, figsize=(2.4 + 4 * count, 3.8), layout="constrained")


def spread(values: ArrayLike) -> str:
    """The mean and the range of one value for each seed."""
    values = np.asarray(values)
    rounded = (float(f"{value:.3g}") for value in (values.mean(), values.min(), values.max()))
    return "{:g} ({:g} to {:g})".format(*rounded)


def run_example(draw: Callable[[range], Figure], description: str, output: str, n_seeds: int) -> None:
    """Call ``draw`` with the seeds that the command line asks for, and save its picture."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--seeds", type=int, default=n_seeds, help="the number of seeds, counted from 0")
    parser.add_argument("--output", type=Path, default=output, help="where the picture goes")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error(f"--seeds ({args.seeds}) must be at least 1")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(range(args.seeds)).savefig(args.output, dpi=110)
    print(f"Wrote {args.output}")
