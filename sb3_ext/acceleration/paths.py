"""Chooses the path that a function runs on."""

import warnings
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch as th

from sb3_ext.acceleration.compiled import compile_function, has_compiler
from sb3_ext.acceleration.cuda_graph import CudaGraphed

MODES = ("auto", "always", "never")


class Plan(NamedTuple):
    """A path and why it was chosen. With ``required``, failing to take it is an error."""

    path: Literal["eager", "compiled", "cuda_graph"]
    reason: str
    required: bool = False

    def __str__(self) -> str:
        how = {"eager": "eagerly", "compiled": "compiled", "cuda_graph": "as a CUDA graph"}[self.path]
        return f"Running {how}: {self.reason}"


def make_plan(mode: str, device: th.device, *, obstacle: str | None = None, doubt: str | None = None) -> Plan:
    """Turn the ``accelerate`` argument into a path.

    :param obstacle: why acceleration is impossible, if it is
    :param doubt: why it may be unsafe or not pay, which only ``"always"`` overrules
    """
    if mode == "never":
        return Plan("eager", 'accelerate="never"')
    if mode == "auto" and (reason := obstacle or doubt):
        return Plan("eager", reason)
    if device.type not in ("cpu", "cuda"):
        obstacle = f"there is no fast path for {device.type} devices"
    elif device.type == "cpu" and not has_compiler():
        obstacle = "no C++ compiler was found"
    if obstacle and mode == "always":
        raise ValueError(f'accelerate="always" cannot be honoured: {obstacle}; use "auto" or "never"')
    if obstacle:
        return Plan("eager", obstacle)
    path: Literal["compiled", "cuda_graph"] = "compiled" if device.type == "cpu" else "cuda_graph"
    if mode == "always":
        return Plan(path, 'accelerate="always"', required=True)
    return Plan(path, "the run is long enough to repay the start-up")


def accelerate(
    function: Callable[[], th.Tensor], plan: Plan, device: th.device, watched: Sequence[th.Tensor] = ()
) -> Callable[[], th.Tensor]:
    """Return ``function`` on the plan's path. This does not call it.

    :param watched: the parameters that the function reads
    """

    def give_up(error: Exception) -> None:
        failure = f"{'compiling' if plan.path == 'compiled' else 'capturing'} failed ({error})"
        if plan.required:
            raise RuntimeError(f'accelerate="always" cannot be honoured: {failure}') from error
        warnings.warn(f"Running eagerly, because {failure}", stacklevel=3)

    if plan.path == "cuda_graph":
        return CudaGraphed(function, device, watched, give_up)
    if plan.path == "compiled":
        try:
            return compile_function(function)
        except Exception as error:
            give_up(error)
    return function
