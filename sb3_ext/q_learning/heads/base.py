"""What a head provides."""

from typing import Any, ClassVar

import torch as th
from torch import Tensor, nn

from sb3_ext.distributions.discrete import Distribution
from sb3_ext.distributions.reward_statistics import RewardStatistics

# Outputs survive a fall of the scale by up to this factor. After a larger one they were learned from a glitch.
LARGEST_FALL = 4.0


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
    #: With ``is_scaled``, the unit of a linear head's outputs. Until then it is not saved, so SB3's weights fit.
    scale: Tensor
    is_scaled = False
    #: Whether the scale follows the rewards, and is the unit of the loss and the priorities too.
    has_units = False
    #: With ``has_units``, the size that a reward is clipped to. It is 0 until the first reward.
    reward_limit: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", th.ones(()), persistent=False)

    def use_scale(self) -> None:
        self.register_buffer("scale", self.scale)
        self.is_scaled = True

    def use_units(self) -> None:
        self.use_scale()
        self.register_buffer("reward_limit", th.zeros(()))
        self.has_units = True

    @property
    def follows_rewards(self) -> bool:
        """Whether ``calibrate`` has anything to do."""
        return self.has_units

    @th.no_grad()
    def calibrate(self, rewards: RewardStatistics, values: Tensor | None, last_layer: nn.Module) -> None:
        """Take on the rewards' units, and adjust the last layer so that the values stay (van Hasselt et al. 2016).

        Under Adam a weight moves about one learning rate per update, however large the error. So one learning rate
        suits every task only if the outputs are in the task's own units. This runs on the host, between updates.

        :param values: unless the head is linear, the state values that the network gives to a sample of the replay
        """
        if not self.has_units:
            return
        if self.is_linear and self.reward_limit:
            for parameter in last_layer.parameters():
                parameter.mul_(min(self.scale.item() / rewards.scale, LARGEST_FALL))
        self.scale.fill_(rewards.scale)
        self.reward_limit.fill_(rewards.limit)

    def in_units(self, outputs: Tensor, target: Distribution) -> tuple[Tensor, Distribution]:
        """The arguments of ``loss``, such that the loss and the error do not depend on the rewards' units."""
        if not self.has_units or not self.is_linear:
            return outputs, target
        return outputs / self.scale, Distribution(target.values / self.scale, target.probabilities)

    @th.no_grad()
    def rescale(self, scale: Tensor, last_layer: nn.Module) -> None:
        """Set the scale, and adjust the last layer so that no output changes (van Hasselt et al. 2016)."""
        self.use_scale()
        for parameter in last_layer.parameters() if self.is_linear else ():
            parameter.mul_(self.scale / scale)
        self.scale.copy_(scale)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        if f"{prefix}scale" in state_dict:
            self.use_scale()
        elif self.is_scaled:
            state_dict[f"{prefix}scale"] = th.ones(())
        if self.has_units:
            state_dict.setdefault(f"{prefix}reward_limit", th.tensor(th.inf))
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

    def review(self) -> None:
        """Called on the online head, on the host, every few hundred updates."""

    def statistics(self) -> dict[str, float]:
        """What to log."""
        return {}
