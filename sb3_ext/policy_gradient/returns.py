"""The return that multiplies each step's score. Steps lie in a row, one episode after another."""

import numpy as np


def episode_lengths(ends: np.ndarray) -> np.ndarray:
    """From (steps,) booleans that mark each episode's last step, to (episodes,) lengths."""
    return np.diff(np.flatnonzero(ends), prepend=-1)


def reward_to_go(
    rewards: np.ndarray, ends: np.ndarray, gamma: float, final_values: np.ndarray | float = 0.0
) -> np.ndarray:
    """Gₜ = Σₖ γᵏ rₜ₊ₖ + γᵀ⁻ᵗ V(s_T), up to the end T of step t's episode.

    :param rewards: (steps,)
    :param ends: (steps,), true at the last step of each episode
    :param final_values: (steps,), V(s_T) at the last step of an episode that was cut short, and zero elsewhere
    """
    returns = (rewards + gamma * final_values).tolist()
    discounts = np.where(ends, 0.0, gamma).tolist()
    for step in range(len(returns) - 2, -1, -1):
        returns[step] += discounts[step] * returns[step + 1]
    return np.array(returns)


def trajectory_returns(rewards: np.ndarray, ends: np.ndarray, gamma: float) -> np.ndarray:
    """R(τ) = Σₜ γᵗ rₜ, repeated for every step of τ (Williams 1992). Shapes as in ``reward_to_go``."""
    lengths = episode_lengths(ends)
    starts = np.cumsum(lengths) - lengths
    return np.repeat(reward_to_go(rewards, ends, gamma)[starts], lengths)


def differential_returns(
    rewards: np.ndarray, ends: np.ndarray, gamma: float, average_reward: float, final_values: np.ndarray | float = 0.0
) -> np.ndarray:
    """Gₜ = Σₖ γᵏ (rₜ₊ₖ − r̄) + γᵀ⁻ᵗ V(s_T), for the average-reward objective. Shapes as in ``reward_to_go``.

    γ = 1 is the differential return proper; a smaller γ trades bias for variance.
    """
    return reward_to_go(rewards - average_reward, ends, gamma, final_values)
