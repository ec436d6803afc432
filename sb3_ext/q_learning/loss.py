"""The Q-learning loss of a batch."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sb3_ext.acceleration import no_autograd
from sb3_ext.distributions.discrete import Distribution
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

        with no_autograd(self.online.stateless):
            rewards, following = self._target_parts(batch, actions, noise, target_noise, target_fractions)
        target = bootstrap(rewards, discounts, following)

        head = self.online.head
        outputs = of_actions(self.online.outputs(batch.observations, noise, fractions), actions)
        return *head.loss(outputs, target, fractions, **self.head_arguments), head.distribution(outputs.detach()).mean()

    def _target_parts(
        self,
        batch: PrioritizedReplayBufferSamples,
        actions: Tensor,
        noise: Tensor | None,
        target_noise: Tensor | None,
        fractions: Tensor | None,
    ) -> tuple[Tensor, Distribution]:
        """The rewards, and the returns from the next state on."""
        head = self.target.head
        following = self.target.outputs(batch.next_observations, target_noise, fractions)
        if self.double_q:
            scores = self.online.scores(batch.next_observations, noise, self.cvar_alpha)
        else:
            scores = head.distribution(following).cvar(self.cvar_alpha)
        if self.munchausen is None:
            return batch.rewards, head.distribution(
                of_actions(following, greedy_actions(scores, batch.next_action_masks))
            )
        bonus = self.munchausen.bonus(self.target.scores(batch.observations, target_noise), actions)
        return batch.rewards + bonus, self.munchausen.soft_value(scores, head.distribution(following))
