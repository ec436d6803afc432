"""A wide sum tree, drawn from and updated with a few batched operations."""

import math

import numpy as np
import torch as th
from torch import Tensor

MAX_FAN_OUT = 100


class SumTree:
    """Draws index i with probability pᵢ / Σp, in time that grows with log N.

    Parents are recomputed from their children, never adjusted by differences, so sums cannot drift and float32
    is enough. ``levels[0]`` holds the leaves. A level has one row for each entry of the level above it.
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
        self.levels = [th.from_numpy(np.zeros((n, self.fan_out), np.float32)) for n in rows]

    @property
    def leaves(self) -> Tensor:
        return self.levels[0].view(-1)

    def total(self) -> Tensor:
        return self.levels[-1].sum()

    def set(self, indices: Tensor, values: Tensor) -> None:
        """Set leaves. An index may occur more than once."""
        self.leaves.index_put_((indices,), values)
        for children, parents in zip(self.levels, self.levels[1:], strict=False):
            indices = indices // self.fan_out
            parents.view(-1).index_put_((indices,), children.index_select(0, indices).sum(dim=1))

    def recompute(self, start: int, stop: int) -> None:
        """Bring the sums up to date after a write to ``leaves[start:stop]``."""
        for children, parents in zip(self.levels, self.levels[1:], strict=False):
            start, stop = start // self.fan_out, math.ceil(stop / self.fan_out)
            th.sum(children[start:stop], dim=1, out=parents.view(-1)[start:stop])

    def draw(self, uniforms: Tensor) -> Tensor:
        """Walk down from the root. Each level has its own random number, since one float32 has too few bits for all.

        :param uniforms: (at least depth, batch), in [0, 1]
        :return: (batch,) indices of leaves above zero
        """
        # The first child whose running sum reaches a share above zero cannot be an empty one.
        shares = uniforms.clamp(min=2.0**-25).unsqueeze(2).unbind()
        sums = self.levels[-1].cumsum(dim=1)
        indices = (sums < shares[0] * sums[:, -1:]).sum(dim=1)
        for level, share in zip(self.levels[-2::-1], shares[1:], strict=False):
            # A GPU's parallel sums may round one step past the last child.
            sums = level.index_select(0, indices.clamp(max=len(level) - 1)).cumsum(dim=1)
            indices = (sums < share * sums[:, -1:]).sum(dim=1).add(indices, alpha=self.fan_out)
        return indices
