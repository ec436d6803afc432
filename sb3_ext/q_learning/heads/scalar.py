"""One number per action: DQN's head."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional as F

from sb3_ext.acceleration import capture_safe
from sb3_ext.arguments import require_choice
from sb3_ext.distributions.discrete import Distribution
from sb3_ext.q_learning.heads.base import Head

TD_LOSSES = {"mse": F.mse_loss, "huber": F.smooth_l1_loss}


@capture_safe
class ScalarHead(Head):
    """The loss is (y − Q)², which converges to the mean return, or Huber's. The error is |y − Q|."""

    loss_arguments: ClassVar[dict[str, Any]] = {"td_loss": "mse"}
    is_distributional = False
    n_outputs = 1

    @classmethod
    def check_loss_arguments(cls, **arguments: Any) -> None:
        require_choice("td_loss", arguments["td_loss"], TD_LOSSES)

    def arrange(self, flat: Tensor) -> Tensor:
        return flat.unsqueeze(2)

    def loss(
        self, outputs: Tensor, target: Distribution, fractions: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, Tensor]:
        q, y = outputs.squeeze(1), target.mean()
        return TD_LOSSES[arguments["td_loss"]](q, y, reduction="none"), (y - q.detach()).abs()  # type: ignore[operator]
