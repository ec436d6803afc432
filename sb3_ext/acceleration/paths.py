"""Chooses the path that a function runs on."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch as th

from sb3_ext.acceleration.compiled import compile_function, has_compiler
from sb3_ext.acceleration.cuda_graph import CudaGraphed
from sb3_ext.acceleration.recorded import Recorded

MODES = ("auto", "always", "never")


@dataclass
class Plan:
    """A path and why it was chosen. Failing to take it makes it eager, or with ``required`` is an error."""

    path: Literal["eager", "recorded", "compiled", "cuda_graph"]
    reason: str
    required: bool = False
    failed: bool = False

    def __str__(self) -> str:
        how = {"eager": "eagerly", "recorded": "from a recording", "cuda_graph": "as a CUDA graph"}
        return f"Running {how.get(self.path, self.path)}: {self.reason}"


def make_plan(
    mode: str, device: th.device, drawbacks: Mapping[str, str], *, obstacle: str | None = None, doubt: str | None = None
) -> Plan:
    """Turn the ``accelerate`` argument into a path.

    :param drawbacks: the paths that would not pay, and why
    :param obstacle: why acceleration is impossible, if it is
    :param doubt: why it may be unsafe. ``"always"`` overrules this and the drawbacks
    """
    if mode == "never":
        return Plan("eager", 'accelerate="never"')
    if device.type not in ("cpu", "cuda"):
        obstacle = f"there is no fast path for {device.type} devices"
    fastest: Literal["compiled", "cuda_graph"] = "compiled" if device.type == "cpu" else "cuda_graph"
    if mode == "always":
        if reason := obstacle or _missing_for(fastest):
            raise ValueError(f'accelerate="always" cannot be honoured: {reason}; use "auto" or "never"')
        return Plan(fastest, 'accelerate="always"', required=True)
    if reason := obstacle or doubt:
        return Plan("eager", reason)
    if not (reason := drawbacks.get(fastest) or _missing_for(fastest)):
        return Plan(fastest, "the run is long enough to repay the start-up")
    if fastest == "compiled" and "recorded" not in drawbacks:
        return Plan("recorded", f"not compiled, because {reason}")
    return Plan("eager", reason)


def _missing_for(path: str) -> str | None:
    return "no C++ compiler was found" if path == "compiled" and not has_compiler() else None


def accelerate(
    function: Callable[[], th.Tensor], plan: Plan, device: th.device, watched: Sequence[th.Tensor] = ()
) -> Callable[[], th.Tensor]:
    """Return ``function`` on the plan's path. This does not call it.

    :param watched: the parameters that the function reads
    """

    def give_up(error: Exception) -> None:
        cause = str(error).partition("\n")[0]
        failure = f"{'compiling' if plan.path == 'compiled' else 'capturing'} failed ({cause})"
        if plan.required:
            raise RuntimeError(f'accelerate="always" cannot be honoured: {failure}') from error
        if plan.path != "recorded":
            # A short run loses too little to be worth a warning.
            warnings.warn(f"Running eagerly, because {failure}", stacklevel=3)
        plan.path, plan.reason, plan.failed = "eager", failure, True

    if plan.path == "cuda_graph":
        return CudaGraphed(function, device, watched, give_up)
    if plan.path != "eager":
        try:
            return compile_function(function) if plan.path == "compiled" else Recorded(function)
        except Exception as error:
            give_up(error)
    return function
