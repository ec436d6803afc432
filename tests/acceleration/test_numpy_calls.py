"""Whatever NumPy takes over from torch, it gives torch's result for."""

import math
import random

import numpy as np
import pytest
import torch as th
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_ext.acceleration.numpy_calls import OPERATORS, run_in_numpy
from sb3_ext.acceleration.recorded import Recorded

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values to real")
aten = th.ops.aten
N_DRAWS = 150
DTYPES = [th.float32, th.float64, th.float16, th.bfloat16, th.complex64, th.int64, th.int32, th.uint8, th.bool]
NUMBERS = [0, 1, -1, 2, 3, 300, 2**40, True, False, 0.1, 1.0, -2.5, 1e5, math.inf, math.nan]
# Sums and products of these are exact, in whatever order they are worked out.
# There is no 0.5: to that power, -inf is inf in one library and NaN in the other.
FLOATS = th.tensor([0, 0, 1, 1, -1, 0.25, -2.5, 3, 7, -4] * 3 + [math.inf, -math.inf, math.nan])


def fill(tensor):
    """Give new values to all of the memory that the tensor lies in."""
    memory = th.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    if hasattr(tensor, "limit"):
        memory.random_(tensor.limit)
    elif tensor.is_floating_point():
        memory.copy_(FLOATS[th.randint(len(FLOATS), memory.shape)])
    else:
        # No integer is 0, since torch refuses to divide by it.
        memory.copy_(
            th.randint(2, memory.shape) if tensor.dtype == th.bool else th.randint(-4, 4, memory.shape) * 2 + 1
        )


class Draw(random.Random):
    """Arguments for one call. Plain ones are what networks mostly have; the others are as odd as can be."""

    def start(self, plain):
        self.plain = plain
        self.dtype = th.float32 if plain else self.choice(DTYPES + [th.float32, th.int64] * 3)
        self.shape = [3, 5] if plain else [self.size() for _ in range(self.randrange(4))]
        self.made = []

    def seldom(self):
        return not self.plain and self.random() < 0.15

    def size(self):
        return 3 if self.plain else self.choice([0] + [1, 2, 3, 5] * 4)

    def tensor(self, shape=None, dtype=None):
        shape = self.shape if shape is None else shape
        dtype = dtype or (self.choice(DTYPES) if self.seldom() else self.dtype)
        if self.seldom():
            tensor = th.empty([1 if self.random() < 0.5 else size for size in shape], dtype=dtype).expand(shape)
        elif self.seldom():
            tensor = th.empty([*shape, 2], dtype=dtype)[..., 1]
        elif self.seldom():
            tensor = th.empty(shape[::-1], dtype=dtype).permute(list(range(len(shape)))[::-1])
        else:
            tensor = th.empty(shape, dtype=dtype)
        self.made.append(tensor)
        return tensor

    def other(self, dtype=None):
        if self.seldom() and self.made:
            return self.made[0]
        shape = self.shape[self.randint(0, len(self.shape)) :] if self.seldom() else self.shape
        return self.tensor([1 if self.seldom() else size for size in shape], dtype)

    def number(self):
        return 2 if self.plain else self.choice(NUMBERS)

    def either(self):
        return self.other() if self.random() < 0.5 else self.number()

    def dim(self):
        return self.randrange(-len(self.shape), len(self.shape)) if self.shape else 0

    def dims(self):
        return self.choice([[], None, [0, -1]]) if self.seldom() else [self.dim()]

    def indices(self, limit, shape=None):
        tensor = self.tensor([self.size()] if shape is None else shape, th.int32 if self.seldom() else th.int64)
        tensor.limit = max(limit, 1)
        return tensor

    def options(self, **options):
        return {name: value for name, value in options.items() if not self.plain and self.random() < 0.3}

    def arguments(self, name):
        x, keepdim, dtype = self.tensor(), self.random() < 0.5, self.choice(DTYPES)
        match name:
            case "abs" | "exp" | "log" | "reciprocal" | "sqrt" | "tanh" | "neg":
                return (x,), {}
            case "bitwise_and" | "bitwise_or" | "bitwise_not":
                x = x.bool() if self.plain else x
                return (x,) if name == "bitwise_not" else (x, x.clone() if self.plain else self.either()), {}
            case "add" | "sub" | "rsub":
                return (x, self.either()), self.options(alpha=self.choice([0, 2, -0.5]))
            case "div":
                return (x, self.either()), self.options(rounding_mode=self.choice([None, "floor", "trunc"]))
            case "mul" | "pow" | "remainder" | "floor_divide" | "lt" | "le" | "gt" | "ge" | "eq" | "clamp_min":
                return (self.number(), x) if self.seldom() else (x, self.either()), {}
            case "minimum" | "maximum" | "copy" | "copysign":
                return (x, self.other()), {}
            case "addcmul":
                return (x, self.other(), self.other()), self.options(value=self.choice([0, 2, -0.5]))
            case "clamp":
                bound = self.choice([self.other, self.number])
                return (x, None if self.seldom() else bound(), None if self.seldom() else bound()), {}
            case "where":
                return (self.other(th.bool), self.either(), self.either()), {}
            case "clone":
                return (x,), self.options(memory_format=th.contiguous_format)
            case "_to_copy":
                return (x,), {"dtype": th.float64 if self.plain else dtype}
            case "zeros":
                return (self.shape,), {"dtype": self.dtype}
            case "cat" | "stack":
                return (
                    [x, *(self.tensor([0] if self.seldom() else None) for _ in range(self.randrange(3)))],
                    self.dim(),
                ), {}
            case "index_select":
                dim = self.dim()
                return (x, dim, self.indices(x.shape[dim] if x.ndim else 1, [] if self.seldom() else None)), {}
            case "take":
                return (x, self.indices(x.numel(), self.shape)), {}
            case "index_put":
                rows = [None] * self.seldom() + [self.indices(min(self.shape, default=1), [] if self.seldom() else [1])]
                rows = [self.tensor(self.shape[:1], th.bool)] if self.seldom() else rows
                return (x, rows, self.tensor([] if self.seldom() else self.shape[1:]), self.seldom()), {}
            case "mm" | "addmm":
                self.shape, inner = [self.size(), self.size()], self.size()
                factors = self.tensor([self.shape[0], inner]), self.tensor([inner, self.shape[1]])
                return (factors, {}) if name == "mm" else ((self.other(), *factors), self.options(alpha=2, beta=0))
            case "sum" | "mean":
                return self.choice([(x,), (x, self.dims(), keepdim)]), self.options(dtype=dtype)
            case "amin" | "amax":
                return self.choice([(x,), (x, self.dims(), keepdim)]), {}
            case "min" | "max":
                return self.choice([(x, self.dim()), (x, self.other())]) if self.seldom() else (x,), {}
            case "argmax":
                return self.choice([(x,), (x, None, keepdim), (x, self.dim(), keepdim)]), {}
        pytest.fail(f"no arguments for {name}")


