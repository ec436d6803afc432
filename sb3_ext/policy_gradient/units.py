"""What makes REINFORCE's run the same in any units of observation and of reward."""

import math

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_ext.acceleration import capture_safe
from sb3_ext.nn.normalizer import ObservationNormalizer
from sb3_ext.observations import Observation, map_parts, parts_of
from sb3_ext.parts import Part

#: Advantages this many times the usual size are unheard of, and count as if they were only that large.
MOST_TIMES_USUAL = 10.0
# The k-th rollout weighs in ``ReturnScale`` as k to this power: old ones fade, yet the memory grows without bound.
_RECENCY = 1
_N_KEPT_OBSERVATIONS = 256
# Fitting sorts its observations, and more would change the statistics little.
_MOST_OBSERVATIONS_FITTED = 8192


@capture_safe
class RunningNormalizer(ObservationNormalizer):
    """Passes observations on as they are until it has been fitted, then settles as it sees more."""

    n_seen: th.Tensor

    def __init__(self, space: spaces.Space, encoder: nn.Module) -> None:
        super().__init__(space, encoder)
        self.register_buffer("n_seen", th.zeros((), dtype=th.int64))

    def forward(self, obs: PyTorchObs) -> PyTorchObs:
        parts: dict = dict(obs) if isinstance(obs, dict) else {None: obs}
        for key, box in zip(self.keys, self.boxes, strict=True):
            parts[key] = th.where(box.is_fitted, box(parts[key]), parts[key])
        return parts.get(None, parts)

    def take_in(self, obs: PyTorchObs, n_new: int) -> None:
        """:param obs: from ``EarlierObservations``, for ``n_new`` new ones"""
        n_seen = int(self.n_seen.add_(n_new))
        self.fit(obs, 1.0 if n_seen - n_new <= _N_KEPT_OBSERVATIONS else 2 * n_new / (n_seen + n_new))


class EarlierObservations(Part):
    """A few observations of past rollouts. Within one rollout a goal, say, may not vary at all."""

    saved = ("kept",)

    kept: Observation | None = None

    def sample_with(self, new: Observation, rng: np.random.Generator) -> Observation:
        """Draw from the kept observations and the new ones, and keep some of them for the next call."""
        if isinstance(self.kept, dict):
            new = {key: np.concatenate([part, new[key]]) for key, part in self.kept.items()}
        elif self.kept is not None:
            new = np.concatenate([self.kept, *parts_of(new)])
        rows = rng.permutation(len(parts_of(new)[0]))[:_MOST_OBSERVATIONS_FITTED]
        self.kept = map_parts(lambda part: part[rows[:_N_KEPT_OBSERVATIONS]], new)
        return map_parts(lambda part: part[rows], new)


class ReturnScale(Part):
    """Two numbers to divide by, which give the gradient's noise about the same size at every update.

    They come from earlier rollouts. A rollout's own would shrink it just when it holds a rare large outcome.
    """

    saved = ("n_rollouts", "squares", "length")

    n_rollouts = 0
    #: Σₜ Aₜ² and the number of steps, for a mean episode.
    squares = length = 0.0

    def next(self, advantages: np.ndarray, n_episodes: int) -> tuple[float, float]:
        """Return the usual size of an advantage, and the root of the number of steps to expect. Then take these in.

        :param advantages: (steps,)
        :param n_episodes: the independent samples that they come from
        """
        squares = float(np.square(advantages, dtype=np.float64).sum()) / n_episodes
        length = len(advantages) / n_episodes
        # Without the limit, a first reward after near silence would leave Adam's steps tiny for thousands of updates.
        usual_squares = max(self.squares, squares / MOST_TIMES_USUAL**2) if self.squares else squares
        usual_length = self.length or length

        share = (_RECENCY + 1) / (self.n_rollouts + _RECENCY + 1)
        self.squares += share * (squares - self.squares)
        self.length += share * (length - self.length)
        self.n_rollouts += 1
        return math.sqrt(usual_squares / usual_length) or 1.0, math.sqrt(n_episodes * usual_length)
