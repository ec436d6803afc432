"""Learns which actions are allowed, for when a policy that trained with masks is asked without them."""

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.acceleration import capture_safe

_WIDTH = 128
_MOST_STEPS, _RATE = 10, 1e-2
# Large enough to outweigh any logit: training never sees those of forbidden actions, so nothing holds them down.
_STEEPNESS = 1000.0


def _margins(features: Tensor, weights: list[Tensor]) -> Tensor:
    """(batch, options), positive where an option seems to be allowed."""
    return F.linear(F.linear(features, *weights[:2]).relu(), *weights[2:])


@capture_safe
class MaskModel(nn.Module):
    """A small classifier beside the policy, so it changes nothing in the masked policy or in its gradient.

    Its weights are buffers: they are saved with the policy's, and are no concern of the policy's optimizer.
    """

    def __init__(self, n_features: int, n_options: int) -> None:
        super().__init__()
        generator = th.Generator().manual_seed(0)
        self.register_buffer("hidden_weight", th.randn(_WIDTH, n_features, generator=generator) / n_features**0.5)
        self.register_buffer("hidden_bias", th.zeros(_WIDTH))
        self.register_buffer("weight", th.zeros(n_options, _WIDTH))
        self.register_buffer("bias", th.zeros(n_options))

    def forward(self, features: Tensor) -> Tensor:
        """What to add to each option's logit: zero if it seems to be allowed, and otherwise far below zero."""
        return _STEEPNESS * _margins(features, list(self.buffers())).clamp(max=0)

    def fit(self, features: Tensor, masks: Tensor) -> None:
        """Descend a squared hinge loss, but only while some mask is not clearly predicted."""
        weights = [buffer.detach().requires_grad_() for buffer in self.buffers()]
        optimizer, signs = th.optim.Adam(weights, _RATE), 2 * masks.float() - 1
        for _ in range(_MOST_STEPS):
            shortfalls = (1 - signs * _margins(features, weights)).relu()
            if shortfalls.max() < 0.5:
                break
            optimizer.zero_grad()
            shortfalls.square().sum().backward()
            optimizer.step()
