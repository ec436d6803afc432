"""Munchausen targets (Vieillard et al. 2020)."""

from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.distributions.discrete import Distribution


class Munchausen(NamedTuple):
    """y = r + α [τ ln π(a|s)] clipped to [l₀, 0] + γ Σₐ′ π(a′|s′) (Z(s′, a′) − τ ln π(a′|s′)), π = softmax(Q / τ)."""

    alpha: float
    tau: float
    clip: float

    def _log_policy(self, q_values: Tensor) -> Tensor:
        return (q_values / self.tau).log_softmax(dim=1)

    def bonus(self, q_values: Tensor, actions: Tensor) -> Tensor:
        """The term added to the reward, (batch, 1), from (batch, actions) Q-values and (batch, 1) actions."""
        return self.alpha * (self.tau * self._log_policy(q_values).gather(1, actions)).clamp(self.clip, 0)

    def soft_value(self, q_values: Tensor, following: Distribution) -> Distribution:
        """The sum over a′, (batch, n): quantiles are averaged level by level, and atoms' probabilities are mixed.

        :param q_values: (batch, actions), which give π
        :param following: (batch, actions, n)
        """
        log_policy = self._log_policy(q_values).unsqueeze(2)
        policy = log_policy.exp()
        values = (policy * th.sub(following.values, log_policy, alpha=self.tau)).sum(dim=1)
        return Distribution(
            values, None if following.probabilities is None else (policy * following.probabilities).sum(1)
        )
