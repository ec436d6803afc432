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
from sb3_ext.q_learning.targets import bootstrap, masked, of_actions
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

    def objective(self, batch_size: int) -> Objective:
        """Each random input has a row for each network."""
        randoms, n_fractions = {}, self.online.head.n_fractions
        if self.online.noise_size:
            randoms["noise"] = RandomInput("normal", (2, self.online.noise_size))
        if n_fractions:
            randoms["fractions"] = RandomInput("uniform", (2, batch_size, n_fractions))
        return Objective(self, randoms, rows_per_sample=n_fractions or 1)

    def __call__(
        self, batch: PrioritizedReplayBufferSamples, discounts: Tensor, randoms: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """See ``Objective``."""
        noise, target_noise = randoms["noise"].unbind() if "noise" in randoms else (None, None)
        fractions, target_fractions = randoms["fractions"].unbind() if "fractions" in randoms else (None, None)
        actions = batch.actions.long()
        if start := int(self.online.action_space.start):
            actions = actions - start

        with no_autograd(self.online.stateless):
            following = self._next_return(batch, noise, target_noise, target_fractions)
            rewards = self.rule.rewards(
                batch.rewards, actions, lambda: self.target.scores(batch.observations, target_noise)
            )
        target = bootstrap(rewards, discounts, following)

        head = self.online.head
        outputs = of_actions(self.online.outputs(batch.observations, noise, fractions), actions)
        return *head.loss(outputs, target, fractions, **self.head_arguments), head.distribution(outputs.detach()).mean()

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
        return self.rule.next_return(NextState(masked(scores, batch.next_action_masks), head, outputs))
