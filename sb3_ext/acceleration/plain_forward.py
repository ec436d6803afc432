"""A proof, from its bytecode, that a user's ``forward`` is the same tensor code at every call.

It holds if the method assigns only to local variables, and every name in it is one of the module's own submodules
or parameters, torch itself, or a pure operation from the list below. Nothing is left that could change between calls:
no counter, no ``training`` flag, no random number, no buffer or attribute that a callback might replace. A branch on
a tensor's value passes here, and is caught when the function is traced.
"""

import builtins
import dis
from functools import cache
from types import CodeType, FunctionType

import torch as th
from torch import nn

_LIBRARIES = (th, nn, nn.functional)
_PURE = frozenset(
    """
    nn functional enumerate len list range tuple zip append items keys values
    shape size dim float long view reshape flatten unflatten permute transpose squeeze unsqueeze contiguous expand
    cat concat concatenate stack chunk split unbind sum mean amax amin abs sqrt square exp log log1p sin cos sign
    clamp clip relu leaky_relu elu gelu silu mish softplus tanh sigmoid softmax log_softmax normalize one_hot
    max_pool2d avg_pool2d adaptive_avg_pool2d
    """.split()  # noqa: SIM905
)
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


def has_plain_forward(module: nn.Module) -> bool:
    """Whether the proof holds for the module itself. Its submodules need their own."""
    cls = type(module)
    forward = cls.forward
    if not isinstance(forward, FunctionType) or forward.__closure__ or forward.__defaults__ or forward.__kwdefaults__:
        return False
    if any(getattr(cls, name) is not getattr(nn.Module, name) for name in ("__call__", "__getattr__", "train")):
        return False
    if (names := _names(forward.__code__)) is None:
        return False

    def is_fixed_global(name: str) -> bool:
        if name in forward.__globals__:
            return any(forward.__globals__[name] is library for library in _LIBRARIES)
        return name in _PURE and hasattr(builtins, name)

    def is_fixed_attribute(name: str) -> bool:
        if name in module._modules or name in module._parameters:
            return not hasattr(cls, name)
        return name in _PURE and getattr(cls, name, None) is getattr(nn.Module, name, None) and not is_own(name)

    def is_own(name: str) -> bool:
        return name in vars(module) or name in module._buffers

    return all(map(is_fixed_global, names[0])) and all(map(is_fixed_attribute, names[1]))
