"""The three ways to pick transitions (Schaul et al. 2016): uniformly, in proportion to the error, or by its rank."""

import math

import numpy as np
import torch as th
from torch import Tensor

from sb3_ext.acceleration import no_autograd
from sb3_ext.replay.tree import SumTree

# With eps=0 every error may be 0, and a tree of zeros cannot be drawn from.
SMALLEST_PRIORITY = 1e-20


class Uniform:
    """Every stored item is as likely as any other. Also the interface of the prioritized modes.

    Methods that take tensors have fixed shapes and never visit the host, so they can be captured.
    """

    n_uniforms = 2

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def tensors(self) -> list[Tensor]:
        """All the state. Flattened, each tensor is zero past its first ``size`` entries."""
        return []

    def adopt(self, tensors: list[Tensor]) -> None:
        """Take over tensors like those of ``tensors()``, perhaps on another device."""

    def draw(self, uniforms: Tensor, size: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        """Return indices and importance weights, both (batch,).

        :param uniforms: (n_uniforms, batch), in [0, 1)
        :param size: the number of items stored
        """
        # A float32 has 24 random bits, too few to be fair to millions of items.
        high, low = (uniforms * 2**24).long().unbind()
        return low.add(high, alpha=2**24) % size, th.ones_like(uniforms[0])

    def update(self, indices: Tensor, errors: Tensor, alpha: Tensor, eps: Tensor) -> None:
        """Give items the priority of their new errors, which are finite and not negative."""

    def admit(self, start: int, stop: int) -> None:
        """Give the new items in a range the largest priority so far."""

    def is_stale(self, size: int, n_changes: int) -> bool:
        """Whether ``refresh`` is due, after so many items were added or updated."""
        return False

    def refresh(self, size: int, alpha: float) -> None:
        """Host-side upkeep, between steps."""

    def convert(self, size: int, old: tuple[float, float], new: tuple[float, float]) -> None:
        """Give every item the priority that its error has under another (α, ε)."""

    def summary(self, size: Tensor) -> list[Tensor]:
        """The mean priority and the largest so far, if there are priorities."""
        return []


class Proportional(Uniform):
    """P(i) ∝ (|δᵢ| + ε)^α, with weights (N·P(i))^−β divided by the batch's largest."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.tree = SumTree(capacity)
        self.largest = th.ones(1)
        self.n_uniforms = self.tree.depth

    def tensors(self) -> list[Tensor]:
        return [self.largest, *self.tree.levels]

    def adopt(self, tensors: list[Tensor]) -> None:
        self.largest, *levels = tensors
        self.tree.adopt(levels)

    def draw(self, uniforms: Tensor, size: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        with no_autograd():
            drawn = self.tree.draw(uniforms)
        indices = th.minimum(drawn, size - 1)
        priorities = self.tree.leaves.index_select(0, indices)
        return indices, (priorities.min() / priorities) ** beta

    def update(self, indices: Tensor, errors: Tensor, alpha: Tensor, eps: Tensor) -> None:
        priorities = ((errors + eps) ** alpha).clamp(min=SMALLEST_PRIORITY)
        self.tree.set(indices, priorities)
        self.largest.clamp_(min=priorities.max())

    def admit(self, start: int, stop: int) -> None:
        self.tree.fill(start, stop, self.largest)

    def convert(self, size: int, old: tuple[float, float], new: tuple[float, float]) -> None:
        # With α = 0 the errors were not kept. Every priority is then 1, which makes all items new.
        if old[0]:
            for priorities in (self.tree.leaves[:size], self.largest):
                errors = (priorities.cpu().double() ** (1 / old[0]) - old[1]).clamp(min=0)
                priorities.copy_(((errors + new[1]) ** new[0]).clamp(min=SMALLEST_PRIORITY).float())
            self.tree.recompute(0, size)

    def summary(self, size: Tensor) -> list[Tensor]:
        return [self.tree.total() / size, self.largest[0]]


class RankBased(Proportional):
    """P(i) ∝ (1 / rank)^α, where rank 1 has the largest error and new items come first.

    The errors are sorted once a quarter as many changes as there are items have built up. Until the next sort an
    updated item takes the rank that its error would have had in the last one, found by bisection.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.errors = th.from_numpy(np.zeros(capacity, np.float32))
        # Negated, so that the zeros past the last item keep the whole array in ascending order.
        self.sorted_errors = th.from_numpy(np.zeros(capacity, np.float32))

    def tensors(self) -> list[Tensor]:
        return [self.errors, self.sorted_errors, *super().tensors()]

    def adopt(self, tensors: list[Tensor]) -> None:
        self.errors, self.sorted_errors, *rest = tensors
        super().adopt(rest)

    def update(self, indices: Tensor, errors: Tensor, alpha: Tensor, eps: Tensor) -> None:
        self.errors.index_put_((indices,), errors)
        ranks = th.searchsorted(self.sorted_errors, -errors) + 1
        self.tree.set(indices, (ranks.float() ** -alpha).clamp(min=SMALLEST_PRIORITY))

    def admit(self, start: int, stop: int) -> None:
        self.errors[start:stop].fill_(math.inf)
        super().admit(start, stop)

    def is_stale(self, size: int, n_changes: int) -> bool:
        return 4 * n_changes >= size

    def refresh(self, size: int, alpha: float) -> None:
        self.sorted_errors[:size], order = (-self.errors[:size]).sort(stable=True)
        ranks = th.arange(1, size + 1, dtype=th.float32, device=order.device)
        self.tree.leaves[order] = (ranks**-alpha).clamp(min=SMALLEST_PRIORITY)
        self.tree.recompute(0, size)

    def convert(self, size: int, old: tuple[float, float], new: tuple[float, float]) -> None:
        self.refresh(size, new[0])


PRIORITY_MODES: dict[str, type[Uniform]] = {"proportional": Proportional, "rank": RankBased, "uniform": Uniform}
