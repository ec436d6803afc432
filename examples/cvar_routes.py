"""An agent that maximises the mean takes the short route through the wind. One that maximises CVaR goes round."""

import numpy as np
from experiment import panels, plain_dqn, run_example, spread
from grid_map import draw_map, route
from matplotlib.figure import Figure
from monte_carlo import sample_returns
from stable_baselines3.common.utils import LinearSchedule
from toy_envs import WindyGrid

from sb3_ext import RainbowDQN
from sb3_ext.plots import plot_return_distribution

GAMMA = 0.9
LEVELS = {"mean-seeking": 1.0, "CVaR 0.25": 0.25}


def train(cvar_alpha: float, seed: int, steps: int = 30_000) -> RainbowDQN:
    """Both agents learn from random walks, so only their targets differ. One-step targets are unbiased by that."""
    model = plain_dqn(
        WindyGrid(anywhere=True),
        seed,
        net_arch=[],
        n_quantiles=32,
        head="quantile",
        kappa=0.0,
        cvar_alpha=cvar_alpha,
        gamma=GAMMA,
        learning_rate=LinearSchedule(1e-2, 0.0, end_fraction=1.0),
        batch_size=64,
        train_freq=8,
    )
    return model.learn(steps)


def greedy_route(model: RainbowDQN) -> list[int]:
    return route(lambda cell: int(model.predict(cell, deterministic=True)[0]))


def name_route(states: list[int]) -> str:
    cells = [WindyGrid.cells[state] for state in states]
    return "lost" if cells[-1] != "G" else "short" if "w" in cells else "long"


def mean_and_worst_quarter(model: RainbowDQN, seed: int) -> tuple[float, float]:
    """Of the greedy policy's Monte Carlo returns."""
    returns = np.sort(sample_returns(WindyGrid, model, GAMMA, n_episodes=2000, seed=seed, deterministic=True))
    return returns.mean(), returns[: len(returns) // 4].mean()


def draw(seeds: range) -> Figure:
    agents = {name: [train(level, seed) for seed in seeds] for name, level in LEVELS.items()}
    for name, models in agents.items():
        routes = [name_route(greedy_route(model)) for model in models]
        means, worst = np.transpose(list(map(mean_and_worst_quarter, models, seeds)))
        print(f"{name}: routes {routes}, mean return {spread(means)}, worst quarter {spread(worst)}")

    figure, (left, *others) = panels(3)
    draw_map(left, {name: greedy_route(models[0]) for name, models in agents.items()})
    left.set_title("Greedy routes, seed 0")
    for ax, (name, models) in zip(others, agents.items(), strict=True):
        plot_return_distribution(models[0], WindyGrid.origin, labels=list(WindyGrid.moves), ax=ax)
        ax.set(title=f"Learned returns at the start: {name}", xlim=(-0.55, 0.75))
    return figure


if __name__ == "__main__":
    run_example(draw, __doc__, "cvar_routes.png", n_seeds=5)
