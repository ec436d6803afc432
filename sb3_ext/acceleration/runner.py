"""Chooses the path that an agent's tensor functions run on, rebuilds them when they go stale, and falls back."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch as th
from torch import nn
from torch.utils.hooks import RemovableHandle

from sb3_ext.acceleration.cuda_graph import CudaGraphed
from sb3_ext.acceleration.modules import capture_obstacle, has_hooks, mode_matters
from sb3_ext.acceleration.optimizer import optimizer_fingerprint, optimizer_obstacle
from sb3_ext.acceleration.structure import Structure
from sb3_ext.parts import Part

MODES = ("auto", "always", "never")
Path = Literal["eager", "recorded", "compiled", "cuda_graph"]
Function = Callable[[], th.Tensor]

_FAST_PATHS: dict[str, tuple[Path, ...]] = {"cpu": ("compiled", "recorded"), "cuda": ("cuda_graph",)}
# Past this many changes to what a function is built on, "auto" stops starting up each new version.
_MAX_CHANGES = 3


@dataclass(frozen=True)
class Plan:
    """A path, and why it was chosen.

    :ivar replay: the type of device that holds the replay, such as "cpu" or "cuda"; None while there is no replay
    """

    path: Path
    reason: str
    replay: str | None = None

    def __str__(self) -> str:
        how = {"eager": "eagerly", "recorded": "from a recording", "cuda_graph": "as a CUDA graph"}
        replay = f"; the replay is in {self.replay} memory" if self.replay else ""
        return f"Running {how.get(self.path, self.path)}: {self.reason}{replay}"


def start_on_cpu(function: Function, path: Path, on_failure: Callable[[Exception], None]) -> Function:
    """Imports torch's private APIs only now, so that the eager path works whatever becomes of them."""
    if path == "recorded":
        from sb3_ext.acceleration.recorded import Recorded

        return Recorded(function, on_failure)
    from sb3_ext.acceleration import compiled

    if not compiled.has_compiler():
        raise FileNotFoundError("no C++ compiler was found")
    return compiled.compile_function(function)


