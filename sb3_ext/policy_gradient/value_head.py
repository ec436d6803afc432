"""The last layer of the learned baseline."""

import numpy as np
import torch as th
from torch import nn

from sb3_ext.acceleration import capture_safe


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
        for parameter in (self.weight, self.bias):
            parameter.mul_(self.scale / scale)
        self.scale.fill_(scale)
        return scale
