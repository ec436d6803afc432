"""Which actions a state allows, as learned from the masks that came with training."""

import math

import numpy as np
import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.acceleration import capture_safe

N_HIDDEN = 64
_LEARNING_RATE, _BATCH_SIZE, _N_PASSES = 1e-2, 256, 3


@capture_safe
class MaskPredictor(nn.Module):
    """Stands in for a mask that the caller does not give, since no transition teaches a forbidden action's value.

    It is apart from the agent's network. Pushing forbidden actions' values down instead spreads to the states that
    allow them, which the agent then hardly tries. Its weights are buffers: the agent's optimizer has no part in them.
    """

    def __init__(self, n_features: int, n_actions: int) -> None:
        super().__init__()
        # The last column is the bias.
        self.register_buffer("hidden", th.zeros(N_HIDDEN, n_features + 1))
        self.register_buffer("output", th.zeros(n_actions, N_HIDDEN + 1))

    @staticmethod
    def _logits(features: Tensor, hidden: Tensor, output: Tensor) -> Tensor:
        return F.linear(F.linear(features, hidden[:, :-1], hidden[:, -1]).relu(), output[:, :-1], output[:, -1])

    def forward(self, features: Tensor) -> Tensor:
        """(batch, n_actions): 0 for an action that is likely to be allowed, and otherwise its log-odds, below 0."""
        return self._logits(features, *self.buffers()).clamp(max=0)

    def fit(self, features: Tensor, masks: Tensor, rng: np.random.Generator) -> None:
        """Take a few gradient steps toward these masks. This runs on the host, between updates."""
        hidden, _ = self.buffers()
        if not hidden.any():
            hidden.copy_(th.from_numpy(rng.standard_normal(hidden.shape, np.float32)) / math.sqrt(hidden.shape[1]))
        # They share the buffers' memory.
        weights = [buffer.detach().requires_grad_() for buffer in self.buffers()]
        optimizer = th.optim.Adam(weights, _LEARNING_RATE)
        batches = list(zip(features.split(_BATCH_SIZE), masks.float().split(_BATCH_SIZE), strict=True))
        with th.enable_grad():
            for inputs, allowed in batches * _N_PASSES:
                optimizer.zero_grad()
                F.binary_cross_entropy_with_logits(self._logits(inputs, *weights), allowed).backward()
                optimizer.step()
