"""The update, written once: sample → n-step → loss → clip → optimizer → new priorities."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from sb3_ext.acceleration import OneThread, Runner, Staged, is_small, no_autograd, optimizer_step, overrides
from sb3_ext.observations import parts_of
from sb3_ext.replay import PrioritizedReplayBuffer, PrioritizedReplayBufferSamples
from sb3_ext.replay.normalization import StagedNormalizer

#: The logger's keys for what ``ReplayUpdate.run`` returns. Uniform replay has only the first two.
STATISTICS = ("train/loss", "train/mean_q", "train/priority_mean", "train/priority_max")


class RandomInput(NamedTuple):
    """Numbers that are drawn anew for each update: standard normal ones, or uniform ones in [0, 1)."""

    kind: Literal["normal", "uniform"]
    shape: tuple[int, ...]


class Objective(NamedTuple):
    """What an agent minimises.

    ``loss(batch, discounts, randoms)`` returns each sample's loss, error and predicted value, all (batch,).
    ``discounts`` is (batch, 1) and zero after a termination. ``randoms`` has a tensor for each name given here.

    :param rows_per_sample: how many rows the network's layers get for each sample
    """

    loss: Callable[..., tuple[Tensor, Tensor, Tensor]]
    randoms: Mapping[str, RandomInput]
    rows_per_sample: int = 1


def weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    """meanᵢ wᵢ Lᵢ, for (batch,) losses and (batch, 1) importance weights."""
    return (losses * weights.squeeze(1)).mean()


class ReplayUpdate:
    """Runs gradient steps on the runner's path.

    Our buffer, when it lies beside the network, is sampled inside the step. Any other buffer, and one whose
    sampling or normalisation a subclass has changed, is sampled on the host, and the step reads that batch.

    :param parameters: all the weights that the objective reads
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: th.optim.Optimizer,
        buffer: ReplayBuffer,
        normalizer: VecNormalize | None,
        batch_size: int,
        runner: Runner,
        parameters: Sequence[Tensor],
    ) -> None:
        self._objective, self._buffer, self._normalizer = objective, buffer, normalizer
        self._batch_size, self._runner, self._parameters = batch_size, runner, parameters
        self._optimizer_step = optimizer_step(optimizer)
        self._device = device = parameters[0].device
        self._gamma = Staged.zeros((), device)
        self._randoms = {name: Staged.zeros(shape, device) for name, (_, shape) in objective.randoms.items()}
        self._step: Callable[[], Tensor] | None = None
        self._threads = OneThread() if is_small(parameters, batch_size * objective.rows_per_sample) else nullcontext()

        self._ours = buffer if isinstance(buffer, PrioritizedReplayBuffer) else None
        self._customised = overrides(buffer, PrioritizedReplayBuffer, "sample") or (
            self._ours is not None and overrides(buffer, PrioritizedReplayBuffer, "update_priorities")
        )
        self._prioritized = self._ours is not None and self._ours.mode != "uniform"
        self._picks = self._scaling = None
        on_host = self._customised or (normalizer and overrides(normalizer, VecNormalize, *StagedNormalizer.METHODS))
        if self._ours is not None and not on_host and self._ours.is_beside(device):
            self._scaling = None if normalizer is None else StagedNormalizer(normalizer, device)
            self._ours.note_updates()
            self._picks = Staged.zeros((self._ours.sampler.priorities.n_uniforms, batch_size), device)
        self._batch: Any = None
        # glibc hands freed blocks of a few megabytes back to the system, so a batch of images would fault in every
        # page anew at each step. Once it has seen a block this large freed, it keeps them (see mallopt(3)).
        np.empty(31 * 2**20, np.uint8)
        self._errors = th.zeros(batch_size, device=device)

    def run(self, n_steps: int, gamma: float, max_grad_norm: float | None, rng: np.random.Generator) -> Tensor:
        """Take ``n_steps`` gradient steps, and return the sum of their ``STATISTICS``, on the device."""
        self._gamma.set(gamma)
        self._optimizer_step.prepare(max_grad_norm)
        if self._scaling is not None:
            self._scaling.push()
        with self._threads:
            total = self._run_one(rng)
            for _ in range(n_steps - 1):
                total = total + self._run_one(rng)
        return total

    def _run_one(self, rng: np.random.Generator) -> Tensor:
        for name, staged in self._randoms.items():
            draw = rng.standard_normal if self._objective.randoms[name].kind == "normal" else rng.random
            draw(dtype=np.float32, out=staged.host)
            staged.push()
        if self._ours is None or self._picks is None:
            return self._run_on_host_batch(rng)

        rng.random(dtype=np.float32, out=self._picks.host)
        self._picks.push()
        sampler = self._ours.prepare()
        if self._step is None:
            self._step = self._runner.accelerate(self._sample_and_learn, self._parameters)
        statistics = self._step()
        sampler.n_changes += self._batch_size
        return statistics

    def _sample_and_learn(self) -> Tensor:
        assert self._ours is not None and self._picks is not None
        sampler = self._ours.sampler
        batch = sampler.draw(self._picks.tensor, self._ours.n_steps, self._scaling)
        errors, statistics = self._learn(batch)
        with no_autograd():
            if self._prioritized:
                sampler.update(batch.indices, errors)
            return th.stack([*statistics, *sampler.summary()])

    def _learn(self, batch: PrioritizedReplayBufferSamples) -> tuple[Tensor, list[Tensor]]:
        discounts = (1 - batch.dones) * (self._gamma.tensor if batch.discounts is None else batch.discounts)
        randoms = {name: staged.tensor for name, staged in self._randoms.items()}
        with th.enable_grad():
            losses, errors, values = self._objective.loss(batch, discounts, randoms)
            loss = weighted_mean(losses, batch.weights)
            self._optimizer_step.minimize(loss)
        if self._prioritized and not errors.is_cpu:
            # An item drawn twice may have two errors, and which of two writes wins on a GPU varies.
            indices = batch.indices.to(errors.device)
            errors = th.where(indices.unsqueeze(1) == indices, errors, 0.0).amax(dim=1)
        return errors, [loss.detach(), values.mean()]

    def _run_on_host_batch(self, rng: np.random.Generator) -> Tensor:
        batch = self._sample_on_host(rng)
        if self._runner.plan.path == "eager":
            self._batch = batch
        elif self._batch is None:
            self._batch = batch.mapped(th.clone)
        else:
            for fixed, fresh in zip(self._batch, batch, strict=True):
                for to, source in () if fixed is None else zip(parts_of(fixed), parts_of(fresh), strict=True):
                    to.copy_(source)
        if self._step is None:
            self._step = self._runner.accelerate(self._learn_from_fixed_batch, self._parameters)
        statistics = self._step()
        if self._ours is None or not self._prioritized:
            return statistics
        if statistics[0].isfinite():
            self._ours.update_priorities(batch.indices, self._errors)
        return th.cat([statistics, th.stack(self._ours.sampler.summary()).to(self._device)])

    def _learn_from_fixed_batch(self) -> Tensor:
        errors, statistics = self._learn(self._batch)
        self._errors.copy_(errors)
        return th.stack(statistics)

    def _sample_on_host(self, rng: np.random.Generator) -> PrioritizedReplayBufferSamples:
        if self._ours is not None and not self._customised:
            return self._ours.sample(self._batch_size, self._normalizer, rng)
        batch: Any = self._buffer.sample(self._batch_size, env=self._normalizer)
        if self._ours is not None:
            return batch
        discounts, ones = getattr(batch, "discounts", None), th.ones_like(batch.dones, dtype=th.float32)
        return PrioritizedReplayBufferSamples(
            batch.observations,
            batch.actions,
            batch.next_observations,
            batch.dones.float(),
            batch.rewards.float(),
            None if discounts is None else discounts.float(),
            weights=ones,
            indices=ones.new_empty(0),
        )
