"""Large observations, with each frame stored once."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_ext.acceleration.staging import device_dtype, upload_together
from sb3_ext.replay.chunks import chunked
from sb3_ext.replay.memory import HOST, ReplayMemoryError, free_bytes, reserve_on_host

# Below this size an observation, or a channel of one, is not worth a slot of its own.
MIN_FRAME_BYTES = 512
# Room for the first frames of episodes. The host pays only for what is written, a GPU for all of it.
HOST_HEADROOM, DEVICE_HEADROOM = 2.0, 1.15


class FramePool:
    """Turns an observation into the numbers of the slots that hold its frames, and back.

    A frame is a channel of an image, or else the whole observation. Frames are shared only where their bytes are
    equal: an observation with the previous next observation, and a next observation with the shifted stack before
    it. Anything else gets slots of its own, so what is decoded is always what was encoded.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.typing.DTypeLike, n_envs: int) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        n_bytes = math.prod(shape) * self.dtype.itemsize
        self.depth = shape[0] if len(shape) == 3 and n_bytes // shape[0] >= MIN_FRAME_BYTES else 1
        self.frame_bytes = n_bytes // self.depth
        # torch cannot copy rows of the wider unsigned types, so their bits are kept as signed ones.
        self._given_as = (
            th.from_numpy(np.empty(0, self.dtype)).dtype if self.dtype in (np.uint16, np.uint32, np.uint64) else None
        )
        self._kept_as = np.dtype(f"i{self.dtype.itemsize}") if self._given_as else self.dtype
        self.frames = th.from_numpy(np.zeros((0, self.frame_bytes // self.dtype.itemsize), self._kept_as))
        #: New frames in an ordinary step: 1 for a stack of grey frames, ``depth`` for images that are not stacks.
        self.frames_per_step = self.depth
        self._n_used = 0
        self._free: list[int] = []
        self._newest: list[tuple[bytes, list[int]]] = [(b"", [])] * n_envs

    def measure(self, observations: np.ndarray, next_observations: np.ndarray) -> None:
        """Learn ``frames_per_step`` from a first step. A wrong guess costs a larger pool later, nothing more."""
        self.frames_per_step = max(map(self._shift, self._bytes(observations), self._bytes(next_observations)))

    def place(self, device: th.device, capacity: int, expected: int) -> None:
        """Make room for ``capacity`` steps, or at least ``expected``: on ``device`` if they fit, else on the host."""
        slack = 4 * self.depth * len(self._newest)
        if device != HOST:
            for n_steps in (capacity, expected):
                n_slots = max(int(n_steps * self.frames_per_step * DEVICE_HEADROOM), self._n_used) + slack
                if n_slots * self.frame_bytes <= free_bytes(device):
                    self._move(device, n_slots, n_slots)
                    return
        if self.frames.device != HOST or not len(self.frames):
            n_slots = int(capacity * self.frames_per_step * HOST_HEADROOM) + slack
            self._move(HOST, n_slots, self._n_used + slack)

    def encode(self, observations: np.ndarray, next_observations: np.ndarray) -> tuple[list, list]:
        """Store one step of every env. Returns the slots of both observations, each (n_envs, depth)."""
        fresh: dict[int, bytes] = {}
        slots, newest = [], []
        steps = zip(self._packed(observations), self._bytes(next_observations), self._newest, strict=True)
        for observation, following, (current, current_slots) in steps:
            # Nearly always it is the last step's next observation, which this finds out without a copy.
            if not current.startswith(observation.data):
                current = observation.tobytes()
                current_slots = self._allocate(current, 0, fresh)
            slots.append(current_slots)
            shift = self._shift(current, following)
            newest.append((following, current_slots[shift:] + self._allocate(following, self.depth - shift, fresh)))

        if self._n_used > len(self.frames):
            self._grow()
        frames = th.from_numpy(np.frombuffer(bytearray().join(fresh.values()), self._kept_as)).view(len(fresh), -1)
        if self.frames.is_cpu:
            self.frames.numpy()[list(fresh)] = frames.numpy()
        else:
            self.frames.index_copy_(0, *upload_together([th.tensor(list(fresh)), frames], self.frames.device))
        self._newest = newest
        return slots, [next_slots for _, next_slots in newest]

    def decode(self, slots: th.Tensor) -> th.Tensor:
        """(batch, depth) slots to (batch, *shape) observations, on the pool's device."""
        frames = self.frames.index_select(0, slots.view(-1).to(self.frames.device)).view(-1, *self.shape)
        return frames.view(self._given_as) if self._given_as else frames

    def release(self, overwritten: list[int], oldest_kept: np.ndarray) -> None:
        """Free an overwritten row's slots. Any that are still in use, the next row's observations use too."""
        self._free.extend(set(overwritten).difference(oldest_kept.ravel().tolist()))

    def state(self) -> dict[str, Any]:
        n_slots = min(self._n_used, len(self.frames))
        frames = chunked(self.frames, n_slots * self.frames.shape[1], min_rows=n_slots)
        return {
            "frames": frames,
            "n_used": n_slots,
            "free": self._free,
            "frames_per_step": self.frames_per_step,
            "newest": self._newest,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.frames = th.from_numpy(state["frames"].astype(self._kept_as, copy=False))
        self._n_used, self._free, self.frames_per_step = state["n_used"], state["free"], state["frames_per_step"]
        self._newest = state["newest"]

    def _packed(self, observations: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(observations, self.dtype)

    def _bytes(self, observations: np.ndarray) -> list[bytes]:
        return [observation.tobytes() for observation in self._packed(observations)]

    def _shift(self, current: bytes, following: bytes) -> int:
        """The fewest frames that leave ``current``, and arrive at its end, to make ``following``."""
        for shift in range(1, self.depth):
            if following.startswith(memoryview(current)[shift * self.frame_bytes :]):
                return shift
        return self.depth

    def _allocate(self, observation: bytes, start: int, fresh: dict[int, bytes]) -> list[int]:
        """Slots for the frames from ``start`` on. Equal neighbours, as in an episode's padded stack, share one."""
        slots: list[int] = []
        for offset in range(start * self.frame_bytes, len(observation), self.frame_bytes):
            frame = observation[offset : offset + self.frame_bytes]
            if slots and frame == fresh[slots[-1]]:
                slots.append(slots[-1])
                continue
            if not self._free:
                self._free.append(self._n_used)
                self._n_used += 1
            slots.append(self._free.pop())
            fresh[slots[-1]] = frame
        return slots

    def _grow(self) -> None:
        n_slots = self._n_used * 3 // 2
        if self.frames.device != HOST and n_slots * self.frame_bytes <= free_bytes(self.frames.device):
            self._move(self.frames.device, n_slots, n_slots)
        elif self._n_used * self.frame_bytes <= free_bytes(HOST):
            self._move(HOST, 8 * self._n_used, self._n_used)
        else:
            raise ReplayMemoryError(
                f"The replay holds {self.frames.nbytes / 2**30:.1f} GiB of frames and there is no memory for more; "
                "lower buffer_size"
            )

    def _move(self, device: th.device, n_slots: int, min_slots: int) -> None:
        shape = (n_slots, self.frames.shape[1])
        if device == HOST:
            frames = th.from_numpy(reserve_on_host(shape, self._kept_as, min_slots))
        else:
            frames = th.empty(shape, dtype=device_dtype(self.frames.dtype, device), device=device)
        n_kept = min(self._n_used, len(self.frames))
        frames[:n_kept].copy_(self.frames[:n_kept])
        self.frames = frames
