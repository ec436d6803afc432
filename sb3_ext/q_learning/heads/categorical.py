"""Probabilities on evenly spaced atoms: C51's head, with a support that can find itself."""

import math
import warnings
from typing import Any, ClassVar

import torch as th
from torch import Tensor

from sb3_ext.acceleration import capture_safe
from sb3_ext.arguments import require_integer, require_number
from sb3_ext.distributions.categorical import central_range, cross_entropy, project
from sb3_ext.distributions.discrete import Distribution
from sb3_ext.q_learning.heads.base import Head

# A moving support covers all of each target but these tails, and a margin of this share of their range.
TAIL, MARGIN = 0.05, 0.25
# So many reviews in a row must find targets outside a fixed support before the user is told.
REVIEWS_BEFORE_WARNING = 3


def covering(low: float, high: float) -> tuple[float, float]:
    """[low, high] with a margin. The floors keep the atoms apart when every target is the same."""
    margin = MARGIN * max(high - low, 0.1 * max(abs(low), abs(high)), 1e-6)
    return low - margin, high + margin


def moved_support(support: tuple[float, float], seen: tuple[float, float]) -> tuple[float, float]:
    """Grow on each side that the targets pass; shrink if they fill less than a quarter; otherwise stay."""
    low, high = covering(*seen)
    if max(seen[1] - seen[0], (high - low) / (1 + 2 * MARGIN)) < (support[1] - support[0]) / 4:
        return low, high
    return low if seen[0] < support[0] else support[0], high if seen[1] > support[1] else support[1]


@capture_safe
class CategoricalHead(Head):
    """The loss is the cross-entropy with the projected target. The error is the KL divergence.

    Without bounds the support moves. The online atoms are stretched just after a target copy, which keeps the
    greedy action. The target network still has the old atoms, so its targets stay right while the online
    probabilities are fitted anew.
    """

    arguments: ClassVar[dict[str, Any]] = {"n_atoms": 51, "v_min": None, "v_max": None}
    is_linear = False

    atoms: Tensor
    #: The lowest and highest target since the last review.
    seen: Tensor
    started: Tensor

    def __init__(self, n_atoms: int = 51, v_min: float | None = None, v_max: float | None = None) -> None:
        super().__init__()
        require_integer("n_atoms", n_atoms, minimum=2)
        self.moves = v_min is None and v_max is None
        if v_min is not None and v_max is not None:
            require_number("v_min", v_min)
            require_number("v_max", v_max)
        if not self.moves and (v_min is None or v_max is None or v_min >= v_max):
            raise ValueError(
                f"v_min ({v_min}) must be below v_max ({v_max}); leave both unset to let the agent find its support"
            )
        self.n_outputs = n_atoms
        self.register_buffer(
            "atoms", th.linspace(-1 if v_min is None else v_min, 1 if v_max is None else v_max, n_atoms)
        )
        self.register_buffer("seen", th.tensor([math.inf, -math.inf]))
        self.register_buffer("started", th.zeros(()))
        self._reviews_cut_off = 0

    @property
    def support(self) -> tuple[float, float]:
        return self.atoms[0].item(), self.atoms[-1].item()

    def _set_support(self, low: float, high: float) -> None:
        self.atoms.copy_(th.linspace(low, high, self.n_outputs))

    def distribution(self, outputs: Tensor) -> Distribution:
        return Distribution(self.atoms.expand(outputs.shape), outputs.softmax(dim=-1))

    def loss(
        self, outputs: Tensor, target: Distribution, fractions: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, Tensor]:
        # A fixed support is judged by the means, since an untrained network's tails pass any bounds.
        low, high = central_range(target.values, target.masses(), TAIL) if self.moves else target.mean().aminmax()
        self.seen.copy_(th.stack([th.minimum(self.seen[0], low), th.maximum(self.seen[1], high)]))
        return cross_entropy(outputs, project(target.values, target.masses(), self.atoms))

    def start(self, lowest_reward: float, highest_reward: float) -> None:
        if self.moves and not self.started:
            self._set_support(*covering(min(lowest_reward, 0.0), max(highest_reward, 0.0)))
            self.started.fill_(1)

    def tracked(self) -> list[Tensor]:
        return [self.atoms]

    def review(self) -> None:
        low, high = self.seen.tolist()
        self.seen.copy_(th.tensor([math.inf, -math.inf]))
        if not math.isfinite(high - low):
            return
        if self.moves:
            self._set_support(*moved_support(self.support, (low, high)))
            return
        v_min, v_max = self.support
        slack = 1e-4 * (v_max - v_min)
        self._reviews_cut_off = self._reviews_cut_off + 1 if low < v_min - slack or high > v_max + slack else 0
        if self._reviews_cut_off == REVIEWS_BEFORE_WARNING:
            warnings.warn(
                f"v_min={v_min:g} and v_max={v_max:g} keep cutting off the targets, so the Q-values are biased; "
                "widen them, or leave both unset to let the agent find its support",
                stacklevel=2,
            )

    def statistics(self) -> dict[str, float]:
        return dict(zip(("v_min", "v_max"), self.support, strict=True))
