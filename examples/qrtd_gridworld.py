"""QRTD learns the returns of a walker who tosses a coin between two routes, as Monte Carlo rollouts give them."""

from typing import Any

import numpy as np
from experiment import panels, run_example, spread
from grid_map import draw_map, route
from matplotlib.figure import Figure
from monte_carlo import relative_distance, sample_returns
from toy_envs import WindyGrid

from sb3_ext import QRTD
from sb3_ext.plots import plot_return_distribution

GAMMA = 0.9
UP, RIGHT, DOWN = 0, 1, 2


def follow_route(state: int, first_action: int) -> int:
    row, column = divmod(state, WindyGrid.width)
    if state == WindyGrid.origin:
        return first_action
    if column == WindyGrid.width - 1:
        return DOWN
    return UP if column == 0 and row > 0 else RIGHT


class Walker:
    """A scripted agent: all that QRTD needs is ``predict``."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, None]:
        return np.array([follow_route(cell, UP if self.rng.random() < 0.5 else RIGHT) for cell in observation]), None


def evaluate_walker(seed: int, steps: int = 20_000) -> tuple[QRTD, np.ndarray]:
    """A table of quantiles, and Monte Carlo returns from the start."""
    policy_kwargs = {"net_arch": [], "n_quantiles": 32}
    model = QRTD(
        "MlpPolicy", WindyGrid(), Walker(seed), gamma=GAMMA, policy_kwargs=policy_kwargs, seed=seed, device="cpu"
    )
    return model.learn(steps), sample_returns(WindyGrid, model.agent, GAMMA, n_episodes=5000, seed=seed)


def draw(seeds: range) -> Figure:
    runs = [evaluate_walker(seed) for seed in seeds]
    distances = [100 * relative_distance(model.quantiles(WindyGrid.origin), returns) for model, returns in runs]
    print(f"1-Wasserstein distance, in % of the range of returns: {spread(distances)}")

    figure, (left, right) = panels(2)
    short, long = route(lambda cell: follow_route(cell, RIGHT)), route(lambda cell: follow_route(cell, UP))
    draw_map(left, {"short route": short, "long route": long})
    left.set_title("A coin picks the route")
    model, returns = runs[0]
    plot_return_distribution(model, WindyGrid.origin, samples=returns, ax=right)
    right.set_title("Returns from the start: QRTD and Monte Carlo, seed 0")
    return figure


if __name__ == "__main__":
    run_example(draw, __doc__, "qrtd_gridworld.png", n_seeds=5)
