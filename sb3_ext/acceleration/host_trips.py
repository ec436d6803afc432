"""Finds, before a CUDA capture starts, what would make it fail or freeze a value."""

from collections.abc import Callable

import torch as th
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from sb3_ext.acceleration.tracing import trace

aten = th.ops.aten


def device_tensors(function: Callable[[], Tensor]) -> list[Tensor]:
    """The tensors on the device that the function closes over. Raises if it needs the host. This does not run it."""
    module, tensors = trace(function, {}, fusing=False)
    on_host = {
        node for node, tensor in zip(module.graph.find_nodes(op="placeholder"), tensors, strict=True) if tensor.is_cpu
    }
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        results = [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]
        if results and all(result.is_cpu for result in results):
            on_host.add(node)
        if _is_trip(node, on_host):
            raise ValueError(f"{node.target} moves a value between the host and the device")
    return [tensor for tensor in tensors if not tensor.is_cpu]


def _is_trip(node: fx.Node, on_host: set[fx.Node]) -> bool:
    if node.target is aten.lift_fresh_copy.default:
        # A tensor made from Python numbers. One on the host is judged by its use.
        return node not in on_host
    if node in on_host:
        return not on_host.issuperset(node.all_input_nodes)
    # ``x[0] = 1.0`` makes a scalar on the host, which a kernel takes as a constant.
    return (node.target is aten._to_copy.default and node.args[0] in on_host) or any(
        operand.target is not aten.lift_fresh_copy.default or operand.meta["val"].dim()
        for operand in on_host.intersection(node.all_input_nodes)
    )
