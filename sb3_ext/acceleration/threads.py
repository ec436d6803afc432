"""Keeps small networks on one thread."""

from collections.abc import Sequence

import torch as th

# Below this many multiplications, sharing a matrix product among threads takes longer than the product.
_SMALL_PRODUCT = 2**22
# Many outputs, such as quantiles, mean a loss that is worth sharing too.
_MANY_OUTPUTS = 2**8


def is_small(parameters: Sequence[th.Tensor], n_rows: int) -> bool:
    """Whether a network on the CPU is all small matrix products, for a batch of ``n_rows``."""
    if not all(part.is_cpu and part.dim() <= 2 and part.numel() * n_rows < _SMALL_PRODUCT for part in parameters):
        return False
    last = next((part for part in reversed(parameters) if part.dim() == 2), parameters[-1])
    return len(last) < _MANY_OUTPUTS


class OneThread:
    """A context in which torch uses one thread."""

    def __enter__(self) -> None:
        self._before = th.get_num_threads()
        if self._before > 1:
            th.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        if self._before > 1:
            th.set_num_threads(self._before)
