"""The update, written once: sample → n-step → loss → clip → optimizer → new priorities."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from sb3_ext.acceleration import EagerStep, OneThread, OneUpload, Runner, Staged, is_small, no_autograd, overrides
from sb3_ext.observations import parts_of
from sb3_ext.replay import PrioritizedReplayBuffer, PrioritizedReplayBufferSamples
from sb3_ext.replay.logs import LogBuffer
from sb3_ext.replay.normalization import StagedNormalizer
from sb3_ext.replay.sampler import joined
from sb3_ext.replay.sequences import Sequences, sequence_errors

#: The logger's keys for the sampler's summary, which uniform replay lacks.
PRIORITY_KEYS = ("train/priority_mean", "train/priority_max")


class RandomInput(NamedTuple):
    """Numbers that are drawn anew for each update: standard normal ones, or uniform ones in [0, 1)."""

    kind: Literal["normal", "uniform"]
    shape: tuple[int, ...]


class Objective(NamedTuple):
    """What an agent minimises.

    ``loss(batch, discounts, inputs)`` returns each sample's loss, error and predicted value, all (batch,).
    ``discounts`` is (batch, 1) and zero after a termination. ``inputs`` has a tensor for each name in ``randoms``, and
    with logs in the batch ``"caution"``: (batch,), from 0 to 1 for a logged sample and 0 for any other.

    :param rows_per_sample: how many rows the network's layers get for each sample
    :param after_step: tensor code that follows the optimizer's step, and takes that update's averaging rate
    """

    loss: Callable[..., tuple[Tensor, Tensor, Tensor]]
    randoms: Mapping[str, RandomInput]
    rows_per_sample: int = 1
    after_step: Callable[[Tensor], None] | None = None


class Source(NamedTuple):
    """A buffer, and how many samples of each batch come from it. With ``sequences``, each sample is one of them."""

    buffer: Any
    size: int
    sequences: Sequences | None = None

    @property
    def n_steps(self) -> int:
        return self.size * (self.sequences.length if self.sequences else 1)

    def draw(self, uniforms: Tensor, normalizer: StagedNormalizer | None) -> PrioritizedReplayBufferSamples:
        sampler = self.buffer.sampler
        draw = sampler.draw if self.sequences is None else partial(self.sequences.draw, sampler)
        return draw(uniforms, self.buffer.n_steps, normalizer)


def weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    """meanᵢ wᵢ Lᵢ, for (batch,) losses and (batch, 1) importance weights."""
    return (losses * weights.squeeze(1)).mean()


class ReplayUpdate:
    """Runs gradient steps on the runner's path.

    Our buffers, when they lie beside the network, are sampled inside the step. Any other buffer, and one whose
    sampling or normalisation a subclass has changed, is sampled on the host, and the step reads that batch.

    :param sources: the agent's own experience, its logs, or both
    :param parameters: all the weights that the objective reads
    """

    def __init__(
        self,
        objective: Objective,
        optimizer_step: EagerStep,
        sources: Sequence[Source],
        normalizer: VecNormalize | None,
        runner: Runner,
        parameters: Sequence[Tensor],
    ) -> None:
        self._objective, self._sources, self._normalizer = objective, sources, normalizer
        self._runner, self._parameters = runner, parameters
        self._optimizer_step = optimizer_step
        self._device = device = parameters[0].device
        self._buffers, self._sizes = [each.buffer for each in sources], [each.n_steps for each in sources]
        self._scalars = Staged.zeros(3, device)
        self._randoms = {name: Staged.zeros(shape, device) for name, (_, shape) in objective.randoms.items()}
        is_logged = np.repeat([isinstance(buffer, LogBuffer) for buffer in self._buffers], self._sizes)
        self._is_logged = th.tensor(is_logged, dtype=th.float32, device=device) if is_logged.any() else None
        self._step: Callable[[], Tensor] | None = None
        n_rows = sum(self._sizes) * objective.rows_per_sample
        self._threads = OneThread() if is_small(parameters, n_rows) else nullcontext()

        self._prioritized = isinstance(first := sources[0].buffer, PrioritizedReplayBuffer) and first.mode != "uniform"
        self._scaling, self._picks = None, []
        is_plain = normalizer is None or not overrides(normalizer, VecNormalize, *StagedNormalizer.METHODS)
        if is_plain and all(samples_as_built(buffer) and buffer.is_beside(device) for buffer in self._buffers):
            self._scaling = None if normalizer is None else StagedNormalizer(normalizer, device)
            for buffer, size, _ in sources:
                buffer.note_updates()
                self._picks.append(Staged.zeros((buffer.sampler.priorities.n_uniforms, size), device))
        #: The logger's key for each figure that ``run`` returns, once it has run.
        self.keys: tuple[str, ...] = ()
        self._batches: list[PrioritizedReplayBufferSamples] = []
        self._errors = th.zeros(sum(self._sizes), device=device)
        # glibc hands freed blocks of a few megabytes back to the system, so a batch of images would fault in every
        # page anew at each step. Once it has seen a block this large freed, it keeps them (see mallopt(3)).
        np.empty(31 * 2**20, np.uint8)

    def run(
        self, rates: list[float], gamma: float, caution: float, max_grad_norm: float | None, rng: np.random.Generator
    ) -> Tensor:
        """Take a gradient step for each averaging rate. Returns the sum of each figure in ``keys``, on the device."""
        total: Any = None
        with self._threads:
            for rate in rates:
                with OneUpload():
                    if total is None:
                        self._optimizer_step.prepare(max_grad_norm)
                        if self._scaling is not None:
                            self._scaling.push()
                    self._scalars.set((gamma, rate, caution))
                    self._draw_inputs(rng)
                figures = self._run_on_device() if self._picks else self._run_on_host_batches(rng)
                total = figures if total is None else total + figures
        return total

    def _draw_inputs(self, rng: np.random.Generator) -> None:
        for name, staged in self._randoms.items():
            draw = rng.standard_normal if self._objective.randoms[name].kind == "normal" else rng.random
            draw(dtype=np.float32, out=staged.host)
            staged.push()
        for buffer, size, picks in zip(self._buffers, self._sizes, self._picks, strict=False):
            rng.random(dtype=np.float32, out=picks.host)
            picks.push()
            buffer.prepare().n_changes += size

    def _run_on_device(self) -> Tensor:
        if self._step is None:
            self._step = self._runner.accelerate(self._sample_and_learn, self._parameters)
        return self._step()

    def _sample_and_learn(self) -> Tensor:
        buffers = self._buffers
        batches = [
            each.draw(picks.tensor, self._scaling) for each, picks in zip(self._sources, self._picks, strict=True)
        ]
        errors, statistics = self._learn(batches)
        with no_autograd():
            if self._prioritized:
                for buffer, batch, own in zip(buffers, batches, errors.split(self._sizes), strict=True):
                    buffer.sampler.update(batch.indices, own)
            return th.stack([*statistics, *buffers[0].sampler.summary()])

    def _learn(self, batches: list[PrioritizedReplayBufferSamples]) -> tuple[Tensor, list[Tensor]]:
        gamma, rate, caution = self._scalars.tensor.unbind()
        # Each batch carries its whole discount from here on, since one may have windows and another not.
        batch = joined(
            [b._replace(discounts=(1 - b.dones) * (gamma if b.discounts is None else b.discounts)) for b in batches]
        )
        inputs = {name: staged.tensor for name, staged in self._randoms.items()}
        if self._is_logged is not None:
            inputs["caution"] = caution * self._is_logged
        with th.enable_grad():
            losses, errors, values = self._objective.loss(batch, batch.discounts, inputs)
            loss = weighted_mean(losses, batch.weights)
            self._optimizer_step.minimize(loss)
        if self._objective.after_step:
            with th.no_grad():
                self._objective.after_step(rate)
        if self._prioritized and (sequences := self._sources[0].sequences):
            errors = sequence_errors(errors, batch.weights, sequences.length)
        if self._prioritized and not errors.is_cpu:
            # An item drawn twice may have two errors, and which of two writes wins on a GPU varies.
            indices = batch.indices.to(errors.device)
            errors = th.where(indices.unsqueeze(1) == indices, errors, 0.0).amax(dim=1)
        figures = {"train/loss": loss.detach(), "train/mean_q": values.mean()}
        self.keys = (*figures, *(PRIORITY_KEYS if self._prioritized else ()))
        return errors, list(figures.values())

    def _run_on_host_batches(self, rng: np.random.Generator) -> Tensor:
        batches = [self._sample_on_host(source, rng) for source in self._sources]
        if self._runner.plan.path == "eager":
            self._batches = batches
        elif not self._batches:
            self._batches = [batch.mapped(th.clone) for batch in batches]
        else:
            for fixed, fresh in zip(chain(*self._batches), chain(*batches), strict=True):
                for to, source in () if fixed is None else zip(parts_of(fixed), parts_of(fresh), strict=True):
                    to.copy_(source)
        if self._step is None:
            self._step = self._runner.accelerate(self._learn_from_fixed_batches, self._parameters)
        statistics = self._step()
        if not self._prioritized:
            return statistics
        if statistics[0].isfinite():
            for buffer, batch, own in zip(self._buffers, batches, self._errors.split(self._sizes), strict=True):
                buffer.update_priorities(batch.indices, own)
        return th.cat([statistics, th.stack(self._sources[0].buffer.sampler.summary()).to(self._device)])

    def _learn_from_fixed_batches(self) -> Tensor:
        errors, statistics = self._learn(self._batches)
        self._errors.copy_(errors)
        return th.stack(statistics)

    def _sample_on_host(self, source: Source, rng: np.random.Generator) -> PrioritizedReplayBufferSamples:
        buffer, size, sequences = source
        if samples_as_built(buffer):
            return buffer.sample(size, self._normalizer, rng, sequences)
        if sequences is not None:
            raise ValueError(
                f"recurrent (True) cannot apply with {type(buffer).__name__}, whose own sample or update_priorities "
                "knows nothing of sequences; leave replay_buffer_class unset"
            )
        batch = buffer.sample(size, env=self._normalizer)
        if isinstance(buffer, PrioritizedReplayBuffer):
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


def samples_as_built(buffer: Any) -> bool:
    """Whether an update runs none but our own code on this buffer."""
    is_ours = isinstance(buffer, PrioritizedReplayBuffer)
    return is_ours and not overrides(buffer, PrioritizedReplayBuffer, "sample", "update_priorities")
