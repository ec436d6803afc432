"""The CPU's path for shorter runs: the traced operators, called in turn on tensors that are allocated once.

It needs no compiler and starts in a fraction of a second. What it saves is autograd, the modules' Python, every view
and most allocations, which for a small network take longer than the arithmetic.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

import torch as th
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from sb3_ext.acceleration.rewrites import FOR_RECORDING
from sb3_ext.acceleration.tracing import no_autograd, trace

aten = th.ops.aten
# torch's generated bindings have the operators' names and arguments, and take half as long to call as ``th.ops``.
_BINDINGS = (th._C._VariableFunctions, th._C._nn, th._C._linalg, th._C.TensorBase)  # type: ignore[attr-defined]
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.div.Scalar)

Call = Callable[[], Any]


class Recorded:
    """Each call has the effect of one call of ``function``. The first also makes the list that the others run."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        module, self._tensors = trace(function, FOR_RECORDING, fusing=False)
        self._graph = module.graph
        self._calls: list[Call] = []
        self._addresses: list[int] | None = None

    def __call__(self) -> Tensor:
        # A user may swap a parameter's memory (``parameter.data = ...``), which the recorded views would not follow.
        addresses = list(map(Tensor.data_ptr, self._tensors))
        with no_autograd():
            if addresses == self._addresses:
                for call in self._calls:
                    call()
            else:
                self._calls, self._output = _run_and_record(self._graph, self._tensors)
                self._addresses = addresses
        return self._output.clone()


def _run_and_record(graph: fx.Graph, inputs: list[Tensor]) -> tuple[list[Call], Tensor]:
    placeholders = graph.find_nodes(op="placeholder")
    values: dict[fx.Node, Any] = {node: tensor.detach() for node, tensor in zip(placeholders, inputs, strict=True)}
    calls = []
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        op = node.target
        args, kwargs = fx.map_arg(node.args, values.__getitem__), fx.map_arg(node.kwargs, values.__getitem__)
        if op is operator.getitem or op.is_view or op is aten._unsafe_view.default:
            values[node] = op(*args, **kwargs)
        elif th.Tag.inplace_view in op.tags:
            # Earlier calls hold this tensor, and need it in the shape that it had.
            values[node] = op(args[0].detach(), *args[1:], **kwargs)
        elif op._schema.is_mutable:
            # A binding refuses arguments that it has no signature for before it changes anything.
            call, values[node] = _run_first(_bound(op, args, kwargs), partial(op, *args, **kwargs), TypeError)
            calls.append(call)
        else:
            out = values[node] = tree_map_only(Tensor, _allocate_like, node.meta["val"])
            if op in _ARITHMETIC and isinstance(args[1], int | float) and args[0].dtype == out.dtype == th.float32:
                # torch would make a tensor of the number at every call.
                args = (args[0], out.new_tensor(args[1]))
            writing = _bound(op, args, {**kwargs, "out": out})
            calls.append(_run_first(writing, _copying(op, args, kwargs, out), TypeError, RuntimeError)[0])
    return calls, values[graph.output_node().all_input_nodes[0]]


def _allocate_like(traced: Tensor) -> Tensor:
    return th.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype, device=traced.device)


def _bound(op: Any, args: Any, kwargs: Any) -> Iterator[Call]:
    for namespace in _BINDINGS if op.namespace == "aten" else ():
        if binding := getattr(namespace, op.overloadpacket.__name__, None):
            yield partial(binding, *args, **kwargs)


def _copying(op: Any, args: Any, kwargs: Any, out: Any) -> Call:
    """The call for an operator that cannot be told where to write."""
    if op in (aten.clone.default, aten._to_copy.default):
        return partial(out.copy_, args[0])
    if isinstance(out, Tensor):
        return lambda: out.copy_(op(*args, **kwargs))
    wanted = [part is not None for part in out]
    return lambda: th._foreach_copy_(list(compress(out, wanted)), list(compress(op(*args, **kwargs), wanted)))


def _run_first(quick: Iterator[Call], sure: Call, *refusals: type[Exception]) -> tuple[Call, Any]:
    """Run the first of the quick calls that is not refused, or else the sure one. Returns it and its result."""
    for call in quick:
        with suppress(*refusals):
            return call, call()
    return sure, sure()
