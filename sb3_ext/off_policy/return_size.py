"""How large a task's returns get, read off the replay."""

from typing import Any

import numpy as np


class ReturnSize:
    """The largest |Σₖ γᵏ rₜ₋ₖ| so far: summed backwards, it is known at once and is about as large as a return."""

    def __init__(self, largest: float = 0.0) -> None:
        self.sums, self.largest, self.pos = np.zeros(0), largest, 0

    def read(self, buffer: Any, normalizer: Any, gamma: float) -> None:
        """Take in the rows added since the last call."""
        if len(self.sums) != buffer.n_envs:
            self.sums = np.zeros(buffer.n_envs)
        for row in range(self.pos if self.pos <= buffer.pos else self.pos - buffer.buffer_size, buffer.pos):
            self.sums = gamma * self.sums + buffer._normalize_reward(buffer.rewards[row], normalizer)
            self.largest = max(self.largest, *map(abs, self.sums.tolist()))
            self.sums[buffer.dones[row] > buffer.timeouts[row]] = 0.0
        self.pos = buffer.pos
