"""Where a recorded graph keeps its results: in one block of memory, shared by those that are never needed together."""

import operator
from typing import Any

import torch as th
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

# A cache line, and the widest vector.
_ALIGNMENT = 64
# The block stays allocated between runs. With more data than this, allocating takes no time beside the arithmetic.
_LARGEST_BLOCK = 2**25


def is_view(op: Any) -> bool:
    return op is operator.getitem or op.is_view or op is th.ops.aten._unsafe_view.default or is_reshaping(op)


def is_reshaping(op: Any) -> bool:
    """Whether the operator changes its operand's shape in place."""
    return th.Tag.inplace_view in getattr(op, "tags", ())


def operations(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def written(node: fx.Node) -> list[fx.Node]:
    """The operands that an operation writes to."""
    op: Any = node.target
    if is_view(op):
        return []
    arguments = op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), node.args, strict=False)) | dict(node.kwargs)
    outputs = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    return [operand for operand in tree_leaves(outputs) if isinstance(operand, fx.Node)]


def find_owners(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """For each node, those whose memory its result lies in. An input or a new result is its own owner."""
    owners = {node: {node} for node in graph.nodes}
    for node in operations(graph):
        op: Any = node.target
        if is_view(op):
            owners[node] = owners[node.all_input_nodes[0]]
        elif op._schema.is_mutable and all(result.alias_info for result in op._schema.returns):
            owners[node] = set().union(*(owners[operand] for operand in written(node)))
    return owners


def allocate(graph: fx.Graph, lasting: set[fx.Node]) -> dict[fx.Node, Any] | None:
    """The tensors for each operation that has new results to write, or None if they are too large to keep.

    :param lasting: the operations whose results must survive from one run to the next
    """
    owners = find_owners(graph)
    steps = {node: step for step, node in enumerate(graph.nodes)}
    last_use = dict(steps)
    for node, step in steps.items():
        last_use.update((owner, step) for operand in node.all_input_nodes for owner in owners[operand])
    new = [node for node in operations(graph) if node in owners[node]]
    sizes = {node: sum(_size(part) for part in tree_leaves(node.meta["val"]) if part is not None) for node in new}

    # Largest first, each result takes the lowest gap among those that are alive at some time when it is.
    places: list[tuple[int, int, int, int]] = []
    offsets = {}
    for node in sorted(new, key=sizes.__getitem__, reverse=True):
        first, last = (0, len(steps)) if node in lasting else (steps[node], last_use[node])
        offset = 0
        for start, end, _, _ in sorted(place for place in places if place[2] <= last and first <= place[3]):
            if offset + sizes[node] <= start:
                break
            offset = max(offset, end)
        offsets[node] = offset
        places.append((offset, offset + sizes[node], first, last))

    if (size := max((place[1] for place in places), default=0)) > _LARGEST_BLOCK:
        return None
    block = th.UntypedStorage(size, device="cpu")
    return {node: _lay_out(node.meta["val"], block, offset) for node, offset in offsets.items()}


def _size(traced: Tensor) -> int:
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(traced.shape, traced.stride(), strict=True))
    return -(-span * traced.element_size() // _ALIGNMENT) * _ALIGNMENT


def _lay_out(results: Any, block: th.UntypedStorage, offset: int) -> Any:
    def place(traced: Tensor) -> Tensor:
        nonlocal offset
        start, offset = offset, offset + _size(traced)
        # A storage of its own, since ``as_strided`` counts from a storage's start.
        return th.empty(0, dtype=traced.dtype, device="cpu").set_(block[start:offset], 0, traced.shape, traced.stride())

    return tree_map_only(Tensor, place, results)
