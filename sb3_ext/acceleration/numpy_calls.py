"""NumPy's equals of torch's operators, for tensors so small that the call takes longer than the arithmetic.

A call of NumPy costs a quarter of one of torch. It works on views of the tensors' own memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import Tensor
from torch.utils._pytree import tree_map_only

Call = Callable[[], Any]

# With a larger result, torch's kernels are as quick. They catch up sooner where the operands' layouts differ.
_MOST_NUMBERS, _MOST_SCATTERED = 2**12, 2**9
# NumPy's functions are 2 to 12 times as quick as torch's, and ``index_put_`` writes only a part of its result.
_OF_ANY_SIZE = ("exp", "log", "tanh", "index_put_")
# NumPy's BLAS keeps a product of up to so many multiplications on one thread.
_MOST_PRODUCTS = 2**16
# Not the half precisions, which torch computes in single precision.
_DTYPES = (th.bool, th.uint8, th.int8, th.int16, th.int32, th.int64, th.float32, th.float64)


class _Unsuited(Exception):
    """This call is left to torch."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Unsuited


def _view(tensor: Tensor) -> np.ndarray:
    _require(tensor.dtype in _DTYPES and not tensor.is_neg())
    # ``tensor.numpy()`` would forbid its owner ever to resize it.
    return th.from_dlpack(tensor).numpy()


def _alike(dtype: np.dtype, *operands: Any) -> list[np.ndarray]:
    """The operands as arrays of one type. The two libraries promote mixed types differently, so none may need it."""
    for each in operands:
        is_array = isinstance(each, np.ndarray)
        _require(each.dtype == dtype if is_array else np.result_type(dtype, each) == dtype)
    return [np.asarray(each, dtype) for each in operands]


def _elementwise(ufunc: np.ufunc, out: np.ndarray, *operands: Any) -> Iterator[Call]:
    arrays = _alike(operands[0].dtype, *operands)
    _require(ufunc.resolve_dtypes((*(each.dtype for each in arrays), None))[-1] == out.dtype)
    # NumPy is quickest where it has nothing to broadcast.
    arrays = [each.reshape(out.shape) if each.size == out.size else each for each in arrays]
    is_one_loop = all(each.strides == out.strides or not each.ndim for each in arrays)
    _require(is_one_loop or out.size <= _MOST_SCATTERED)
    # A keyword slows the call, but these two warn without it.
    yield partial(ufunc, *arrays, out=out) if ufunc in (np.maximum, np.minimum) else partial(ufunc, *arrays, out)


def _with_multiple(ufunc: np.ufunc, out: np.ndarray, left: Any, right: Any, alpha: float = 1) -> Iterator[Call]:
    if alpha != 1:
        term, right = _alike(out.dtype, right)[0], np.empty(np.shape(right), out.dtype)
        yield from _elementwise(np.multiply, right, term, alpha)
    yield from _elementwise(ufunc, out, *_alike(out.dtype, left, right))


def _add_product(out: np.ndarray, term: Any, left: Any, right: Any, value: float = 1) -> Iterator[Call]:
    product = np.empty(np.broadcast_shapes(left.shape, right.shape), out.dtype)
    yield from _elementwise(np.multiply, product, left, right)
    yield from _with_multiple(np.add, out, term, product, value)


def _power(out: np.ndarray, base: Any, exponent: Any) -> Iterator[Call]:
    _require(out.dtype.kind == "f")
    yield from _elementwise(np.power, out, base, exponent)


def _clamp(out: np.ndarray, values: Any, min: Any = None, max: Any = None) -> Iterator[Call]:
    # In place, the first call would change an upper bound that lies in the same memory.
    _require(not np.may_share_memory(out, max))
    for ufunc, bound in ((np.maximum, min), (np.minimum, max)):
        if bound is not None:
            yield from _elementwise(ufunc, out, values, bound)
            values = out


def _copy(out: np.ndarray, values: Any, **_: Any) -> Iterator[Call]:
    # The two libraries may differ over a float that a short integer cannot hold.
    _require(out.dtype in (bool, np.int64) or np.can_cast(np.result_type(values), out.dtype, "same_kind"))
    yield partial(out.__setitem__, ..., values)


def _where(out: np.ndarray, condition: Any, chosen: Any, other: Any) -> Iterator[Call]:
    chosen, other = _alike(out.dtype, chosen, other)
    yield from _copy(out, other)
    yield partial(np.copyto, out, chosen, "no", *_alike(np.dtype(bool), condition))


def _concatenate(out: np.ndarray, parts: Sequence[Any], dim: int = 0) -> Iterator[Call]:
    _require(all(part.ndim == out.ndim for part in parts))
    for place, part in zip(np.split(out, np.cumsum([part.shape[dim] for part in parts[:-1]]), dim), parts, strict=True):
        yield from _copy(place, part)


def _stack(out: np.ndarray, parts: Sequence[Any], dim: int = 0) -> Iterator[Call]:
    return _concatenate(out, [np.expand_dims(part, dim) for part in parts], dim)


def _take(out: np.ndarray, values: Any, dim: int | None, indices: Any) -> Iterator[Call]:
    # NumPy would first copy all of any other.
    _require(values.flags.c_contiguous and values.ndim and indices.ndim)
    yield partial(values.take, indices, dim, out)


