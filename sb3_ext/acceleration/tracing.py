"""Turns a tensor function, backward pass included, into a graph of ATen operators, for the fast paths."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch as th
from torch import fx, nn
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_ext.acceleration.modes import FUSING

#: Tracing and compiling patch torch for the whole process, and two threads would undo each other's patches.
PATCHING = threading.RLock()
_FUSED_ADAM = (th.ops.aten._fused_adam_.tensor_lr, th.ops.aten._fused_adamw_.tensor_lr)


class _FakeTwins(TorchFunctionMode):
    """Swaps each real tensor for a fake twin before an operation sees it.

    Fake mode alone lets some operations through to real tensors: ``step += 1`` would really count.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fake_mode: Any = None
        self._twins: dict[int, th.Tensor] = {}
        self.originals: dict[int, th.Tensor] = {}

    def __enter__(self) -> "_FakeTwins":
        self._fake_mode = detect_fake_mode()
        dispatch = self._fake_mode.dispatch
        # Fused Adam returns nothing. To learn that, this trace's fake mode would run it on real zeros of every size.
        self._fake_mode.dispatch = lambda op, *rest: None if op in _FUSED_ADAM else dispatch(op, *rest)
        return super().__enter__()

    def _twin(self, tensor: th.Tensor) -> th.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._twins:
            with disable_proxy_modes_tracing():
                twin = self._twins[id(tensor)] = self._fake_mode.from_tensor(tensor, static_shapes=True)
            self.originals[id(twin)] = tensor
        return self._twins[id(tensor)]

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = tree_map_only(th.Tensor, self._twin, (args, kwargs or {}))
        result = function(*args, **kwargs)
        # An in-place operation returns its operand, which a module may assign back to one of its buffers.
        return self.originals.get(id(result), result)


@contextmanager
def _interrupts_postponed() -> Iterator[None]:
    """Ctrl-C in the middle of a trace can leave torch's modes on, or abort the process."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    arrived: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            signal.raise_signal(signal.SIGINT)


def trace(
    function: Callable[[], th.Tensor], decompositions: dict[Any, Any], fusing: bool
) -> tuple[fx.GraphModule, list[th.Tensor]]:
    """Return the function's ATen graph, and the tensors that it closes over, which become the graph's inputs.

    The trace runs on fake tensors: it changes nothing, and it fails if the function reads a value on the host.

    :param decompositions: replacements for some operators
    :param fusing: what ``is_fusing`` tells the function
    """
    twins = _FakeTwins()

    def call() -> tuple[th.Tensor]:
        token = FUSING.set(fusing)
        try:
            with twins:
                return (function(),)
        finally:
            FUSING.reset(token)

    with PATCHING, _interrupts_postponed():
        traced = make_fx(call, decompositions, tracing_mode="fake")()

    graph = traced.graph
    values = tree_leaves([node.meta.get("val") for node in graph.nodes])
    if any(has_free_symbols(value) for value in values if isinstance(value, th.Tensor | th.SymInt | th.SymFloat)):
        raise ValueError("a shape or a Python number depends on a tensor's values")
    attributes = [node for node in graph.nodes if node.op == "get_attr"]
    first = next(iter(graph.nodes))
    tensors: list[th.Tensor] = []
    placeholders: dict[int, fx.Node] = {}
    for node in attributes:
        attribute = getattr(traced, node.target)
        tensor = twins.originals.get(id(attribute), attribute)
        if id(tensor) not in placeholders:
            with graph.inserting_before(first):
                placeholders[id(tensor)] = graph.placeholder(f"input_{len(tensors)}")
            tensors.append(tensor)
        node.replace_all_uses_with(placeholders[id(tensor)])
    for node in attributes:
        graph.erase_node(node)
    return fx.GraphModule(nn.Module(), graph), tensors
