"""The GPU's fast path: record the function's kernels once and launch them together."""

import gc
from collections.abc import Callable, Sequence

import torch as th

WARMUP_CALLS = 3


class CudaGraphed:
    """Calls ``function`` eagerly a few times on a side stream, as capture requires, then replays a graph of it.

    Capture runs no kernel, so every call has the effect of exactly one call of ``function``.

    :param watched: tensors whose memory a user may swap (``parameter.data = ...``), which calls for a new capture
    :param on_failure: told if a capture fails; unless it raises, ``function`` then runs eagerly
    """

    def __init__(
        self,
        function: Callable[[], th.Tensor],
        device: th.device,
        watched: Sequence[th.Tensor],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._function = function
        self._device = device
        self._watched = watched
        self._on_failure = on_failure
        self._stream = th.cuda.Stream(device)
        self._calls = 0
        self._addresses: list[int] | None = None
        self._graph: th.cuda.CUDAGraph | None = None

    def __call__(self) -> th.Tensor:
        with th.cuda.device(self._device):
            self._calls += 1
            if self._calls <= WARMUP_CALLS:
                return self._warm_up()
            addresses = [tensor.data_ptr() for tensor in self._watched]
            if addresses != self._addresses:
                self._capture()
                self._addresses = addresses
            if self._graph is None:
                return self._function()
            self._graph.replay()
            return self._output.clone()

    def _capture(self) -> None:
        self._graph = None
        graph, collecting = th.cuda.CUDAGraph(), gc.isenabled()
        # Destroying a discarded graph in the middle of a capture would spoil the capture.
        gc.collect()
        gc.disable()
        try:
            # The outer context restores the stream even if the inner one fails on its way out.
            with (
                th.cuda.stream(self._stream),
                th.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._output = self._function()
            self._graph = graph
        except RuntimeError as error:
            self._on_failure(error)
        finally:
            if collecting:
                gc.enable()

    def _warm_up(self) -> th.Tensor:
        current = th.cuda.current_stream()
        self._stream.wait_stream(current)
        with th.cuda.stream(self._stream):
            output = self._function()
        current.wait_stream(self._stream)
        output.record_stream(current)
        return output
