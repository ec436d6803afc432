"""A distribution over finitely many returns, and what can be read off it."""

from typing import NamedTuple

import torch as th
from torch import Tensor


class Distribution(NamedTuple):
    """``values`` and ``probabilities`` are both (..., n). Without probabilities the values are equally likely."""

    values: Tensor
    probabilities: Tensor | None = None

    def masses(self) -> Tensor:
        if self.probabilities is None:
            return th.full_like(self.values, 1 / self.values.shape[-1])
        return self.probabilities

    def mean(self) -> Tensor:
        if self.probabilities is not None:
            return (self.values * self.probabilities).sum(dim=-1)
        return self.values.squeeze(-1) if self.values.shape[-1] == 1 else self.values.mean(dim=-1)

    def ascending(self) -> "Distribution":
        """Learned quantiles may cross. Values that come with probabilities are atoms, which are in order."""
        return Distribution(self.values.sort(dim=-1).values) if self.probabilities is None else self

    def cvar(self, alpha: float) -> Tensor:
        """The mean of the worst share α of the returns: (1/α) ∫₀^α F⁻¹(τ) dτ. α = 1 is the mean."""
        if alpha == 1:
            return self.mean()
        masses = self.masses()
        below = masses.cumsum(dim=-1) - masses
        return (self.ascending().values * th.minimum((alpha - below).clamp(min=0), masses)).sum(dim=-1) / alpha
