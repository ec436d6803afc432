"""Turns a replay buffer into better weights, whoever fills it, and does its own upkeep."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.acceleration import Runner, clips, optimizer_step
from sb3_ext.config import Config
from sb3_ext.off_policy.calibration import Calibration
from sb3_ext.off_policy.recollection import catch_up
from sb3_ext.off_policy.update import Objective, ReplayUpdate, Source
from sb3_ext.parts import Part
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.normalization import normalized_keys

#: The number of updates that repays a start-up with an empty compile cache; see benchmarks/break_even.py.
UPDATES_TO_REPAY = {"recorded": 500, "compiled": 60_000, "cuda_graph": 50}
#: Early on, the average of the weights spans this fraction of the updates so far.
AVERAGED_SHARE = 0.05


def averaging_rate(n_updates: int, longest: int) -> float:
    """The Polyak coefficient after an update, for an average over at most the last ``longest`` updates."""
    return 1 / min(1 + AVERAGED_SHARE * n_updates, longest)


class Learner(Part):
    """Works on a policy that lists its online and target ``networks``.

    :param make_objective: from the config, the networks and the batch size
    """

    saved = ("n_updates",)

    def __init__(
        self, runner: Runner, calibration: Calibration, make_objective: Callable[[Config, Any, int], Objective]
    ) -> None:
        self._runner, self._calibration, self._make_objective = runner, calibration, make_objective
        self.n_updates = 0
        self._running: tuple[th.Tensor, tuple[str, ...], int] | None = None

    def copy_target(self, policy: Any, tau: float) -> None:
        online, target = policy.networks
        target.copy_from(online, tau)

    def start(
        self,
        policy: Any,
        sources: list[Source],
        normalizer: VecNormalize | None,
        config: Config,
        n_updates: int,
        caution: float,
        rng: np.random.Generator,
    ) -> None:
        """Take gradient steps. On a GPU they may still be running when this returns.

        :param caution: about the actions that logs lack, from 0 to 1
        """
        networks, runner = policy.networks, self._runner
        buffers, batch_size = [source.buffer for source in sources], sum(source.n_steps for source in sources)

        def build() -> ReplayUpdate:
            objective = self._make_objective(config, networks, batch_size)
            if config.weight_averaging:
                objective = objective._replace(after_step=policy.current_average().follower_of(networks[0]))
            parameters = list(policy.parameters())
            step = optimizer_step(policy.optimizer, clips(config.max_grad_norm))
            return ReplayUpdate(objective, step, sources, normalizer, runner, parameters)

        layouts = [
            (buffer.layout() if isinstance(buffer, PrioritizedReplayBuffer) else buffer, each and each.memories)
            for buffer, _, each in sources
        ]
        if is_reviewed := self._calibration.is_due(self.n_updates, buffers):
            self._calibration.review(policy, buffers, normalizer, config.gamma, batch_size, self.n_updates, rng)
        for source in sources:
            if (sequences := source.sequences) is not None:
                if policy.training:
                    policy.set_training_mode(False)
                # Finding them all anew reads each step once, so it waits until the batches have had as many.
                anew = is_reviewed and sequences.n_drawn >= source.buffer.sampler.size
                catch_up(source.buffer, networks[0], normalizer, anew)
                sequences.n_drawn = sequences.n_drawn * (not anew) + n_updates * source.n_steps
        runner.check(config.accelerate, networks, policy.optimizer)
        constants = (config.constants, batch_size, normalized_keys(normalizer), clips(config.max_grad_norm))
        update = runner.get("update", build, constants, (layouts, normalizer))
        if runner.mode_matters:
            policy.set_training_mode(True)
        counts = range(self.n_updates, self.n_updates + n_updates)
        rates = [averaging_rate(count, config.weight_averaging or 1) for count in counts]
        self._running = update.run(rates, config.gamma, caution, config.max_grad_norm, rng), update.keys, n_updates
        runner.n_calls += n_updates
        self.n_updates += n_updates

    def finish(self) -> dict[str, float]:
        """Wait for the steps that ``start`` began, if any, and return what to log of them."""
        if self._running is None:
            return {}
        (sums, keys, n_updates), self._running = self._running, None
        totals = sums.tolist()
        if not math.isfinite(totals[0]):
            raise ValueError(
                f"The loss is {totals[0]}: the TD error is NaN or infinite, so training has diverged. "
                "Lower learning_rate, or scale the rewards and observations."
            )
        return {key: total / n_updates for key, total in zip(keys, totals, strict=True)}
