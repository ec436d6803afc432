"""The Q-learning loss of a batch."""

from dataclasses import dataclass
from typing import Any

import torch as th
from torch import Tensor

from sb3_ext.distributions.discrete import Distribution
from sb3_ext.q_learning.networks import ActionValueNetwork
from sb3_ext.q_learning.targets import bootstrap, greedy_actions, of_actions
from sb3_ext.replay import PrioritizedReplayBufferSamples


@dataclass(frozen=True)
class QLearningLoss:
    """The online head's loss against y = r + γᵐ Z(s′, a*; w⁻).

    a* maximises Q(s′, ·; w⁻), or with ``double_q`` Q(s′, ·; w) (van Hasselt et al. 2016).
    """

    online: ActionValueNetwork
    target: ActionValueNetwork
    double_q: bool
    head_arguments: dict[str, Any]

    def __call__(
        self, batch: PrioritizedReplayBufferSamples, discounts: Tensor, normals: Tensor | None, uniforms: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """See ``Objective``. ``normals`` has one row of noise for each network."""
        online_noise, target_noise = (None, None) if normals is None else normals.unbind()
        actions = batch.actions.long()
        if start := int(self.online.action_space.start):
            actions = actions - start
        with th.no_grad():
            target = bootstrap(batch.rewards, discounts, self._following(batch, online_noise, target_noise))
        outputs = of_actions(self.online.outputs(batch.observations, online_noise), actions)
        head = self.online.head
        return *head.loss(outputs, target, **self.head_arguments), head.distribution(outputs.detach()).mean()

    def _following(
        self, batch: PrioritizedReplayBufferSamples, online_noise: Tensor | None, target_noise: Tensor | None
    ) -> Distribution:
        outputs = self.target.outputs(batch.next_observations, target_noise)
        if self.double_q:
            chooser = self.online.distribution(batch.next_observations, online_noise)
        else:
            chooser = self.target.head.distribution(outputs)
        best = greedy_actions(chooser.mean(), batch.next_action_masks)
        return self.target.head.distribution(of_actions(outputs, best))
