"""QRTD on another's logs, with its defaults, against Monte Carlo: the errors in % of the range of returns."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext import QRTD, Transitions

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from monte_carlo import sample_returns
from qrtd_gridworld import RIGHT, UP, follow_route
from toy_envs import WindyGrid

ALPHA = 0.1
Rule = Callable[[Any, np.random.Generator], int]


class Warehouse(gym.Env):
    """Stock in kilograms and a price in cents. An action orders 0, 400 or 800 kg, and the reward is in dollars."""

    observation_space = spaces.Box(np.float32([0, 500]), np.float32([2000, 1500]))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.stock, self.price = self.np_random.uniform([0, 800], [1000, 1200])
        return np.float32([self.stock, self.price]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        stock, demand = min(self.stock + 400 * action, 2000), self.np_random.gamma(3, 130)
        sold = min(stock, demand)
        reward = sold * self.price / 100 - 2400 * action - (stock - sold) - 3 * (demand - sold)
        self.stock = stock - sold
        self.price = np.clip(1000 + 0.8 * (self.price - 1000) + self.np_random.normal(0, 60), 500, 1500)
        return np.float32([self.stock, self.price]), reward, False, False, {}


def noisy(rule: Rule, epsilon: float, n_actions: int) -> Rule:
    return lambda obs, rng: int(rng.integers(n_actions)) if rng.random() < epsilon else rule(obs, rng)


class Task(NamedTuple):
    make_env: Callable[[], gym.Env]
    gamma: float
    logger: Rule
    agent: Rule


TASKS = {
    # The logger prefers the long route, and the agent tosses a coin.
    "gridworld": Task(
        WindyGrid,
        0.9,
        noisy(lambda cell, rng: follow_route(cell, UP if rng.random() < 0.8 else RIGHT), 0.2, 4),
        lambda cell, rng: follow_route(cell, UP if rng.random() < 0.5 else RIGHT),
    ),
    # The logger keeps a large stock, and the agent a small one.
    "warehouse": Task(
        lambda: gym.wrappers.TimeLimit(Warehouse(), 50),
        0.9,
        noisy(lambda obs, rng: 2 * int(obs[0] < 700), 0.5, 3),
        lambda obs, rng: int(obs[0] < 100) + int(obs[0] < 400),
    ),
    # The logger also watches the pole's speed, and the agent only its angle.
    "CartPole-v1": Task(
        partial(gym.make, "CartPole-v1"),
        0.99,
        noisy(lambda obs, rng: int(obs[2] + 0.3 * obs[3] > 0), 0.7, 2),
        noisy(lambda obs, rng: int(obs[2] > 0), 0.2, 2),
    ),
}


class Scripted:
    def __init__(self, rule: Rule, seed: int) -> None:
        self.rule, self.rng = rule, np.random.default_rng(seed)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> Any:
        return np.array([self.rule(obs, self.rng) for obs in observation]), None


def record(task: Task, n_rows: int, seed: int) -> Transitions:
    env, rng, steps = task.make_env(), np.random.default_rng(seed + 100), []
    obs, _ = env.reset(seed=seed)
    for _ in range(n_rows):
        action = task.logger(obs, rng)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return Transitions(*map(np.array, zip(*steps, strict=True)))


def measure(task: Task, seed: int, n_rows: int, n_updates: int, n_episodes: int = 2000) -> dict[str, float]:
    """The errors in a start state that is not in the logs, unless the task has only one."""
    agent, start = Scripted(task.agent, seed + 200), 1000 + seed
    model = QRTD("MlpPolicy", task.make_env(), agent, gamma=task.gamma, seed=seed, device="cpu")
    model.learn_offline(record(task, n_rows, seed), n_updates)
    obs = task.make_env().reset(seed=start)[0]
    returns = np.sort(sample_returns(task.make_env, agent, task.gamma, n_episodes, start))
    loggers = sample_returns(task.make_env, Scripted(task.logger, seed + 300), task.gamma, n_episodes // 10, start)
    errors = {
        "value": model.value(obs) - returns.mean(),
        "CVaR": model.cvar(obs, ALPHA) - returns[: round(ALPHA * n_episodes)].mean(),
        "the logger's value": loggers.mean() - returns.mean(),
    }
    return {name: error / np.ptp(returns) for name, error in errors.items()} | {"coverage": model.coverage}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    for name in args.tasks:
        for seed in range(args.seeds):
            figures = measure(TASKS[name], seed, args.rows, args.updates)
            print(
                f"{name:12} seed {seed}",
                *(f"{key} {100 * x:5.1f}" for key, x in figures.items()),
                sep="   ",
                flush=True,
            )


if __name__ == "__main__":
    main()
