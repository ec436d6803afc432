"""Turns a traced graph into a list of calls that have all their arguments bound."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import getitem
from typing import Any

import torch as th
from torch import Tensor, fx, nn

from sb3_ext.acceleration.memory import allocate, is_reshaping, is_view, operations, written
from sb3_ext.acceleration.numpy_calls import Call, run_in_numpy
from sb3_ext.acceleration.pruning import prune

aten = th.ops.aten
# torch's generated bindings have the operators' names and arguments, and take half as long to call as ``th.ops``.
_BINDINGS = (th._C._VariableFunctions, th._C._nn, th._C._linalg, th._C.TensorBase)  # type: ignore[attr-defined]
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.div.Scalar)
_COPIES = (aten.clone.default, aten._to_copy.default)


class Program:
    """A graph, and the memory for its results."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._constants = prune(graph)
        self._results = allocate(graph, lasting=self._constants)

    def run_and_record(self, inputs: list[Tensor]) -> tuple[list[Call], Tensor]:
        """Run the graph. Returns the calls that run it again, and the tensor in which they leave its output."""
        if self._results is None:
            # fx's own code frees each result after its last use, as eager code does.
            run = partial(fx.GraphModule(nn.Module(), self._graph).forward, *inputs)
            output = run()[0].clone()
            return [lambda: output.copy_(run()[0])], output
        placeholders = self._graph.find_nodes(op="placeholder")
        values: dict[fx.Node, Any] = dict(zip(placeholders, map(Tensor.detach, inputs), strict=True))
        calls = []
        for node in operations(self._graph):
            op: Any = node.target
            args: Any = fx.map_arg(node.args, values.__getitem__)
            kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
            if is_reshaping(op):
                # Earlier calls hold this tensor, and need it in the shape that it had.
                args = (args[0].detach(), *args[1:])
            if is_view(op):
                values[node] = op(*args, **kwargs)
                continue
            out = self._results.get(node)
            target = args[0] if args and written(node) == [node.args[0]] else out
            own = run_in_numpy(op.overloadpacket.__name__, args, kwargs, target) if op.namespace == "aten" else None
            if own is not None:
                values[node] = target
            elif out is not None:
                values[node] = out = _only_used(out, node)
                own = [_run_into(out, op, args, kwargs)]
            else:
                # A binding refuses arguments that it has no signature for before it changes anything.
                call, values[node] = _run_first(_bound(op, args, kwargs), partial(op, *args, **kwargs), TypeError)
                own = [call]
            if node not in self._constants:
                calls += own
        return calls, values[self._graph.output_node().all_input_nodes[0]]


def _only_used(out: Any, node: fx.Node) -> Any:
    """Of several results, None takes the place of each that nothing reads."""
    used = {user.args[1] for user in node.users if user.target is getitem}
    return out if isinstance(out, Tensor) else [part if index in used else None for index, part in enumerate(out)]


def _run_into(out: Any, op: Any, args: Any, kwargs: Any) -> Call:
    """Run an operator so that its result ends up in ``out``, and return the call that did."""
    if op in _COPIES:
        return _run_first((), partial(out.copy_, args[0]))[0]
    if op in _ARITHMETIC and isinstance(args[1], int | float) and args[0].dtype == out.dtype == th.float32:
        # torch would make a tensor of the number at every call.
        args = (args[0], out.new_tensor(args[1]))
    writing = chain(*(_bound(op, args, {**kwargs, name: out}) for name in ("out", "grad_input")))
    if "grad_input" in op.overloadpacket.overloads():
        writing = chain(writing, [partial(op.overloadpacket.grad_input, *args, **kwargs, grad_input=out)])
    copying = (_copying(compute, out) for compute in _bound(op, args, kwargs))
    sure = _copying(partial(op, *args, **kwargs), out)
    return _run_first(chain(writing, copying), sure, TypeError, RuntimeError)[0]


def _bound(op: Any, args: Any, kwargs: Any) -> Iterator[Call]:
    for namespace in _BINDINGS if op.namespace == "aten" else ():
        if binding := getattr(namespace, op.overloadpacket.__name__, None):
            yield partial(binding, *args, **kwargs)


def _copying(compute: Call, out: Any) -> Call:
    """The call for an operator that cannot be told where to write."""
    if isinstance(out, Tensor):
        return lambda: out.copy_(compute())
    places: list[tuple[int, Any]] = []

    def call() -> None:
        results = compute()
        if not places:
            # A trace can be wrong about a dtype: the statistics of a bfloat16 normalisation are really float32.
            for index, part in enumerate(out):
                if part is not None:
                    out[index] = part if part.dtype == results[index].dtype else th.empty_like(results[index])
                    places.append((index, out[index].copy_))
        for index, copy in places:
            copy(results[index])

    return call


def _run_first(quick: Iterable[Call], sure: Call, *refusals: type[Exception]) -> tuple[Call, Any]:
    """Run the first of the quick calls that is not refused, or else the sure one. Returns it and its result."""
    for call in quick:
        with suppress(*refusals):
            return call, call()
    return sure, sure()