def agrees_in_numpy(name, args, kwargs):
    """Whether NumPy took the call. It must then agree with torch, also once the operands hold other values."""
    op, tensors = getattr(aten, name), [each for each in tree_leaves(args) if isinstance(each, th.Tensor)]
    calls = None
    for _ in range(3):
        for tensor in tensors:
            fill(tensor)
        try:
            if name.endswith("_") and 0 in args[0].stride():
                return False
            expected = op(*tree_map_only(th.Tensor, th.clone, args), **kwargs)
        except (RuntimeError, IndexError, TypeError, ValueError, AttributeError):
            return False
        with np.errstate(all="ignore"):
            if calls is None:
                out = args[0] if name.endswith("_") else tree_map_only(th.Tensor, th.empty_like, expected)
                if (calls := run_in_numpy(name, args, kwargs, out)) is None:
                    return False
            else:
                for call in calls:
                    call()
        agrees = th.allclose(out, expected, 1e-5, 1e-6, True) if out.is_floating_point() else out.equal(expected)
        assert agrees, f"{name}{args} {kwargs} gave {out}, not {expected}"
    return True


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_agrees_with_torch_and_takes_the_plain_calls(name):
    th.manual_seed(0)
    draw = Draw(0)
    forms = [form for form in (name, f"{name}_") if hasattr(aten, form)]
    for _ in range(4):
        draw.start(plain=True)
        assert agrees_in_numpy("index_put_" if name == "index_put" else name, *draw.arguments(name))
    n_taken = 0
    for _ in range(N_DRAWS):
        draw.start(plain=False)
        n_taken += agrees_in_numpy(draw.choice(forms), *draw.arguments(name))
    assert n_taken >= 3


def assert_recording_is_exact(function, *values):
    inputs = [each.clone() for each in values]
    recorded = Recorded(lambda: function(*inputs))
    for _ in range(2):
        th.testing.assert_close(recorded(), function(*values), rtol=0, atol=0, equal_nan=True)


def test_equal_numbers_do_not_differ_from_their_mean():
    assert_recording_is_exact(
        lambda x: th.cat([x[:, :n].mean(1) for n in range(1, 30)]), th.arange(9.0).repeat(30, 1).T
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x / 0).sign(),
        lambda x: x.clone().addmm_(x, x),
        lambda x: (y := x.clone()).clamp_(x + 1, y),
        lambda x: x[:1, :1] @ (x[:1] / 0),
        lambda x: th.complex(x, x).conj().imag + 1,
        lambda x: (x.half() / 1024 * 1e5).float(),
        lambda x: th.add(y := x.clone(), x, out=y),
        lambda x: x.max(1).indices + x.sort(0).values,
    ],
    ids=["sign", "addmm_", "clamp_", "lone factor", "lazy negation", "half", "out", "unused results"],
)
def test_a_recording_is_right_where_numpy_would_differ(function):
    assert_recording_is_exact(function, th.arange(4.0).view(2, 2))


def test_a_tensor_that_a_recording_has_read_can_still_be_resized():
    values = th.ones(3)
    assert Recorded(lambda: values + 1)().tolist() == [2, 2, 2]
    assert values.resize_(1000)[:3].tolist() == [1, 1, 1]
