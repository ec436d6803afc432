"""Random shifts of images in the update (Kostrikov et al. 2021)."""

from typing import Any

import torch as th
from torch import Tensor

#: The largest shift, as a share of the image's side: 4 pixels of Atari's 84, and never less than one.
LARGEST_SHIFT = 4 / 84


def shifted(images: Tensor, uniforms: Tensor, channel_axis: int) -> Tensor:
    """Each image moved by a whole number of pixels, with its edge repeated into the gap.

    :param images: (batch, ...), with three more axes
    :param uniforms: (batch, 2), in [0, 1), which choose among the shifts down and across
    :param channel_axis: which of an image's three axes has the channels
    """
    images = images.movedim(channel_axis + 1, 1)
    n_images, n_channels, height, width = images.shape
    reaches = [max(round(size * LARGEST_SHIFT), 1) for size in (height, width)]
    down, across = (
        (uniform * (2 * reach + 1)).long().clamp(max=2 * reach).view(-1, 1, 1)
        for reach, uniform in zip(reaches, uniforms.unbind(dim=1), strict=True)
    )
    # Each new row is a run of a padded old one. Copying runs is far quicker than looking up each pixel.
    left, right = (edge.expand(-1, -1, -1, reaches[1]) for edge in (images[..., :1], images[..., -1:]))
    padded = th.cat([left, images, right], dim=3)
    planes = th.arange(n_images * n_channels, device=images.device).view(n_images, n_channels, 1)
    rows = (th.arange(height, device=images.device) + down - reaches[0]).clamp(0, height - 1)
    starts = (planes * height + rows) * padded.shape[3] + across
    runs = padded.flatten().as_strided((padded.numel() - width + 1, width), (1, 1))
    moved = runs.index_select(0, starts.flatten())
    return moved.view(images.shape).movedim(1, channel_axis + 1)


def augmented(obs: Any, uniforms: Tensor, channel_axes: dict[str | None, int]) -> Any:
    """:param channel_axes: for each part that is an image; None stands for a whole array"""
    parts: dict[Any, Tensor] = obs if isinstance(obs, dict) else {None: obs}
    parts = parts | {key: shifted(parts[key], uniforms, axis) for key, axis in channel_axes.items()}
    return parts.get(None, parts)
