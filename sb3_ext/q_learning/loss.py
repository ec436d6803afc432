"""The Q-learning loss of a batch."""

from dataclasses import dataclass
from typing import Any

import torch as th
from torch import Tensor

from sb3_ext.q_learning.munchausen import Munchausen
from sb3_ext.q_learning.networks import ActionValueNetwork
from sb3_ext.q_learning.targets import bootstrap, greedy_actions, of_actions
from sb3_ext.replay import PrioritizedReplayBufferSamples


@dataclass(frozen=True)
class QLearningLoss:
    """The online head's loss against y = r + γᵐ Z(s′, a*; w⁻).

    a* maximises the CVaR, by default the mean, of Z(s′, ·; w⁻), or with ``double_q`` of Z(s′, ·; w) (van Hasselt et
    al. 2016). With ``munchausen`` the same network gives the soft policy that takes the place of a*.
    """

    online: ActionValueNetwork
    target: ActionValueNetwork
    double_q: bool
    head_arguments: dict[str, Any]
    cvar_alpha: float = 1.0
    munchausen: Munchausen | None = None

    def __call__(
        self, batch: PrioritizedReplayBufferSamples, discounts: Tensor, normals: Tensor | None, uniforms: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """See ``Objective``. The random numbers are noise and quantile levels, each with a row for each network."""
        noise, target_noise = (None, None) if normals is None else normals.unbind()
        fractions, target_fractions = (None, None) if uniforms is None else uniforms.unbind()
        actions = batch.actions.long()
        if start := int(self.online.action_space.start):
            actions = actions - start

        with th.no_grad():
            following = self.target.outputs(batch.next_observations, target_noise, target_fractions)
            if self.double_q:
                scores = self.online.distribution(batch.next_observations, noise).cvar(self.cvar_alpha)
            else:
                scores = self.target.head.distribution(following).cvar(self.cvar_alpha)
            if self.munchausen is None:
                best = greedy_actions(scores, batch.next_action_masks)
                target = bootstrap(batch.rewards, discounts, self.target.head.distribution(of_actions(following, best)))
            else:
                bonus = self.munchausen.bonus(
                    self.target.distribution(batch.observations, target_noise).mean(), actions
                )
                value = self.munchausen.soft_value(scores, self.target.head.distribution(following))
                target = bootstrap(batch.rewards + bonus, discounts, value)

        head = self.online.head
        outputs = of_actions(self.online.outputs(batch.observations, noise, fractions), actions)
        return *head.loss(outputs, target, fractions, **self.head_arguments), head.distribution(outputs.detach()).mean()
