"""What a tensor function can ask about the way that it is being run."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch as th

#: None outside a trace.
FUSING: ContextVar[bool | None] = ContextVar("fusing", default=None)


def is_tracing() -> bool:
    return FUSING.get() is not None


def is_fusing() -> bool:
    """Whether the calling code is being traced for Inductor, which fuses elementwise operations."""
    return bool(FUSING.get())


def no_autograd(stateless: bool = True) -> AbstractContextManager:
    """Like ``no_grad`` but cheaper for each operation. A backward pass must not need the tensors made inside.

    :param stateless: false if a module inside might keep a tensor for later, which gets plain ``no_grad``
    """
    if not stateless or FUSING.get() is not None:
        return th.no_grad()
    try:
        # Unlike ``th.inference_mode``, this enters and leaves in one C call, so Ctrl-C cannot leave the mode on.
        return th._C._InferenceMode(True)
    except Exception:
        # The name is private, and the eager path must outlive it.
        return th.no_grad()
