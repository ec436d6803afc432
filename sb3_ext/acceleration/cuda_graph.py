"""The GPU's fast path: record the function's kernels once and launch them together."""

from collections.abc import Callable, Sequence

import torch as th

WARMUP_CALLS = 3


class CudaGraphed:
    """Calls ``function`` eagerly a few times on a side stream, as capture requires, then replays a graph of it.

    Capture runs no kernel, so every call has the effect of exactly one call of ``function``.

    :param watched: tensors whose memory a user may swap (``parameter.data = ...``), which calls for a new capture
    """

    def __init__(self, function: Callable[[], th.Tensor], device: th.device, watched: Sequence[th.Tensor]) -> None:
        self._function = function
        self._device = device
        self._watched = watched
        self._stream = th.cuda.Stream(device)
        self._calls = 0
        self._addresses: list[int] | None = None

    def __call__(self) -> th.Tensor:
        with th.cuda.device(self._device):
            self._calls += 1
            if self._calls <= WARMUP_CALLS:
                return self._warm_up()
            addresses = [tensor.data_ptr() for tensor in self._watched]
            if addresses != self._addresses:
                self._graph = th.cuda.CUDAGraph()
                with th.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                    self._output = self._function()
                self._addresses = addresses
            self._graph.replay()
            return self._output.clone()

    def _warm_up(self) -> th.Tensor:
        current = th.cuda.current_stream()
        self._stream.wait_stream(current)
        with th.cuda.stream(self._stream):
            output = self._function()
        current.wait_stream(self._stream)
        output.record_stream(current)
        return output
