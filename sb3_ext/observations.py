"""Observations that are an array or a dict of arrays."""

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


def single_precision(values: Any) -> Any:
    """A network's input, an array or a dict of them, without float64."""
    if isinstance(values, dict):
        return {key: single_precision(part) for key, part in values.items()}
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype == np.float64 else array
