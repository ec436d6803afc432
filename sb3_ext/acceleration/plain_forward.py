"""A proof, from its bytecode, that a user's ``forward`` is the same tensor code at every call.

It holds if the method assigns only to local variables, and every name in it is torch itself, a pure operation from
the list below, or something that ``Structure`` watches: a submodule, a parameter, a buffer or a plain attribute, such
as a number. Nothing is left that could change unseen between calls: no counter, no ``training`` flag, no random
number, no list or global. A branch on a tensor's value passes here, and is caught when the function is traced.
"""

import builtins
import dis
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch as th
from torch import nn

_LIBRARIES = (th, nn, nn.functional)
_PURE = frozenset(
    """
    nn functional enumerate len list range tuple zip append items keys values
    shape size dim float long view reshape flatten unflatten permute transpose squeeze unsqueeze contiguous expand
    cat concat concatenate stack chunk split unbind sum mean amax amin abs sqrt square exp log log1p sin cos sign
    clamp clip relu leaky_relu elu gelu silu mish softplus tanh sigmoid softmax log_softmax normalize one_hot
    pow rsqrt std var min max minimum maximum where matmul linear layer_norm rms_norm
    max_pool2d avg_pool2d adaptive_avg_pool2d
    """.split()  # noqa: SIM905
)
_PLAIN = (bool, int, float, str, type(None), np.int32, np.int64, np.float32, np.float64, th.dtype)
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_")


@cache
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]] | None:
    """The globals and the attributes that the code reads, or None if it writes outside its local variables."""
    instructions = list(dis.get_instructions(code))
    nested = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    if None in nested or any(instruction.opname.startswith(_WRITES) for instruction in instructions):
        return None
    global_names = frozenset(i.argval for i in instructions if i.opname == "LOAD_GLOBAL")
    attributes = frozenset(i.argval for i in instructions if i.opcode in dis.hasname and i.opname != "LOAD_GLOBAL")
    inner = [names for names in nested if names]
    return global_names.union(*(names[0] for names in inner)), attributes.union(*(names[1] for names in inner))


def is_plain(value: Any) -> bool:
    """Whether the value can change only by being replaced."""
    return all(map(is_plain, value)) if type(value) in (tuple, th.Size) else type(value) in _PLAIN


def attributes_read(module: nn.Module) -> frozenset[str] | None:
    """The attributes that the module's ``forward`` names, or None if the proof fails. Submodules need their own."""
    cls = type(module)
    forward = cls.forward
    if not isinstance(forward, FunctionType) or forward.__closure__ or forward.__defaults__ or forward.__kwdefaults__:
        return None
    inherited = ("__call__", "__getattr__", "__getattribute__", "train")
    if any(getattr(cls, name) is not getattr(nn.Module, name) for name in inherited):
        return None
    if (names := _names(forward.__code__)) is None:
        return None
    # The bytecode does not say whose attribute a name is, so it must be safe on every module within reach.
    reachable = list(module.modules())

    def is_fixed_global(name: str) -> bool:
        if name in forward.__globals__:
            return any(forward.__globals__[name] is library for library in _LIBRARIES)
        return name in _PURE and hasattr(builtins, name)

    def is_fixed_attribute(name: str) -> bool:
        is_held = any(name in each._modules | each._parameters | each._buffers | vars(each) for each in reachable)
        return name != "training" and (is_held or name in _PURE) and all(_is_fixed(each, name) for each in reachable)

    return names[1] if all(map(is_fixed_global, names[0])) and all(map(is_fixed_attribute, names[1])) else None


def _is_fixed(module: nn.Module, name: str) -> bool:
    """Whether the module lacks the attribute, holds it where it can be watched, or has it as torch's pure method."""
    classes = [cls for cls in type(module).__mro__ if name in vars(cls)]
    is_torchs = all(name in _PURE and cls.__module__.startswith("torch.nn.") for cls in classes)
    return is_torchs and is_plain(vars(module).get(name))
