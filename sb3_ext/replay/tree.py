"""A wide sum tree, drawn from and updated with a few batched operations."""

import math
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

MAX_FAN_OUT = 100


class SumTree:
    """Draws index i with probability pᵢ / Σp, in time that grows with log N.

    Parents are recomputed from their children, never adjusted by differences, so sums cannot drift and float32
    is enough. ``levels[0]`` holds the leaves. A level has ``fan_out`` entries for each in the level above.
    """

    def __init__(self, capacity: int) -> None:
        self.depth = 1
        while MAX_FAN_OUT**self.depth < capacity:
            self.depth += 1
        self.fan_out = max(round(capacity ** (1 / self.depth)), 2)
        while self.fan_out**self.depth < capacity:
            self.fan_out += 1
        rows = [math.ceil(capacity / self.fan_out ** (height + 1)) for height in range(self.depth)]
        # NumPy's zeros take no memory until they are written.
        self.adopt([th.from_numpy(np.zeros(n * self.fan_out, np.float32)) for n in rows])

    def adopt(self, levels: list[Tensor]) -> None:
        self.levels, self.leaves = levels, levels[0]
        # For the few numbers that ``fill`` usually touches, NumPy's calls are several times cheaper than torch's.
        self._arrays: list[Any] = [level.numpy() if level.is_cpu else level for level in levels]

    def _rows(self, level: Tensor, rows: Tensor) -> Tensor:
        return level.view(-1, self.fan_out).index_select(0, rows)

    def total(self) -> Tensor:
        return self.levels[-1].sum()

    def set(self, indices: Tensor, values: Tensor) -> None:
        """Set leaves. An index may occur more than once."""
        self.leaves.index_put_((indices,), values)
        for children, parents in zip(self.levels, self.levels[1:], strict=False):
            indices = indices // self.fan_out
            parents.index_put_((indices,), self._rows(children, indices).sum(dim=1))

    def fill(self, start: int, stop: int, value: Tensor) -> None:
        """Set ``leaves[start:stop]``. Unlike ``set`` and ``draw``, this cannot be captured."""
        self._arrays[0][start:stop] = value.item() if value.is_cpu else value
        self.recompute(start, stop)

    def recompute(self, start: int, stop: int) -> None:
        """Bring the sums up to date after a write to ``leaves[start:stop]``."""
        for children, parents in zip(self._arrays, self._arrays[1:], strict=False):
            start, stop = start // self.fan_out, math.ceil(stop / self.fan_out)
            parents[start:stop] = children.reshape(-1, self.fan_out)[start:stop].sum(1)

    def draw(self, uniforms: Tensor) -> Tensor:
        """Walk down from the root. Each level has its own random number, since one float32 has too few bits for all.

        :param uniforms: (at least depth, batch), in [0, 1]
        :return: (batch,) indices of leaves above zero
        """
        # The first child whose running sum reaches a share above zero cannot be an empty one.
        shares = uniforms.clamp(min=2.0**-25).unsqueeze(2).unbind()
        sums = self.levels[-1].cumsum(dim=0)
        indices = th.searchsorted(sums, shares[0] * sums[-1])
        for level, share in zip(self.levels[-2::-1], shares[1:], strict=False):
            rows = indices.view(-1)
            if not level.is_cpu:
                # A GPU's parallel sums may round one step past the last child.
                rows = rows.clamp(max=level.shape[0] // self.fan_out - 1)
            sums = self._rows(level, rows).cumsum(dim=1)
            indices = th.searchsorted(sums, share * sums[:, -1:]).add(indices, alpha=self.fan_out)
        return indices.view(-1)
