"""Arrays that the host writes and a tensor function reads."""

from collections.abc import Sequence
from contextvars import ContextVar
from itertools import accumulate
from types import EllipsisType

import numpy as np
import torch as th

SHARES_HOST_MEMORY = {"cpu"}
# torch never gives pinned memory back, so more than this is copied from where it lies.
_LARGEST_PINNED = 2**25
_ALIGNMENT = 16
_WAITING: ContextVar[list[tuple[th.Tensor, np.ndarray]] | None] = ContextVar("waiting", default=None)


def device_dtype(dtype: th.dtype, device: th.device) -> th.dtype:
    """Accelerators get float32 in place of float64, which MPS lacks."""
    return th.float32 if dtype == th.float64 and device.type != "cpu" else dtype


def upload_together(tensors: Sequence[th.Tensor], device: th.device) -> list[th.Tensor]:
    """Copy host tensors to ``device``: to a GPU in one transfer, which does not wait for queued work.

    They may be overwritten at once.
    """
    tensors = [tensor.to(device_dtype(tensor.dtype, device)) for tensor in tensors]
    *starts, size = accumulate((tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors), initial=0)
    if device.type != "cuda" or not 0 < size <= _LARGEST_PINNED:
        return [tensor.to(device) for tensor in tensors]
    # torch's host allocator keeps this block until the transfer is over.
    block = th.empty(size, dtype=th.uint8, pin_memory=True)
    memory = block.numpy()
    for tensor, start in zip(tensors, starts, strict=True):
        # torch's own copy would start threads, which then take the cores from the envs.
        array = tensor.numpy()
        np.ndarray(array.shape, array.dtype, memory, start)[...] = array
    sent = block.to(device, non_blocking=True)
    return [
        sent[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, start in zip(tensors, starts, strict=True)
    ]


def upload(values: th.Tensor, device: th.device) -> th.Tensor:
    """``upload_together`` for one tensor."""
    return upload_together([values], device)[0]


def _write(writes: list[tuple[th.Tensor, np.ndarray]]) -> None:
    sent = upload_together([th.from_numpy(array) for _, array in writes], writes[0][0].device)
    for (tensor, _), values in zip(writes, sent, strict=True):
        tensor.copy_(values)


def _send(tensor: th.Tensor, values: np.ndarray) -> None:
    if (waiting := _WAITING.get()) is None:
        _write([(tensor, values)])
    else:
        waiting.append((tensor, values))


class OneUpload:
    """A context whose pushes, all to one device, travel together at its end. Nothing inside may read them there."""

    def __enter__(self) -> None:
        self._writes: list[tuple[th.Tensor, np.ndarray]] = []
        self._token = _WAITING.set(self._writes)

    def __exit__(self, *_: object) -> None:
        _WAITING.reset(self._token)
        if self._writes:
            _write(self._writes)


class Staged:
    """A NumPy array ``host`` and its twin ``tensor`` on a device. On a CPU the two share their memory."""

    def __init__(self, host: np.ndarray, device: th.device) -> None:
        self.host = host
        self.is_shared = device.type in SHARES_HOST_MEMORY
        self.tensor = th.from_numpy(host)
        if not self.is_shared:
            self.tensor = th.zeros(host.shape, dtype=device_dtype(self.tensor.dtype, device), device=device)

    @classmethod
    def zeros(
        cls, shape: int | tuple[int, ...], device: th.device, dtype: np.typing.DTypeLike = np.float32
    ) -> "Staged":
        return cls(np.zeros(shape, dtype), device)

    def push(self, rows: slice | EllipsisType = ...) -> None:
        """Make what was written to ``host[rows]`` visible in ``tensor``."""
        if self.is_shared:
            return
        _send(self.tensor if rows is ... else self.tensor[rows], self.host[rows])

    def send(self, values: np.ndarray) -> None:
        """``set`` for an array that nobody reads from ``host``, which spares a large one a copy."""
        is_alike = (values.dtype, values.shape, values.strides) == (self.host.dtype, self.host.shape, self.host.strides)
        if is_alike and not self.is_shared and values.flags.writeable:
            _send(self.tensor, values)
        else:
            self.set(values)

    def set(self, values: np.typing.ArrayLike) -> None:
        self.host[...] = values
        if not self.is_shared:
            self.push()
