"""Quantiles in units of the task's returns."""

import math

from torch import Tensor, nn

from sb3_ext.acceleration import capture_safe
from sb3_ext.distributions.discrete import Distribution
from sb3_ext.distributions.reward_statistics import RewardStatistics
from sb3_ext.q_learning.heads.quantile import QuantileHead

# Until a reward arrives, every quantile is as good as 0.
_INITIAL_SCALE = 1e-12


@capture_safe
class ScaledQuantileHead(QuantileHead):
    """Its unit is the largest return or reward so far, and it clips no reward. The quantiles are its first outputs."""

    def __init__(self, n_quantiles: int, n_outputs: int) -> None:
        super().__init__(n_outputs)
        self.n_quantiles = n_quantiles
        self.use_units()
        self.scale.fill_(_INITIAL_SCALE)
        self.reward_limit.fill_(math.inf)

    def distribution(self, outputs: Tensor) -> Distribution:
        return Distribution(outputs[..., : self.n_quantiles])

    def calibrate(self, rewards: RewardStatistics, values: Tensor | None, last_layer: nn.Module) -> None:
        largest = max(self.scale.item(), -rewards.lowest_return, rewards.highest_return, rewards.largest)
        super().calibrate(rewards._replace(scale=largest, limit=math.inf), values, last_layer)
