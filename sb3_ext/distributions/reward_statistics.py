"""The units of a task's rewards, measured on the replay."""

from typing import NamedTuple

import numpy as np

# A reward counts in full if WITNESSES stored rewards, itself included, are at least 1 / OUTLIER of its size.
# So a rare large outcome counts once it has recurred, and a single glitch cannot swamp all the other rewards.
WITNESSES, OUTLIER = 3, 10.0
#: Returns are summed over 2 to this power steps.
HORIZON_DOUBLINGS = 10


class RewardStatistics(NamedTuple):
    """All are proportional to the rewards."""

    #: The size that rewards are clipped to.
    limit: float
    #: Half the root mean square of the clipped rewards: the unit of the outputs, the loss and the priorities.
    scale: float
    lowest_return: float
    highest_return: float
    #: The size of the largest reward, unclipped.
    largest: float = 0.0


def discounted_returns(rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Gₜ = rₜ + γₜ Gₜ₊₁, for (steps, ...) arrays. Each pass doubles the number of steps summed."""
    returns, discounts = rewards.astype(np.float64), discounts.astype(np.float64)
    for span in 2 ** np.arange(HORIZON_DOUBLINGS):
        returns[:-span] += discounts[:-span] * returns[span:]
        discounts[:-span] *= discounts[span:]
    return returns


def reward_limit(rewards: np.ndarray) -> float:
    """The size that rewards are clipped to; 0 while every reward is 0."""
    sizes = np.abs(rewards[rewards != 0])
    rank = max(sizes.size - WITNESSES, 0)
    return OUTLIER * float(np.partition(sizes, rank)[rank]) if sizes.size else 0.0


def reward_statistics(rewards: np.ndarray, terminations: np.ndarray, gamma: float) -> RewardStatistics | None:
    """None while every reward is 0. A time limit is bootstrapped over, so a return runs on into the next episode.

    :param rewards: (steps, ...)
    :param terminations: (steps, ...)
    """
    if not (limit := reward_limit(rewards)):
        return None
    clipped = rewards.astype(np.float64).clip(-limit, limit)
    returns = discounted_returns(clipped, gamma * ~terminations)
    scale = float(np.sqrt(np.mean(clipped**2))) / 2
    return RewardStatistics(limit, scale, float(returns.min()), float(returns.max()), float(np.abs(rewards).max()))
