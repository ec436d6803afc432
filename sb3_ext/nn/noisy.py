"""Linear layers with factorised Gaussian noise (Fortunato et al. 2018).

The noise is an argument, not a state. SB3 acts in eval mode, so it could not key on ``.training``.
"""

import math

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.acceleration import capture_safe
from sb3_ext.nn.linear import Linear

#: Adam moves every parameter by about the learning rate, even on a gradient that is all noise. At 1e-3 that alone
#: makes σ large enough to drown the gaps between the actions' values. In these units it drifts that much less.
SLOW_UNIT = 0.02
#: For up to so many rows, as in acting, a second product is quicker than working out the noisy weights.
FEW_ROWS = 8


@capture_safe
class NoisyLinear(Linear):
    """y = (W + σ_W ⊙ ε_out ε_inᵀ) x + b + σ_b ⊙ ε_out. ``nn.Linear`` starts W and b as the paper does.

    :param in_features: the number of inputs
    :param out_features: the number of outputs
    :param std: σ₀; each σ starts at σ₀ / √in_features
    :param slow: keep σ in units of ``SLOW_UNIT``
    """

    def __init__(self, in_features: int, out_features: int, std: float = 0.5, slow: bool = False) -> None:
        super().__init__(in_features, out_features)
        self.unit = SLOW_UNIT if slow else 1.0
        std /= self.unit
        self.weight_sigma = nn.Parameter(th.full_like(self.weight, std / math.sqrt(in_features)))
        self.bias_sigma = nn.Parameter(th.full_like(self.bias, std / math.sqrt(in_features)))

    def forward(self, inputs: Tensor, noise_in: Tensor | None = None, noise_out: Tensor | None = None) -> Tensor:
        if noise_in is None or noise_out is None:
            return super().forward(inputs)
        noise_out = noise_out * self.unit
        if inputs.numel() <= FEW_ROWS * self.in_features:
            spread = F.linear(inputs * noise_in, self.weight_sigma, self.bias_sigma)
            return th.addcmul(super().forward(inputs), spread, noise_out)
        weight = th.addcmul(self.weight, self.weight_sigma, th.outer(noise_out, noise_in))
        return F.linear(inputs, weight, th.addcmul(self.bias, self.bias_sigma, noise_out))


@capture_safe
class NoisySequential(nn.Sequential):
    """A ``Sequential`` that deals one vector of standard normal numbers out to its noisy layers."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        noisy = [layer for layer in self if isinstance(layer, NoisyLinear)]
        self.noise_sizes = [size for layer in noisy for size in (layer.in_features, layer.out_features)]

    def forward(self, inputs: Tensor, normals: Tensor | None = None) -> Tensor:
        """:param normals: (sum(noise_sizes),), or None for no noise"""
        if normals is None or not self.noise_sizes:
            return super().forward(inputs)
        noise = iter(normals.abs().sqrt().copysign(normals).split(self.noise_sizes))
        for layer in self:
            inputs = layer(inputs, next(noise), next(noise)) if isinstance(layer, NoisyLinear) else layer(inputs)
        return inputs
