"""Observations that are an array or a dict of arrays."""

import numpy as np
from gymnasium import spaces

Observation = np.ndarray | dict[str, np.ndarray]


def space_parts(space: spaces.Space) -> list[spaces.Space]:
    """A Dict's subspaces, or else the space itself."""
    return list(space.spaces.values()) if isinstance(space, spaces.Dict) else [space]
