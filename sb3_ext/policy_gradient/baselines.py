"""The baselines B. To add one, subclass ``Baseline`` and list it in ``BASELINES``."""

from collections import defaultdict
from functools import partial
from itertools import cycle, islice
from typing import ClassVar, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import explained_variance

from sb3_ext.arguments import require_number
from sb3_ext.policy_gradient.losses import baseline_loss
from sb3_ext.policy_gradient.rollout import Rollout
from sb3_ext.policy_gradient.value_head import ValueHead

#: Roughly how many of the latest episodes a ``RunningMean`` stands for.
MEMORY_IN_EPISODES = 20

DEFAULT_VF_COEF = 0.5
DEFAULT_VF_STEPS = 5
# The value network's steps share out the rollout, as long as each gets this many env steps.
_MIN_VF_BATCH = 200


class RunningMean:
    """Σ w x / Σ w over past rollouts, in which older episodes fade. It is 0 until it has seen some weight."""

    def __init__(self, total: float = 0.0, weight: float = 0.0) -> None:
        self.total, self.weight = total, weight

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight > 0 else 0.0

    def update(self, values: np.ndarray, n_episodes: int, weights: np.ndarray | None = None) -> None:
        """Take in (n,) values, with (n,) weights or equal ones, that come from ``n_episodes`` episodes."""
        weights = np.ones(len(values)) if weights is None else weights.astype(np.float64)
        kept = (1 - 1 / MEMORY_IN_EPISODES) ** n_episodes
        self.total, self.weight = kept * self.total + float(weights @ values), kept * self.weight + float(weights.sum())


class BaselineSettings(NamedTuple):
    """The arguments of ``REINFORCE`` that a baseline may read."""

    baseline: str | float
    returns: str
    optimal_baseline: bool
    vf_coef: float | None
    vf_steps: int | None


class Baseline:
    """What is subtracted from the returns. It is fitted after use, since one fitted to its own episode is biased.

    An instance serves one call. What it learns belongs in ``means`` or in the policy's weights, which are saved.

    :param settings: the agent's, as they are now
    :param means: running means by name, each made on first use
    """

    #: Those of ``vf_coef``, ``vf_steps``, ``optimal_baseline`` and ``normalize_advantage`` that apply. The last
    #: does not with a constant, which centring the advantages would cancel.
    arguments: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: BaselineSettings, means: defaultdict[str, RunningMean]) -> None:
        self.settings, self.means = settings, means

    def constant(self) -> float:
        """B, if it is the same at every step."""
        return 0.0

    def values(self, rollout: Rollout) -> np.ndarray:
        """B at each step, (steps,). It must depend neither on that step's action nor on what follows it."""
        return np.full(rollout.buffer.size(), self.constant(), dtype=np.float32)

    def final_values(self, rollout: Rollout) -> np.ndarray:
        """(steps,): V(s_T) where an episode was cut short, if B is a value function; zero elsewhere."""
        return np.zeros(rollout.buffer.size())

    def optimal_weights(self, rollout: Rollout) -> np.ndarray:
        """The weights that make ``fit`` find the B of least variance: ‖∇log π‖² at each step."""
        return rollout.squared_score_norms(np.ones(rollout.buffer.size(), dtype=int))

    def fit(self, rollout: Rollout, weights: np.ndarray | None) -> dict[str, float]:
        """Learn from ``rollout.buffer.returns``, after the policy's step.

        :param rollout: the one that ``values`` was asked about
        :param weights: ``optimal_weights`` from before that step, or None without ``optimal_baseline``
        :return: what to log under ``train/``
        """
        return {}


class NoBaseline(Baseline):
    """B = 0."""

    arguments = ("normalize_advantage",)


class GivenBaseline(Baseline):
    """B is the number that was passed as ``baseline``."""

    def constant(self) -> float:
        return float(self.settings.baseline)


