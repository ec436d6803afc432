"""On a deep chain, ε-greedy often settles for the small reward nearby. Noisy layers find the far one more often."""

from typing import Any

import numpy as np
from experiment import panels, plain_dqn, run_example
from matplotlib.figure import Figure
from toy_envs import DeepChain

from sb3_ext.plots import plot_learning_curves

LENGTH = 20
NO_DITHERING = {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}
EXPLORERS: dict[str, dict[str, Any]] = {
    "ε-greedy": {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.05, "exploration_fraction": 0.1},
    "noisy layers": {"noisy": True, "noisy_std": 0.5, **NO_DITHERING},
    # Untrained weights favour one direction along the whole chain. This shows how far that alone goes.
    "greedy": NO_DITHERING,
}


def has_found_far_reward(explorer: str, seed: int, steps: int = 4000) -> np.ndarray:
    """For each episode, whether it or an earlier one collected the far reward."""
    model = plain_dqn(DeepChain(LENGTH), seed, net_arch=[32], gamma=0.95, learning_starts=32, **EXPLORERS[explorer])
    (returns,) = model.learn(steps).get_env().env_method("get_episode_rewards")
    return np.logical_or.accumulate(np.array(returns) >= 1)


def draw(seeds: range) -> Figure:
    found = {name: np.array([has_found_far_reward(name, seed) for seed in seeds]) for name in EXPLORERS}
    for name, runs in found.items():
        print(f"{name}: {runs[:, -1].sum()} of {len(seeds)} seeds found the far reward")

    figure, ax = panels(1)
    plot_learning_curves({name: runs.mean(axis=0) for name, runs in found.items()}, window=1, ax=ax)
    ax.set(ylabel="share that has found the far reward", ylim=(-0.03, 1.03))
    ax.set_title(f"A chain of {LENGTH} states, {len(seeds)} seeds")
    return figure


if __name__ == "__main__":
    run_example(draw, __doc__, "noisy_exploration.png", n_seeds=20)
