"""Pickling the filled part of a large array without a second copy of it, on the way out or in.

Saved buffers name ``blank``, ``fill`` and ``first``, so those functions stay here with these arguments.
"""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.replay.memory import reserve_on_host

CHUNK_BYTES = 2**24


def blank(shape: tuple[int, ...], dtype: str, min_rows: int) -> np.ndarray:
    return reserve_on_host(shape, dtype, min_rows)


def fill(array: np.ndarray, offset: int, data: bytearray) -> None:
    array.reshape(-1).view(np.uint8)[offset : offset + len(data)] = data
    # The unpickler keeps every object until it has read the last.
    data.clear()


def first(array: np.ndarray, filled: list[None]) -> np.ndarray:
    return array


class _Call:
    """Unpickles as ``function(*arguments)``."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple:
        return self._reduced


class _Chunk:
    """Copies its bytes only when the pickler gets to it, and empties the copy before, which the pickler keeps."""

    def __init__(self, target: _Call, source: th.Tensor, offset: int, live: list[bytearray]) -> None:
        self._target, self._source, self._offset, self._live = target, source, offset, live

    def __reduce__(self) -> tuple:
        if self._live:
            self._live.pop().clear()
        self._live.append(bytearray(self._source[self._offset : self._offset + CHUNK_BYTES].cpu().numpy().data))
        return fill, (self._target, self._offset, self._live[0])


def chunked(tensor: th.Tensor, n_filled: int, min_rows: int | None = None) -> Any:
    """An object that unpickles as a NumPy array equal to ``tensor``, of which only a part is written to the file.

    :param n_filled: the number of elements past which the flattened tensor is zero, or does not matter
    :param min_rows: let a machine with little memory load an array with fewer rows, but at least these
    """
    if tensor.is_cpu and n_filled >= tensor.numel():
        # pickle's protocol 5, which SB3 uses, writes a whole array from its memory and reads it into place.
        return tensor.numpy()
    dtype = th.empty(0, dtype=tensor.dtype).numpy().dtype.str
    target = _Call(blank, tuple(tensor.shape), dtype, len(tensor) if min_rows is None else min_rows)
    source = tensor.view(-1)[:n_filled].view(th.uint8)
    live: list[bytearray] = []
    return _Call(first, target, [_Chunk(target, source, at, live) for at in range(0, len(source), CHUNK_BYTES)])
