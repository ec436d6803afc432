"""Return distributions by plain rollouts, to hold learned ones against."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor


def sample_returns(
    make_env: Callable[[], gym.Env],
    agent: PolicyPredictor,
    gamma: float,
    n_episodes: int,
    seed: int,
    deterministic: bool = False,
) -> np.ndarray:
    """Discounted returns, (n_episodes,), all from the state that ``reset(seed=seed)`` gives.

    As for QRTD, a time limit does not end a return. A rollout stops once the discount is below 0.001.
    """
    envs = [make_env().unwrapped for _ in range(n_episodes)]
    running = {index: env.reset(seed=seed)[0] for index, env in enumerate(envs)}
    for env, rng in zip(envs, np.random.default_rng(seed).spawn(n_episodes), strict=True):
        env.np_random = rng
    returns, discount = np.zeros(n_episodes), 1.0
    while running and discount >= 1e-3:
        actions, _ = agent.predict(np.array(list(running.values())), deterministic=deterministic)
        for index, action in zip(list(running), actions, strict=True):
            running[index], reward, terminated, _, _ = envs[index].step(action)
            returns[index] += discount * float(reward)
            if terminated:
                del running[index]
        discount *= gamma
    return returns


def wasserstein(first: np.ndarray, second: np.ndarray) -> float:
    """The 1-Wasserstein distance ∫ |F(x) − G(x)| dx between two sets of equally likely values."""
    points = np.sort(np.concatenate([first, second]))
    f, g = (np.searchsorted(np.sort(values), points[:-1], side="right") / len(values) for values in (first, second))
    return float(np.abs(f - g) @ np.diff(points))


def relative_distance(quantiles: np.ndarray, returns: np.ndarray) -> float:
    """The 1-Wasserstein distance as a share of the range of the returns."""
    return wasserstein(quantiles, returns) / float(np.ptp(returns))
