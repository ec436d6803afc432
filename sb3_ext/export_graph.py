"""What an ONNX graph can do with its inputs and traced tensor code cannot. Importing this needs the onnx extra."""

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper


def _node(name: str, kind: str, inputs: list[str], output: str, **attributes: Any) -> NodeProto:
    """A node whose values are named by suffixes of the input's name."""
    return helper.make_node(kind, [name + suffix for suffix in inputs], [name + output], **attributes)


def _integers(name: str, output: str, *values: int) -> NodeProto:
    return _node(name, "Constant", [], output, value=numpy_helper.from_array(np.array(values, np.int64)))


def _prepare_input(graph: GraphProto, name: str, nodes: list[NodeProto]) -> Any:
    """Have the graph read the last node's output in place of an input. Return that input's dimensions."""
    for reader in graph.node:
        reader.input[:] = [nodes[-1].output[0] if each == name else each for each in reader.input]
    for position, node in enumerate(nodes):
        graph.node.insert(position, node)
    return next(value for value in graph.input if value.name == name).type.tensor_type.shape.dim


def give_default(graph: GraphProto, name: str, default: np.ndarray) -> None:
    """Let a caller leave an input out, or give one row for the whole batch."""
    graph.initializer.append(numpy_helper.from_array(default, name))
    nodes = [
        helper.make_node("Shape", [graph.input[0].name], [f"{name}/batch"], end=1),
        _integers(name, "/row", *default.shape[1:]),
        _node(name, "Concat", ["/batch", "/row"], "/shape", axis=0),
        _node(name, "Expand", ["", "/shape"], "/rows"),
    ]
    _prepare_input(graph, name, nodes)[0].dim_param = f"{name}_rows"


def take_either_layout(graph: GraphProto, name: str, shape: tuple[int, ...]) -> None:
    """As ``predict`` does, take an image as the env gives it or as SB3 transposes it, and tell which by its shape."""

    def branch(only: NodeProto) -> GraphProto:
        result = helper.make_tensor_value_info(only.output[0], TensorProto.UINT8, [None] * 4)
        return helper.make_graph([only], only.output[0], [], [result])

    raw = (*shape[1:], shape[0])
    differing = [axis for axis in range(3) if raw[axis] != shape[axis]]
    transposed = branch(_node(name, "Transpose", [""], "/transposed", perm=[0, 3, 1, 2]))
    as_given = branch(_node(name, "Identity", [""], "/as_given"))
    nodes = [
        _node(name, "Shape", [""], "/side", start=differing[0] + 1, end=differing[0] + 2),
        _integers(name, "/raw_side", raw[differing[0]]),
        _node(name, "Equal", ["/side", "/raw_side"], "/is_raw"),
        _node(name, "If", ["/is_raw"], "/moved", then_branch=transposed, else_branch=as_given),
        # Fails on an image of another size, which the input's own shape no longer rules out.
        _integers(name, "/shape", 1, *shape),
        _node(name, "Expand", ["/moved", "/shape"], "/image"),
    ]
    dims = _prepare_input(graph, name, nodes)
    for axis in differing:
        dims[axis + 1].dim_param = f"{name}_{raw[axis]}_or_{shape[axis]}"