class Runner(Part):
    """Owns the path of one agent. It reads no clock, so a seed gives the same run twice.

    :param calls_to_repay: for each fast path, the calls of the main function that repay its start-up
    :param max_compiled_weights: the size of network from which compiling gains too little
    """

    saved = ("expected_calls",)

    #: True during a run without callbacks, in which nobody is there to change the network between two steps.
    is_left_alone = False

    def __init__(self, calls_to_repay: dict[str, int], max_compiled_weights: float = float("inf")) -> None:
        self._calls_to_repay, self._max_compiled_weights = calls_to_repay, max_compiled_weights
        #: The calls that the present run makes, with those made before it; None if it has no budget.
        self.expected_calls: float | None = 0
        #: The calls since the model was built or loaded. Whoever makes them counts them here.
        self.n_calls = 0
        self.plan = Plan("eager", "")
        #: Whether the network may act differently in train and eval mode.
        self.mode_matters = True
        self.has_hooks = False
        #: From 1 up, each new plan is printed.
        self.verbose = 0
        self._failures: dict[str, str] = {}
        self._n_changes = 0
        self._networks: tuple[nn.Module, ...] = ()
        self._structures: list[Structure] = []
        self._planned_for: tuple = ()
        self._built: dict[str, tuple[tuple, tuple, Any]] = {}

    def expect(self, n_calls: float | None) -> None:
        """Start a run of so many calls, or of an unknown number."""
        self.expected_calls = None if n_calls is None else self.n_calls + n_calls
        self._planned_for = ()

    def expect_at_least(self, n_calls: float) -> None:
        """Resume a run with this budget, on the path that it began on."""
        self.expected_calls, self._planned_for = max(self.expected_calls or 0, n_calls), ()

    def check(
        self,
        mode: str,
        networks: tuple[nn.Module, ...],
        optimizer: th.optim.Optimizer | None = None,
        obstacle: str | None = None,
    ) -> Plan:
        """Follow whatever a user has changed, and return the plan. It takes a few microseconds if nothing has.

        :param mode: the ``accelerate`` argument
        :param networks: the modules that the functions call
        :param optimizer: the one that they step, if they do
        :param obstacle: why the caller's functions cannot be accelerated, if they cannot
        """
        if not self._structures or self._networks != networks or any(map(Structure.has_changed, self._structures)):
            self._networks, self._structures = networks, list(map(Structure, networks))
            self._planned_for, self._failures = (), {}
        fingerprint = None if optimizer is None else optimizer_fingerprint(optimizer)
        is_long = self.n_calls >= self._calls_to_repay["compiled"]
        # torch numbers every hook that is registered, which makes for a cheap sign that there may be a new one.
        situation = (mode, fingerprint, obstacle, is_long, RemovableHandle.next_id)
        if situation != self._planned_for:
            self._mode, self._fingerprint = mode, fingerprint
            self._obstacle = obstacle or (optimizer and optimizer_obstacle(optimizer))
            self.mode_matters, self.has_hooks = any(map(mode_matters, networks)), any(map(has_hooks, networks))
            self._choose()
            self._planned_for = situation
        return self.plan

    @contextmanager
    def left_alone(self, is_left_alone: bool) -> Iterator[None]:
        self.is_left_alone = is_left_alone
        try:
            yield
        finally:
            self.is_left_alone = False

    def check_acting(
        self, mode: str, networks: tuple[nn.Module, ...], optimizer: th.optim.Optimizer | None = None
    ) -> None:
        """``check`` for a function that only calls the first network. Other changes can wait for the next update."""
        planned = self._planned_for
        if planned and self.is_left_alone:
            return
        is_current = planned and planned[0] == mode and planned[-1] == RemovableHandle.next_id
        if not is_current or self._networks != networks or self._structures[0].has_changed():
            self.check(mode, networks, optimizer)

    def _choose(self) -> None:
        parameters = list(self._networks[0].parameters())
        device_type = parameters[0].device.type
        fast_paths = _FAST_PATHS.get(device_type, ())
        obstacle = self._obstacle or ("the network has hooks" if self.has_hooks else None)
        if not fast_paths:
            obstacle = f"there is no fast path for {device_type} devices"
        if self._mode == "never":
            plan = Plan("eager", 'accelerate="never"')
        elif self._mode == "always":
            if obstacle:
                raise ValueError(f'accelerate="always" cannot be honoured: {obstacle}; use "auto" or "never"')
            plan = Plan(fast_paths[0], 'accelerate="always"')
        elif self._n_changes > _MAX_CHANGES:
            plan = Plan("eager", "settings that the update is built on keep changing")
        elif obstacle := obstacle or next(filter(None, map(capture_obstacle, self._networks)), None):
            plan = Plan("eager", obstacle)
        else:
            plan = self._quickest(fast_paths, parameters)
        if self.verbose >= 1 and plan != self.plan:
            print(plan)
        self.plan = plan

    def _quickest(self, fast_paths: Sequence[Path], parameters: Sequence[th.Tensor]) -> Plan:
        first = self._drawback(fast_paths[0], parameters)
        if first is None:
            return Plan(fast_paths[0], "the run is long enough to repay the start-up")
        for path in fast_paths[1:]:
            if self._drawback(path, parameters) is None:
                return Plan(path, f"not {fast_paths[0]}, because {first}")
        return Plan("eager", self._failures.get(fast_paths[-1], first))

    def _drawback(self, path: Path, parameters: Sequence[th.Tensor]) -> str | None:
        expected = self.expected_calls
        if expected is None:
            # A loop with no budget gets a start-up of milliseconds at once, and one of seconds when it has earned it.
            expected = self.n_calls if path == "compiled" else float("inf")
        if path in self._failures:
            return self._failures[path]
        if expected < self._calls_to_repay[path]:
            return "the run is too short to repay the start-up"
        if path == "compiled" and sum(map(th.numel, parameters)) > self._max_compiled_weights:
            return "the network is too large for compiling to pay"
        return None

    def get[Built](self, name: str, build: Callable[[], Built], constants: tuple, inputs: tuple = ()) -> Built:
        """What ``build`` makes, made anew if the path, the network, the optimizer or one of the keys has changed.

        :param constants: the settings that it is built on
        :param inputs: whatever tells which tensors it reads. Changes to these are not held against the user.
        """
        constants, inputs = (constants, self._structures, self._fingerprint), (inputs, self.plan.path)
        before = self._built.get(name)
        if before is not None and before[0] == constants and before[1] == inputs:
            return before[2]
        if before is not None and before[0] != constants and self.plan.path != "eager":
            # One change makes every function stale, and is counted once.
            self._built.clear()
            self._n_changes += 1
            self._choose()
        self._built.pop(name, None)
        built = build()
        self._built[name] = constants, (inputs[0], self.plan.path), built
        return built

    def forget(self) -> None:
        """Let go of the functions, and so of the tensors that they read."""
        self._built.clear()

    def accelerate(self, function: Function, watched: Sequence[th.Tensor]) -> Function:
        """``function`` on the quickest path that works. This does not call it.

        :param watched: the parameters that the function reads
        """
        while self.plan.path != "eager":
            try:
                if self.plan.path == "cuda_graph":
                    return CudaGraphed(function, watched[0].device, watched, self._give_up)
                return start_on_cpu(function, self.plan.path, self._give_up)
            except Exception as error:
                self._give_up(error)
        return function

    def _give_up(self, error: Exception) -> None:
        path, cause = self.plan.path, str(error).partition("\n")[0]
        lacks_compiler = path == "compiled" and cause == "no C++ compiler was found"
        failure = cause if lacks_compiler else f"{'compiling' if path == 'compiled' else 'capturing'} failed ({cause})"
        if self._mode == "always":
            raise (ValueError if lacks_compiler else RuntimeError)(
                f'accelerate="always" cannot be honoured: {failure}; use "auto" or "never"'
            ) from error
        self._failures[path] = failure
        self._choose()
        # A short run loses too little to be worth a warning.
        if path != "recorded" and not lacks_compiler:
            warnings.warn(str(self.plan), stacklevel=3)

    def __getstate__(self) -> dict[str, Any]:
        # The functions are bound to this model's tensors, so a copy of the model builds its own.
        return vars(self) | {
            "_built": {},
            "_structures": [],
            "_planned_for": (),
            "is_left_alone": False,
            "_fingerprint": None,
        }
