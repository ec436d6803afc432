"""What the suite knows about a task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

# Takes the unwrapped env and its observation, and gives an action.
Script = Callable[[Any, Any], int]


@dataclass(frozen=True)
class Task:
    """An env, a training budget, and the two scores that stand for 0 and 1.

    :param steps: env steps to train for
    :param episodes: episodes in an evaluation
    :param no_skill: a random policy's score on the evaluation episodes, or that of repeating ``idle_action``
    :param best: the score of ``expert`` on the evaluation episodes, or a published score if there is no expert
    :param best_source: where ``best`` comes from
    :param idle_action: given where doing nothing beats acting at random, so that doing nothing earns no credit
    :param masked: whether the env raises unless its ``action_masks()`` are obeyed
    :param threshold: a raw score to reach within the budget
    :param set_aside: true for a task that no default may be chosen on
    """

    make: Callable[[], gym.Env]
    steps: int
    episodes: int
    no_skill: float
    best: float
    best_source: str
    expert: Script | None = None
    idle_action: int | None = None
    policy: str = "MlpPolicy"
    masked: bool = False
    threshold: float | None = None
    set_aside: bool = False

    def scale(self, score: float) -> float:
        """0 for no skill and 1 for the best known. It is not clipped."""
        return (score - self.no_skill) / (self.best - self.no_skill)
