"""Changes to a traced graph that keep its result and make it quicker to run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch as th
from torch import Tensor, fx

from sb3_ext.acceleration.products import onednn_linear, opaque_linear, suits_onednn

aten = th.ops.aten
_THIN = 8


def _product_then_bias(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    """A bias costs nothing once it is fused with the activation, whereas addmm first copies it into every row."""
    return NotImplemented if scales or left.dtype != th.float32 else left @ right + bias


def _product(left: Tensor, right: Tensor) -> Any:
    """A thin product, as of a first or a last layer, becomes a loop that is fused with its neighbours."""
    if suits_onednn(left, right.T):
        # Inductor transposes more quickly than oneDNN's own copy does.
        return opaque_linear(left.contiguous(), right.T)
    few_terms = right.shape[0] <= _THIN
    few_columns = right.shape[1] <= _THIN and left.is_contiguous()
    if not (few_terms or few_columns) and right.shape[1] <= _THIN < len(left):
        # A first layer's gradient. MKL is three times as quick with few rows as with few columns.
        return (right.T @ left.T).T
    if left.dtype != th.float32 or not (few_terms or few_columns):
        return NotImplemented
    if few_terms and not right.is_contiguous():
        # Copied and stored, so that the loop runs along its rows.
        right = right.contiguous().as_strided(right.shape, (right.shape[1], 1))
    return (left.unsqueeze(2) * right).sum(dim=1)


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    return onednn_linear(left, right.T, bias) if suits_onednn(left, right.T) else NotImplemented


def _onednn_product_with_bias(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    return NotImplemented if scales or bias.shape != right.shape[1:] else _onednn_product(left, right, bias)


def _filled(value: int, like: Tensor, size: Sequence[int], dtype: th.dtype | None = None, **_: Any) -> Tensor:
    return (th.ones if value else th.zeros)(size, dtype=dtype or like.dtype, device=like.device)


def _add_to_each(tensors: list[Tensor], number: float) -> None:
    for tensor in tensors:
        tensor.add_(number)


FOR_COMPILING: dict[Any, Any] = {aten.addmm.default: _product_then_bias, aten.mm.default: _product}
FOR_RECORDING: dict[Any, Any] = {
    aten.addmm.default: _onednn_product_with_bias,
    aten.mm.default: _onednn_product,
    # These have no form that writes into a given tensor, but their equals do.
    aten.relu.default: lambda values: values.clamp_min(0),
    aten.new_zeros.default: partial(_filled, 0),
    # A backward pass starts from this, and what follows from it alone is then worked out once.
    aten.ones_like.default: lambda like, **options: _filled(1, like, like.shape, **options),
    # Adam's step counts, which NumPy adds to more quickly.
    aten._foreach_add_.Scalar: _add_to_each,
}


def limit_inlining(module: fx.GraphModule) -> None:
    """Have two kinds of result stored, by a view that needs storage, where Inductor would compute them at each use.

    A scalar that is broadcast: Adam's powers would be evaluated anew for every few weights. And a large selection of
    rows: the copy of a frame would turn into a lookup for each pixel.
    """
    for node in list(module.graph.nodes):
        value = node.meta.get("val")
        if not isinstance(value, th.Tensor):
            continue
        is_scalar = value.dim() == 0 and th.Tag.pointwise in getattr(node.target, "tags", ())
        if is_scalar or (node.target is aten.index_select.default and value.numel() >= 2**15):
            for user in [user for user in node.users if getattr(user.meta.get("val"), "ndim", 0)]:
                with module.graph.inserting_before(user):
                    arguments = (node, tuple(value.shape), value.stride())
                    user.replace_input_with(node, module.graph.call_function(aten.as_strided.default, arguments))
    module.recompile()
