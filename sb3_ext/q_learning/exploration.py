"""ε-greedy action choice."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces


def epsilon_greedy(
    greedy: Callable[[], np.ndarray],
    coins: list[float],
    epsilon: float,
    space: spaces.Discrete,
    masks: np.ndarray | None,
) -> np.ndarray:
    """Each env tosses its own coin. ``greedy`` is not called if all of them explore.

    :param coins: a uniform number in [0, 1) for each env. One that falls below ε is uniform there, so it also
        picks the action.
    :param masks: (n_envs, n_actions), true where an action is allowed
    """
    exploring = [index for index, coin in enumerate(coins) if coin < epsilon]
    actions = greedy() if len(exploring) < len(coins) else np.empty(len(coins), np.int64)
    for index in exploring:
        allowed = range(space.n) if masks is None else masks[index].nonzero()[0]
        actions[index] = space.start + allowed[int(coins[index] / epsilon * len(allowed)) % len(allowed)]
    return actions