class ConstantBaseline(Baseline):
    """B = Σ w G / Σ w over recent rollouts. With ``returns="trajectory"`` each trajectory is one sample."""

    arguments = ("optimal_baseline",)

    def constant(self) -> float:
        return self.means["constant_baseline"].value

    def optimal_weights(self, rollout: Rollout) -> np.ndarray:
        if self.settings.returns == "trajectory":
            return rollout.squared_score_norms(rollout.buffer.trajectory_lengths)
        return super().optimal_weights(rollout)

    def fit(self, rollout: Rollout, weights: np.ndarray | None) -> dict[str, float]:
        buffer = rollout.buffer
        returns = buffer.returns[buffer.ends] if self.settings.returns == "trajectory" else buffer.returns
        self.means["constant_baseline"].update(returns, len(buffer.trajectory_lengths), weights)
        return {"baseline": self.constant()}


class ValueBaseline(Baseline):
    """B(s) is the policy's value network, regressed on the returns."""

    arguments = ("vf_coef", "vf_steps", "optimal_baseline", "normalize_advantage")

    def values(self, rollout: Rollout) -> np.ndarray:
        return rollout.values(rollout.buffer.observations)

    def final_values(self, rollout: Rollout) -> np.ndarray:
        values = super().final_values(rollout)
        if not self.settings.optimal_baseline:
            rows, observations = rollout.buffer.final_observations()
            if observations is not None:
                values[rows] = rollout.values(observations)
        return values

    def fit(self, rollout: Rollout, weights: np.ndarray | None) -> dict[str, float]:
        buffer, policy, vf_coef = rollout.buffer, rollout.policy, self.settings.vf_coef
        relative = self._relative(weights, rollout)
        head = policy.value_net
        scale = head.rescale(buffer.returns, buffer.values) if isinstance(head, ValueHead) else 1.0
        coefficient = (DEFAULT_VF_COEF if vf_coef is None else vf_coef) / scale**2

        def loss(batch: np.ndarray, piece: slice) -> th.Tensor:
            rows = batch[piece]
            values = policy.predict_values(buffer.tensors(buffer.observations, rows)).flatten()
            errors = baseline_loss(values, buffer.tensors(buffer.returns, rows), buffer.tensors(relative, rows))
            return coefficient / len(batch) * errors.sum()

        for batch in self._batches(buffer.size(), rollout.rng):
            rollout.descend(partial(loss, batch), len(batch))
        return {
            "value_loss": float(np.mean(relative * (buffer.returns - buffer.values) ** 2)),
            "explained_variance": explained_variance(buffer.values, buffer.returns),
        }

    def _relative(self, weights: np.ndarray | None, rollout: Rollout) -> np.ndarray:
        """The weights over their running mean. This rollout's own mean would erase them in a rollout of one step."""
        if weights is None:
            return np.ones(rollout.buffer.size(), dtype=np.float32)
        mean = self.means["score_weight"]
        mean.update(weights, len(rollout.buffer.trajectory_lengths))
        return weights / (mean.value or 1.0)

    def _batches(self, n_rows: int, rng: np.random.Generator) -> list[np.ndarray]:
        """The rows of each gradient step."""
        n_steps = self.settings.vf_steps or DEFAULT_VF_STEPS
        n_batches = min(n_steps, n_rows // _MIN_VF_BATCH)
        batches = np.array_split(rng.permutation(n_rows), n_batches) if n_batches > 1 else [np.arange(n_rows)]
        return list(islice(cycle(batches), n_steps))


BASELINES: dict[str, type[Baseline]] = {"value": ValueBaseline, "constant": ConstantBaseline, "none": NoBaseline}


def baseline_class(baseline: str | float) -> type[Baseline]:
    """The class that REINFORCE's ``baseline`` argument stands for."""
    if baseline is not None and not isinstance(baseline, str):
        require_number("baseline", baseline)
        return GivenBaseline
    if baseline not in BASELINES:
        raise ValueError(f"baseline ({baseline!r}) must be {', '.join(map(repr, BASELINES))} or a number")
    return BASELINES[baseline]
