"""Equally likely quantiles at fixed levels: QR-DQN's head."""

from typing import Any, ClassVar

import torch as th
from torch import Tensor

from sb3_ext.acceleration import capture_safe
from sb3_ext.arguments import require_integer, require_number
from sb3_ext.distributions.discrete import Distribution
from sb3_ext.distributions.quantile import midpoints, quantile_loss
from sb3_ext.q_learning.heads.base import Head


@capture_safe
class QuantileHead(Head):
    """The loss is the quantile Huber loss, summed over quantiles. The error is that loss per quantile.

    Quantiles alone miss an outcome that is rarer than 1 / (2 · n_quantiles), however large it is. With ``match_mean``
    their mean is learned from the squared error, and the quantile loss moves them only relative to that mean. The
    outermost quantile then stands for the whole tail. The error is the mean's.
    """

    arguments: ClassVar[dict[str, Any]] = {"n_quantiles": 200}
    loss_arguments: ClassVar[dict[str, Any]] = {"kappa": 1.0, "match_mean": False}

    def __init__(self, n_quantiles: int = 200) -> None:
        super().__init__()
        require_integer("n_quantiles", n_quantiles)
        self.n_outputs = n_quantiles

    @classmethod
    def check_loss_arguments(cls, **arguments: Any) -> None:
        require_number("kappa", arguments["kappa"], 0)

    def arrange(self, flat: Tensor) -> Tensor:
        # sb3-contrib's order, so that its weights load.
        return th.unflatten(flat, 1, (self.n_outputs, -1)).transpose(1, 2)

    def loss(
        self, outputs: Tensor, target: Distribution, fractions: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, Tensor]:
        n_quantiles = outputs.shape[1]
        fractions = midpoints(n_quantiles, outputs.device) if fractions is None else fractions
        if not arguments.get("match_mean"):
            loss = quantile_loss(outputs, target.values, fractions, arguments["kappa"])
            return loss, loss.detach() / n_quantiles
        mean = outputs.mean(dim=1, keepdim=True)
        shape_loss = quantile_loss(outputs - (mean - mean.detach()), target.values, fractions, arguments["kappa"])
        error = target.mean() - mean.squeeze(1)
        return error.square() + shape_loss / n_quantiles, error.detach().abs()
