"""Arrays that the host writes and a tensor function reads."""

from types import EllipsisType

import numpy as np
import torch as th

SHARES_HOST_MEMORY = {"cpu"}


def device_dtype(dtype: th.dtype, device: th.device) -> th.dtype:
    """Accelerators get float32 in place of float64, which MPS lacks."""
    return th.float32 if dtype == th.float64 and device.type != "cpu" else dtype


def upload(values: th.Tensor, device: th.device) -> th.Tensor:
    """Copy a host tensor to ``device`` without waiting for queued work. ``values`` may be overwritten at once."""
    values = values.to(device_dtype(values.dtype, device))
    if device.type == "cuda":
        # The pinned copy belongs to torch's host allocator, which keeps it until the transfer is over.
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


class Staged:
    """A NumPy array ``host`` and its twin ``tensor`` on a device. On a CPU the two share their memory."""

    def __init__(self, host: np.ndarray, device: th.device) -> None:
        self.host = host
        self._source = th.from_numpy(host)
        self.is_shared = device.type in SHARES_HOST_MEMORY
        self.tensor = self._source
        if not self.is_shared:
            self.tensor = th.zeros(host.shape, dtype=device_dtype(self._source.dtype, device), device=device)

    @classmethod
    def zeros(
        cls, shape: int | tuple[int, ...], device: th.device, dtype: np.typing.DTypeLike = np.float32
    ) -> "Staged":
        return cls(np.zeros(shape, dtype), device)

    def push(self, rows: slice | EllipsisType = ...) -> None:
        """Make what was written to ``host[rows]`` visible in ``tensor``."""
        if not self.is_shared:
            self.tensor[rows].copy_(upload(self._source[rows], self.tensor.device))

    def set(self, values: np.typing.ArrayLike) -> None:
        self.host[...] = values
        if not self.is_shared:
            self.push()
