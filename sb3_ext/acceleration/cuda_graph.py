"""The GPU's fast path: record the function's kernels once and launch them together."""

import gc
import threading
from collections.abc import Callable, Sequence

import torch as th

WARMUP_CALLS = 3
# torch allows one capture at a time in a process. Nor may a graph be replayed meanwhile, since all share the generator.
_ONE_AT_A_TIME = threading.RLock()


class CudaGraphed:
    """Calls ``function`` eagerly a few times on a side stream, as capture requires, then replays a graph of it.

    Capture runs no kernel, so every call has the effect of exactly one call of ``function``. A capture that fails
    can leave torch's generator broken, so a function that makes a trip to the host is found by tracing it first.

    :param watched: tensors whose memory a user may swap (``parameter.data = ...``), which calls for a new capture.
        Those that the trace finds are watched too
    :param on_failure: told if there can be no capture; unless it raises, ``function`` then runs eagerly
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
        self._watched = list(watched)
        self._is_capturable = True
        self._on_failure = on_failure
        self._stream = th.cuda.Stream(device)
        self._calls = 0
        self._addresses: list[int] | None = None
        self._graph: th.cuda.CUDAGraph | None = None

    def __call__(self) -> th.Tensor:
        if not self._is_capturable:
            return self._function()
        with _ONE_AT_A_TIME, th.cuda.device(self._device):
            if self._calls < WARMUP_CALLS:
                self._calls += 1
                return self._warm_up()
            if self._addresses != [tensor.data_ptr() for tensor in self._watched]:
                self._renew()
            if self._graph is None:
                return self._function()
            self._graph.replay()
            return self._output.clone()

    def _renew(self) -> None:
        self._graph = None
        try:
            if self._addresses is None:
                # It uses private parts of torch, which only a fast path may need.
                from sb3_ext.acceleration.host_trips import device_tensors

                self._watched = list({id(t): t for t in (*self._watched, *device_tensors(self._function))}.values())
            self._capture()
            self._addresses = [tensor.data_ptr() for tensor in self._watched]
        except Exception as error:
            self._on_failure(error)
            self._is_capturable = False

    def _capture(self) -> None:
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
