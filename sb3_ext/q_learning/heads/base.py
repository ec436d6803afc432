"""What a head provides."""

from typing import Any, ClassVar

import torch as th
from torch import Tensor, nn

from sb3_ext.distributions.discrete import Distribution


class Head(nn.Module):
    """Gives ``n_outputs`` numbers per action their meaning. Each network has its own head, saved with it."""

    #: The agent's arguments that go to the constructor, and those that go to ``loss``, with their defaults.
    arguments: ClassVar[dict[str, Any]] = {}
    loss_arguments: ClassVar[dict[str, Any]] = {}
    is_distributional: ClassVar[bool] = True
    #: Whether the mean return is the mean of the outputs.
    is_linear: ClassVar[bool] = True

    n_outputs: int
    #: How many quantile levels the network takes as inputs, through ``condition``.
    n_fractions = 0
    #: With ``is_scaled``, the factor on the last layer's outputs. Until then it is not saved, so SB3's weights fit.
    scale: Tensor
    is_scaled = False

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", th.ones(()), persistent=False)

    def use_scale(self) -> None:
        self.register_buffer("scale", self.scale)
        self.is_scaled = True

    @th.no_grad()
    def rescale(self, scale: Tensor, last_layer: nn.Module) -> None:
        """Set the scale, and adjust the last layer so that no output changes (van Hasselt et al. 2016)."""
        self.use_scale()
        for parameter in last_layer.parameters():
            parameter.mul_(self.scale / scale)
        self.scale.copy_(scale)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        if f"{prefix}scale" in state_dict:
            self.use_scale()
        elif self.is_scaled:
            state_dict[f"{prefix}scale"] = th.ones(())
        super()._load_from_state_dict(state_dict, prefix, *args)

    @classmethod
    def check_loss_arguments(cls, **arguments: Any) -> None:
        """Raise ``ValueError`` for values of ``loss_arguments`` that make no sense."""

    def build_condition(self, n_features: int) -> None:
        """With ``n_fractions``: make the layers that ``condition`` needs."""
        raise NotImplementedError

    def condition(self, features: Tensor, fractions: Tensor | None) -> Tensor:
        """With ``n_fractions``: (batch, features) at (batch, n_fractions) levels, as (batch, n_fractions, features)."""
        raise NotImplementedError

    def arrange(self, flat: Tensor) -> Tensor:
        """The last layer's (batch, actions · n_outputs) as (batch, actions, n_outputs)."""
        return th.unflatten(flat, 1, (-1, self.n_outputs))

    def distribution(self, outputs: Tensor) -> Distribution:
        """The returns that outputs of shape (..., n_outputs) stand for."""
        return Distribution(outputs)

    def loss(
        self, outputs: Tensor, target: Distribution, fractions: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, Tensor]:
        """Each sample's loss and, without a gradient, the error that sets its priority. Both are (batch,).

        :param outputs: (batch, n_outputs), of the actions taken
        :param target: (batch, m), the bootstrapped returns
        :param fractions: the levels that the outputs were conditioned on, if any
        """
        raise NotImplementedError

    def start(self, lowest_reward: float, highest_reward: float) -> None:
        """Called on the host before updates begin, and again whenever the update is rebuilt."""

    def tracked(self) -> list[Tensor]:
        """The buffers that the target network follows at the pace of the weights."""
        return []

    def review(self) -> None:
        """Called on the online head, on the host, before the first update after a copy to the target network."""

    def statistics(self) -> dict[str, float]:
        """What to log."""
        return {}
