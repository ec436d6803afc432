"""The maths of a Q-learning target, for any head."""

import torch as th
from torch import Tensor

from sb3_ext.distributions.discrete import Distribution


def masked(scores: Tensor, masks: Tensor | None) -> Tensor:
    """(batch, actions) scores, with −∞ for the actions that the masks forbid."""
    return scores if masks is None else th.where(masks, scores, -th.inf)


def greedy_actions(scores: Tensor, masks: Tensor | None = None) -> Tensor:
    """argmaxₐ over the allowed actions.

    :param scores: (batch, actions)
    :param masks: (batch, actions), true where an action is allowed
    """
    return masked(scores, masks).argmax(dim=1)


def conservative_loss(scores: Tensor, actions: Tensor, masks: Tensor | None = None) -> Tensor:
    """ln Σₐ exp Q(s, a) − Q(s, aₜ), over the allowed actions: discrete CQL (Kumar et al. 2020). (batch,)

    It lowers the values of actions that the logs lack, which no transition would otherwise correct.

    :param scores: (batch, actions)
    :param actions: (batch, 1), those logged
    """
    return -masked(scores, masks).log_softmax(dim=1).gather(1, actions).squeeze(1)


def of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """From (batch, actions, n), the (batch, n) of each sample's action."""
    return outputs.gather(1, actions.view(-1, 1, 1).expand(-1, 1, outputs.shape[2])).squeeze(1)


def bootstrap(rewards: Tensor, discounts: Tensor, following: Distribution) -> Distribution:
    """r + γᵐ Z(s′, a′).

    :param rewards: (batch, 1), summed over the n-step window
    :param discounts: (batch, 1), zero where the episode terminated
    :param following: (batch, n)
    """
    return Distribution(th.addcmul(rewards, discounts, following.values), following.probabilities)
