"""The Q-learning loss of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sb3_ext.acceleration import no_autograd
from sb3_ext.distributions.discrete import Distribution
from sb3_ext.off_policy.update import Objective, RandomInput
from sb3_ext.q_learning.networks import ActionValueNetwork
from sb3_ext.q_learning.target_rules import Greedy, NextState, TargetRule
from sb3_ext.q_learning.targets import bootstrap, conservative_loss, masked, of_actions
from sb3_ext.replay import PrioritizedReplayBufferSamples


@dataclass(frozen=True)
class QLearningLoss:
    """The online head's loss against y = r + γᵐ Z′, where the rule makes Z′ of the target network's returns.

    The rule chooses by the CVaR, by default the mean, of Z(s′, ·; w⁻), or with ``double_q`` of Z(s′, ·; w)
    (van Hasselt et al. 2016).
    """

    online: ActionValueNetwork
    target: ActionValueNetwork
    double_q: bool
    head_arguments: dict[str, Any]
    cvar_alpha: float = 1.0
    rule: TargetRule = field(default_factory=Greedy)
    n_steps: int = 1
    #: The weight of the conservative term on logged samples.
    cql_alpha: float = 0.0

    def objective(self, batch_size: int) -> Objective:
        """Each random input has a row for each network."""
        randoms, n_fractions = {}, self.online.head.n_fractions
        if self.online.noise_size:
            randoms["noise"] = RandomInput("normal", (2, self.online.noise_size))
        if n_fractions:
            randoms["fractions"] = RandomInput("uniform", (2, batch_size, n_fractions))
        return Objective(self, randoms, rows_per_sample=n_fractions or 1)

    def __call__(
        self, batch: PrioritizedReplayBufferSamples, discounts: Tensor, inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """See ``Objective``."""
        noise, target_noise = inputs["noise"].unbind() if "noise" in inputs else (None, None)
        fractions, target_fractions = inputs["fractions"].unbind() if "fractions" in inputs else (None, None)
        actions = batch.actions.long()
        if start := int(self.online.action_space.start):
            actions = actions - start

        head, rewards = self.online.head, batch.rewards
        if head.has_units:
            rewards = rewards.clamp(-self.n_steps * head.reward_limit, self.n_steps * head.reward_limit)

        def first_scores() -> Tensor:
            return masked(self.target.scores(batch.observations, target_noise), batch.action_masks)

        with no_autograd(self.online.stateless):
            following = self._next_return(batch, noise, target_noise, target_fractions)
            rewards = self.rule.rewards(rewards, actions, first_scores, self._unit)
        target = bootstrap(rewards, discounts, following)

        all_outputs = self.online.outputs(batch.observations, noise, fractions)
        outputs = of_actions(all_outputs, actions)
        losses, errors = head.loss(*head.in_units(outputs, target), fractions, **self.head_arguments)
        if self.cql_alpha and "caution" in inputs:
            scores = head.distribution(all_outputs).cvar(self.cvar_alpha) / self._unit
            losses = losses + self.cql_alpha * inputs["caution"] * conservative_loss(
                scores, actions, batch.action_masks
            )
            if not head.is_linear:
                # A cross-entropy holds the mean too loosely to stand up to that term, which would then only imitate.
                gaps = (target.mean() - head.distribution(outputs).mean()) / self._unit
                losses = losses + inputs["caution"].sign() * gaps.square()
        return losses, errors, head.distribution(outputs.detach()).mean()

    @property
    def _unit(self) -> Tensor | float:
        return self.online.head.scale if self.online.head.has_units else 1.0

    def _next_return(
        self,
        batch: PrioritizedReplayBufferSamples,
        noise: Tensor | None,
        target_noise: Tensor | None,
        fractions: Tensor | None,
    ) -> Distribution:
        head = self.target.head
        outputs = self.target.outputs(batch.next_observations, target_noise, fractions)
        if self.double_q:
            scores = self.online.scores(batch.next_observations, noise, self.cvar_alpha)
        else:
            scores = head.distribution(outputs).cvar(self.cvar_alpha)
        return self.rule.next_return(NextState(masked(scores, batch.next_action_masks), self._unit, head, outputs))
