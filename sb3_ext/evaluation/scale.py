"""Quantiles in units of the task's returns.

Under Adam a quantile moves about one learning rate per update, however large its error. One learning rate can only
suit every task if the network's outputs are multiplied by the size of the returns.
"""

from typing import Any

from torch import Tensor, nn

from sb3_ext.acceleration import capture_safe
from sb3_ext.distributions.discrete import Distribution
from sb3_ext.distributions.reward_statistics import RewardStatistics
from sb3_ext.q_learning.heads.quantile import QuantileHead

# Until a reward arrives, every quantile is as good as 0.
_INITIAL_SCALE = 1e-12


@capture_safe
class ScaledQuantileHead(QuantileHead):
    """θ = scale · outputs. The loss is in units of the scale, which keeps the gradient's size the same too."""

    def __init__(self, n_quantiles: int) -> None:
        super().__init__(n_quantiles)
        self.use_scale()
        self.scale.fill_(_INITIAL_SCALE)

    @property
    def follows_rewards(self) -> bool:
        return True

    def calibrate(self, rewards: RewardStatistics, values: Tensor | None, last_layer: nn.Module) -> None:
        self.rescale(self.scale.clamp(min=max(-rewards.lowest_return, rewards.highest_return)), last_layer)

    def loss(
        self, outputs: Tensor, target: Distribution, fractions: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, Tensor]:
        loss, error = super().loss(outputs, target, fractions, **arguments)
        return loss / self.scale, error
