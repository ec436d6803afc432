"""What a baseline remembers. It is always fitted after use, since one fitted to its own episode is biased."""

import numpy as np
import torch as th
from torch import nn

from sb3_ext.acceleration import capture_safe

#: Roughly how many of the latest episodes a ``RunningMean`` stands for.
MEMORY_IN_EPISODES = 20


class RunningMean:
    """Σ w x / Σ w over past rollouts, in which older episodes fade. It is 0 until it has seen some weight."""

    def __init__(self) -> None:
        self.total = 0.0
        self.weight = 0.0

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight > 0 else 0.0

    def update(self, values: np.ndarray, n_episodes: int, weights: np.ndarray | None = None) -> None:
        """Take in (n,) values, with (n,) weights or equal ones, that come from ``n_episodes`` episodes."""
        weights = np.ones(len(values)) if weights is None else weights.astype(np.float64)
        kept = (1 - 1 / MEMORY_IN_EPISODES) ** n_episodes
        self.total, self.weight = kept * self.total + float(weights @ values), kept * self.weight + float(weights.sum())


@capture_safe
class ValueHead(nn.Linear):
    """B(s) = scale · (wᵀh + b), starting at zero.

    Adam moves a weight by about the learning rate a step, and REINFORCE takes few steps. With ``scale`` near the
    size of the returns, the baseline is fitted equally fast whatever the unit of reward (van Hasselt et al. 2016).
    """

    scale: th.Tensor

    def __init__(self, in_features: int) -> None:
        super().__init__(in_features, 1)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        self.register_buffer("scale", th.ones(()))

    def forward(self, input: th.Tensor) -> th.Tensor:
        return self.scale * super().forward(input)

    @th.no_grad()
    def rescale(self, returns: np.ndarray, values: np.ndarray) -> float:
        """Set and return the scale at which neither targets nor predictions exceed 1 in RMS. B(s) does not change."""
        scale = max(*(float(np.sqrt(np.square(x, dtype=np.float64).mean())) for x in (returns, values)), 1e-8)
        th._foreach_mul_([self.weight, self.bias], self.scale / scale)
        self.scale.fill_(scale)
        return scale
