"""The acting path that every agent collects with."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ext.acceleration import OneUpload, Runner, Staged, no_autograd
from sb3_ext.observations import Observation, map_parts

_KIND = attrgetter("dtype", "shape")


def input_kinds(obs: Observation, masks: np.ndarray | None) -> tuple:
    """An actor serves only the inputs for which this is the same as for its examples."""
    return masks is None, map_parts(_KIND, obs)


class Actor:
    """Calls a tensor function on NumPy arrays of fixed shapes, without gradients, on the runner's path.

    :param function: from the observations, then the other inputs (random numbers, masks or None), to one tensor
    :param examples: arguments like those of every later call
    :param parameters: the weights that ``function`` reads
    :param stateless: whether ``function`` is known to keep no tensor for later
    """

    def __init__(
        self,
        function: Callable[..., th.Tensor],
        examples: Sequence[Observation | None],
        runner: Runner,
        parameters: Sequence[th.Tensor],
        stateless: bool = False,
    ) -> None:
        # For each array: its position among the arguments, its key if the argument is a dict, and its place.
        self._slots: list[tuple[int, str | None, Staged]] = []

        def stage(position: int, key: str | None, example: Any) -> PyTorchObs | None:
            if example is None:
                return None
            if isinstance(example, dict):
                return {name: stage(position, name, part) for name, part in example.items()}  # type: ignore[misc]
            staged = Staged.zeros(example.shape, parameters[0].device, example.dtype)
            self._slots.append((position, key, staged))
            return staged.tensor

        inputs = [stage(position, None, example) for position, example in enumerate(examples)]

        def act() -> th.Tensor:
            with no_autograd(stateless):
                return function(*inputs)

        self._act = runner.accelerate(act, parameters)

    def read(self, position: int) -> np.ndarray:
        """What the function has left in one of its array arguments."""
        return next(staged.tensor for at, _, staged in self._slots if at == position).cpu().numpy().copy()

    def __call__(self, *arguments: Any) -> np.ndarray:
        if self._slots[0][2].is_shared:
            for position, key, staged in self._slots:
                staged.host[...] = arguments[position] if key is None else arguments[position][key]
            return self._act().numpy()
        with OneUpload():
            for position, key, staged in self._slots:
                staged.send(np.asarray(arguments[position] if key is None else arguments[position][key]))
        return self._act().cpu().numpy()
