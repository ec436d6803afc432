"""Turns a replay buffer into better weights, whoever fills it, and does its own upkeep."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.acceleration import Runner
from sb3_ext.arguments import require_integer
from sb3_ext.config import Config
from sb3_ext.off_policy.return_size import ReturnSize
from sb3_ext.off_policy.update import STATISTICS, Objective, ReplayUpdate
from sb3_ext.parts import Part
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.normalization import normalized_keys

#: The number of updates that repays a start-up with an empty compile cache; see benchmarks/break_even.py.
UPDATES_TO_REPAY = {"recorded": 500, "compiled": 24_000, "cuda_graph": 50}
# However often the target network is copied, a head gets this many updates between two reviews.
UPDATES_PER_REVIEW = 100


class Learner(Part):
    """Works on a policy that lists its online and target ``networks``.

    :param make_objective: from the config, the networks and the batch size
    """

    saved = ("updates_since_review", "review_is_due", "return_size")

    def __init__(self, runner: Runner, make_objective: Callable[[Config, Any, int], Objective], scale_for: Any) -> None:
        self._runner, self._make_objective, self._scale_for = runner, make_objective, scale_for
        self.updates_since_review, self.review_is_due = 0, False
        self.return_size = ReturnSize()
        self._running: tuple[th.Tensor, int] | None = None

    def copy_target(self, policy: Any, tau: float) -> None:
        """w⁻ ← τ w + (1 − τ) w⁻"""
        online, target = policy.networks
        if online.head.is_scaled:
            # Weights can be mixed only between equal scales, and a user may have loaded one network alone.
            target.rescale(online.head.scale)
        polyak_update(online.parameters(), target.parameters(), tau)
        polyak_update(online.head.tracked(), target.head.tracked(), tau)
        for source, copy in zip(online.features_extractor.buffers(), target.features_extractor.buffers(), strict=True):
            if source.is_floating_point():
                copy.copy_(source)
        self.review_is_due = self.updates_since_review >= UPDATES_PER_REVIEW

    def keep_up(self, policy: Any, buffer: Any, normalizer: VecNormalize | None, config: Config) -> None:
        """The host's work before a round of updates."""
        head = policy.networks[0].head
        self.return_size.read(buffer, normalizer, config.gamma)
        if (scale := self._scale_for(self.return_size.largest, head, config)) is not None:
            for network in policy.networks:
                network.grow_scale(scale)
        if self.review_is_due:
            self.review_is_due, self.updates_since_review = False, 0
            head.review()

    def start(
        self,
        policy: Any,
        buffer: ReplayBuffer,
        normalizer: VecNormalize | None,
        config: Config,
        n_updates: int,
        batch_size: int,
        rng: np.random.Generator,
    ) -> None:
        """Take gradient steps. On a GPU they may still be running when this returns."""

        def build() -> ReplayUpdate:
            require_integer("batch_size", batch_size)
            rewards = buffer._normalize_reward(buffer.rewards[: max(buffer.size(), 1)], normalizer)
            for network in policy.networks:
                network.head.start(float(rewards.min()), float(rewards.max()))
            objective = self._make_objective(config, policy.networks, batch_size)
            parameters = list(policy.parameters())
            return ReplayUpdate(objective, policy.optimizer, buffer, normalizer, batch_size, self._runner, parameters)

        layout = buffer.layout() if isinstance(buffer, PrioritizedReplayBuffer) else buffer
        constants = (config.constants, batch_size, normalized_keys(normalizer))
        update = self._runner.get("update", build, constants, (layout, normalizer))
        if self._runner.mode_matters:
            policy.set_training_mode(True)
        self._running = update.run(n_updates, config.gamma, config.max_grad_norm, rng), n_updates
        self._runner.n_calls += n_updates
        self.updates_since_review += n_updates

    def finish(self) -> dict[str, float]:
        """Wait for the steps that ``start`` began, if any, and return what to log of them."""
        if self._running is None:
            return {}
        (sums, n_updates), self._running = self._running, None
        totals = sums.tolist()
        if not math.isfinite(totals[0]):
            raise ValueError(
                f"The loss is {totals[0]}: the TD error is NaN or infinite, so training has diverged. "
                "Lower learning_rate, or scale the rewards and observations."
            )
        return {key: total / n_updates for key, total in zip(STATISTICS, totals, strict=False)}