def _put(target: np.ndarray, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Iterator[Call]:
    _require(not accumulate and len(indices) == 1 and indices[0].dtype.kind == "i")
    _require(indices[0].size * math.prod(target.shape[1:]) <= _MOST_NUMBERS)
    yield partial(target.__setitem__, indices[0], values)


def _product(out: np.ndarray, left: Any, right: Any) -> Iterator[Call]:
    _require(out.size * len(right) <= _MOST_PRODUCTS and out.flags.c_contiguous and out.dtype.kind == "f")
    # NumPy takes a lone number for a factor, and if it is 0 overlooks a NaN in the other operand.
    _require(left.size > 1 and right.size > 1)
    yield partial(left.dot, right, out)


def _product_with_bias(out: np.ndarray, bias: Any, left: Any, right: Any) -> Iterator[Call]:
    # In place, the product would overwrite the bias.
    _require(not np.may_share_memory(out, bias))
    yield from _product(out, left, right)
    yield from _elementwise(np.add, out, out, bias)


def _one_axis(out: np.ndarray, values: Any, dim: Any) -> tuple[np.ndarray, np.ndarray]:
    """Views of a reduction's result and operand, such that it runs along the operand's last axis."""
    dims = [dim] if isinstance(dim, int) else dim
    _require(values.ndim and values.size and (len(dims) == 1 if dims else values.flags.c_contiguous))
    values = np.moveaxis(values, dims[0], -1) if dims else values.reshape(-1)
    # Axes of length 1 come and go without a copy.
    kept = [size for size in values.shape[:-1] if size > 1]
    return out.reshape(kept), values.reshape(*kept, -1)


def _sum(out: np.ndarray, values: Any, dim: Any = None, keepdim: bool = False, mean: bool = False) -> Iterator[Call]:
    """As a product with a constant vector, which is several times quicker than either library's sum."""
    _require(values.size <= _MOST_PRODUCTS and values.dtype == out.dtype and out.dtype.kind == "f")
    out, values = _one_axis(out, values, dim)
    if values.flags.c_contiguous and out.flags.c_contiguous:
        out, values = out.reshape(-1), values.reshape(out.size, -1)
    divisor = values.shape[-1] if mean else 1
    # Other weights are rounded, and the mean of ten ones would not be 1.
    is_exact = divisor.bit_count() == 1
    weights = np.full(values.shape[-1], 1 / divisor if is_exact else 1, out.dtype)
    is_matrix = values.ndim == 2 and values.flags.forc and out.flags.c_contiguous
    yield partial(np.ndarray.dot if is_matrix else np.matmul, values, weights, out)
    if not is_exact:
        yield from _elementwise(np.divide, out, out, divisor)


def _extreme(ufunc: np.ufunc, out: np.ndarray, values: Any, dim: Any = None, keepdim: bool = False) -> Iterator[Call]:
    _require(values.size <= _MOST_NUMBERS)
    out, values = _one_axis(out, values, dim)
    yield partial(ufunc.reduce, values, -1, None, out)


def _argmax(out: np.ndarray, values: Any, dim: Any = None, keepdim: bool = False) -> Iterator[Call]:
    _require(values.size <= _MOST_NUMBERS)
    out, values = _one_axis(out, values, dim)
    yield partial(values.argmax, -1, out)


# Not ``sign``: for a NaN, torch's is 0 and NumPy's is NaN.
_UFUNCS = {
    **{name: getattr(np, name) for name in ("abs", "copysign", "exp", "log", "reciprocal", "sqrt", "tanh")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_not", "bitwise_or", "floor_divide", "remainder")},
    **{"neg": np.negative, "mul": np.multiply, "div": np.divide, "minimum": np.minimum, "maximum": np.maximum},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal},
}
#: Each takes the array to write to, then the operator's arguments. It serves the form that works in place too.
OPERATORS: dict[str, Callable[..., Iterator[Call]]] = {
    **{name: partial(_elementwise, ufunc) for name, ufunc in _UFUNCS.items()},
    "add": partial(_with_multiple, np.add),
    "sub": partial(_with_multiple, np.subtract),
    "rsub": lambda out, right, left, alpha=1: _with_multiple(np.subtract, out, left, right, alpha),
    "addcmul": _add_product,
    "pow": _power,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "where": _where,
    "clone": _copy,
    "_to_copy": _copy,
    "copy": lambda out, _, values: _copy(out, values),
    "zeros": lambda out, _, **options: _copy(out, out.dtype.type(0)),
    "cat": _concatenate,
    "stack": _stack,
    "index_select": _take,
    "take": lambda out, values, indices: _take(out, values, None, indices),
    "index_put": lambda out, _, *arguments: _put(out, *arguments),
    "mm": _product,
    "addmm": _product_with_bias,
    "sum": lambda out, values, dim=None, keepdim=False: _sum(out, values, dim),
    "mean": partial(_sum, mean=True),
    "amin": partial(_extreme, np.minimum),
    "amax": partial(_extreme, np.maximum),
    "min": lambda out, values: _extreme(np.minimum, out, values),
    "max": lambda out, values: _extreme(np.maximum, out, values),
    "argmax": _argmax,
}


def run_in_numpy(name: str, args: Any, kwargs: Any, out: Any) -> list[Call] | None:
    """Leave an ATen operator's result in ``out``, and return the calls that did.

    Returns None, for torch to run the operator, where torch is as quick or NumPy differs.

    :param out: for an operator that works in place, its first argument
    """
    # Without its underscore, ``index_put`` leaves its first argument alone.
    if name == "index_put" or name.removesuffix("_") not in OPERATORS or not isinstance(out, Tensor):
        return None
    if out.numel() == 0 or (out.numel() > _MOST_NUMBERS and name not in _OF_ANY_SIZE):
        return None
    try:
        out, args, kwargs = tree_map_only(Tensor, _view, (out, args, kwargs))
        calls = list(OPERATORS[name.removesuffix("_")](out, *args, **kwargs))
        for call in calls:
            call()
    except Exception:
        # An option or an operand that the equal here does not take. If the call itself is wrong, torch will say so.
        return None
    return calls
