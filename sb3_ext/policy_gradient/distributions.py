"""SB3's action distributions, with offsets, masks, and sampling from noise that is drawn elsewhere.

``choose`` is plain tensor code, so that it can be compiled and exported. Actions are the env's own throughout.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    BernoulliDistribution,
    CategoricalDistribution,
    MultiCategoricalDistribution,
)

from sb3_ext.acting.masks import as_masks, option_counts

# Finite, so that a forbidden action's 0 · log 0 in the entropy has a gradient.
_FORBIDDEN = -1e9


class Choices(ABC):
    """One or several independent choices among finitely many options.

    As in sb3-contrib, a mask has one entry for each option of each choice, side by side.
    """

    #: The number of options of each choice.
    sizes: list[int]

    def check_masks(self, masks: np.typing.ArrayLike, n_rows: int) -> np.ndarray:
        """Return the masks as booleans of shape (n_rows, options)."""
        allowed = as_masks(masks, n_rows, sum(self.sizes))
        if len(self.sizes) > 1:
            starts = np.cumsum(self.sizes) - self.sizes
            if not np.logical_or.reduceat(allowed, starts, axis=1).all():
                raise ValueError("action_masks forbids every option in one dimension; at least one must be allowed")
        return allowed

    def mask(self, logits: th.Tensor, masks: th.Tensor) -> th.Tensor:
        return th.where(masks, logits, _FORBIDDEN)

    def shift(self, logits: th.Tensor, shifts: th.Tensor) -> th.Tensor:
        """Add to each option's logit. ``shifts`` is laid out like a mask."""
        return logits + shifts

    def draw_noise(self, rng: np.random.Generator, n_rows: int) -> np.ndarray:
        """Noise such that ``choose(logits + noise)`` is a sample: the Gumbel-max trick."""
        return rng.gumbel(size=(n_rows, sum(self.sizes)))

    @abstractmethod
    def choose(self, logits: th.Tensor) -> th.Tensor:
        """The most likely action."""


class DiscreteChoice(Choices, CategoricalDistribution):
    """A softmax over ``start``, ..., ``start + n − 1``."""

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__(int(space.n))
        self.sizes = option_counts(space)
        self.start = int(space.start)

    def _shifted(self, index: th.Tensor) -> th.Tensor:
        return index + self.start if self.start else index

    def choose(self, logits: th.Tensor) -> th.Tensor:
        return self._shifted(logits.argmax(dim=1))

    def sample(self) -> th.Tensor:
        return self._shifted(super().sample())

    def mode(self) -> th.Tensor:
        return self._shifted(super().mode())

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return super().log_prob(actions.flatten().long() - self.start)


class MultiDiscreteChoices(Choices, MultiCategoricalDistribution):
    """A softmax for each dimension, over that dimension's own range."""

    def __init__(self, space: spaces.MultiDiscrete) -> None:
        self.sizes = option_counts(space)
        self.starts = space.start.tolist()
        super().__init__(self.sizes)

    def choose(self, logits: th.Tensor) -> th.Tensor:
        parts = zip(logits.split(self.sizes, dim=1), self.starts, strict=True)
        return th.stack([part.argmax(dim=1) + start for part, start in parts], dim=1)

    def sample(self) -> th.Tensor:
        indices = super().sample()
        return indices + indices.new_tensor(self.starts)

    def mode(self) -> th.Tensor:
        indices = super().mode()
        return indices + indices.new_tensor(self.starts)

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        actions = actions.long()
        return super().log_prob(actions - actions.new_tensor(self.starts))


class BinaryChoices(Choices, BernoulliDistribution):
    """A two-way softmax for each bit, with the logit of 0 fixed at zero."""

    def __init__(self, space: spaces.MultiBinary) -> None:
        super().__init__(space.shape[0])
        self.sizes = option_counts(space)

    def mask(self, logits: th.Tensor, masks: th.Tensor) -> th.Tensor:
        return th.where(masks[:, 0::2], super().mask(logits, masks[:, 1::2]), -_FORBIDDEN)

    def shift(self, logits: th.Tensor, shifts: th.Tensor) -> th.Tensor:
        return logits + shifts[:, 1::2] - shifts[:, 0::2]

    def draw_noise(self, rng: np.random.Generator, n_rows: int) -> np.ndarray:
        # The difference of two Gumbel variables.
        return rng.logistic(size=(n_rows, len(self.sizes)))

    def choose(self, logits: th.Tensor) -> th.Tensor:
        return (logits > 0).float()

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return super().log_prob(actions.float())


def make_choices(space: spaces.Space) -> DiscreteChoice | MultiDiscreteChoices | BinaryChoices:
    if isinstance(space, spaces.Discrete):
        return DiscreteChoice(space)
    return MultiDiscreteChoices(space) if isinstance(space, spaces.MultiDiscrete) else BinaryChoices(space)  # type: ignore[arg-type]
