"""Observations that are an array or a dict of arrays."""

from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np
from gymnasium import spaces

Observation = np.ndarray | dict[str, np.ndarray]


def is_image(space: spaces.Space) -> TypeGuard[spaces.Box]:
    """Unlike SB3's test, this takes any dtype and any bounds."""
    return isinstance(space, spaces.Box) and len(space.shape) == 3


def has_images(space: spaces.Space) -> bool:
    return any(map(is_image, space_parts(space)))


def space_parts(space: spaces.Space) -> list[spaces.Space]:
    """A Dict's subspaces, or else the space itself."""
    return list(space.spaces.values()) if isinstance(space, spaces.Dict) else [space]


def map_parts(function: Callable[[Any], Any], obs: Any) -> Any:
    """``function`` of an array, or of each array in a dict."""
    return {key: function(part) for key, part in obs.items()} if isinstance(obs, dict) else function(obs)


def parts_of(obs: Any) -> list[Any]:
    """A dict's arrays, or else the array itself."""
    return list(obs.values()) if isinstance(obs, dict) else [obs]


def widened(space: spaces.Space) -> spaces.Space:
    """The space with MultiDiscrete parts in int64: SB3 sums ``nvec`` in its own dtype, which may overflow."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, widened(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, start=space.start)
    return space


def in_dtype_of(space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """Discrete actions in their space's dtype, without which ``space.contains`` refuses them."""
    return actions if isinstance(space, spaces.Box) else actions.astype(space.dtype, copy=False)


def single_precision(values: Any) -> Any:
    """A network's input, an array or a dict of them, without float64."""
    if isinstance(values, dict):
        return {key: single_precision(part) for key, part in values.items()}
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype == np.float64 else array
