"""Quantiles at any level, given to the network as an input: IQN's head (Dabney et al. 2018)."""

import math
from typing import Any, ClassVar

import torch as th
from torch import Tensor, nn

from sb3_ext.acceleration import capture_safe
from sb3_ext.distributions.quantile import midpoints
from sb3_ext.q_learning.heads.quantile import QuantileHead

N_COSINES = 64


@capture_safe
class ImplicitHead(QuantileHead):
    """Z_τ(s, ·) = f(ψ(s) ⊙ φ(τ)), with φ(τ) = ReLU(Σᵢ cos(π i τ) wᵢ + b) for i = 0 … 63.

    Learning draws ``n_quantiles`` levels τ for each sample and each network. Acting, and every question to the
    agent, uses the midpoints, so that the answers do not vary.
    """

    arguments: ClassVar[dict[str, Any]] = {"n_quantiles": 32}

    def __init__(self, n_quantiles: int = 32) -> None:
        super().__init__(n_quantiles)
        self.n_outputs, self.n_fractions = 1, n_quantiles

    def build_condition(self, n_features: int) -> None:
        self.embedding = nn.Linear(N_COSINES, n_features)

    def condition(self, features: Tensor, fractions: Tensor | None) -> Tensor:
        if fractions is None:
            fractions = midpoints(self.n_fractions, features.device)
        cosines = th.cos(fractions.unsqueeze(-1) * (math.pi * th.arange(N_COSINES, device=features.device)))
        return features.unsqueeze(1) * self.embedding(cosines).relu()

    def arrange(self, flat: Tensor) -> Tensor:
        return flat.transpose(1, 2)
