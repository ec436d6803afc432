"""Which axis of a grid has the channels."""

import math

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space


def shortest_end(space: spaces.Box) -> int:
    """The first axis if it is the shortest or SB3 has put an image's channels there, and otherwise the last."""
    return 0 if is_image_space(space) or space.shape[0] < min(space.shape[1:]) else 2


def clear_channel_axis(space: spaces.Box) -> int | None:
    """The axis that the shape leaves no real doubt about, if there is one."""
    shape = space.shape
    if len(set(shape)) == 2:
        # Two equal sides are the board's. SB3 transposes uint8 (12, 8, 8) to (8, 12, 8), with the channels between.
        axis = next(axis for axis, size in enumerate(shape) if shape.count(size) == 1)
        return axis if axis != 1 or is_image_space(space) else None
    axis = shortest_end(space)
    gaps = [abs(math.log(size / shape[1])) for size in shape]
    return axis if shape[axis] == min(shape) and gaps[axis] > gaps[2 - axis] else None


def channel_axis_of(space: spaces.Box, given: int | None = None) -> int:
    """0, 1 or 2: the axis given, or else the likeliest."""
    if given is None:
        axis = clear_channel_axis(space)
        return shortest_end(space) if axis is None else axis
    if isinstance(given, bool) or given not in range(-3, 3):
        raise ValueError(f"channel_axis ({given!r}) must be an axis of the shape {space.shape}: 0, 1, 2 or -1")
    return int(given) % 3


def image_size(space: spaces.Box, channel_axis: int | None = None) -> tuple[int, ...]:
    """The height and the width."""
    axis = channel_axis_of(space, channel_axis)
    return space.shape[:axis] + space.shape[axis + 1 :]
