"""Convolutional encoders, for ``policy_kwargs=dict(features_extractor_class=...)``.

Unlike SB3's ``NatureCNN`` they end before the hidden layer. That layer comes from ``net_arch``, so ``noisy``
reaches it, as in the papers.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import Tensor, nn

from sb3_ext.acceleration import capture_safe
from sb3_ext.nn.channels import channel_axis_of, clear_channel_axis, image_size, shortest_end
from sb3_ext.observations import is_image, space_parts


def is_small_image(space: spaces.Space, channel_axis: int | None = None) -> bool:
    """Whether the space is of images too small to get through the Nature CNN's convolutions."""
    return is_image(space) and min(image_size(space, channel_axis)) < 36


def has_large_images(space: spaces.Space) -> bool:
    """Whether the observations have a part like Atari's screen, as opposed to a grid or a board."""
    return any(is_image(part) and not is_small_image(part) for part in space_parts(space))


def _convolutions(n_channels: int, *layers: tuple[int, int, int], padding: int = 0) -> list[nn.Module]:
    """A convolution and a ReLU for each (channels, kernel size, stride)."""
    modules: list[nn.Module] = []
    for n_out, kernel_size, stride in layers:
        modules += [nn.Conv2d(n_channels, n_out, kernel_size, stride, padding), nn.ReLU()]
        n_channels = n_out
    return modules


class ConvolutionalEncoder(BaseFeaturesExtractor):
    """Flattens what ``make_layers`` makes of an image.

    :param observation_space: a Box with three axes
    :param channel_axis: the axis of that space which has the channels; by default it is read off the shape
    """

    #: What the Q-learning agents use when ``net_arch`` is not given.
    default_net_arch: ClassVar[list[int]]

    def __init__(self, observation_space: spaces.Box, channel_axis: int | None = None) -> None:
        name = type(self).__name__
        if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 3:
            raise ValueError(f'{name} needs images, but the observations are {observation_space}; use "MlpPolicy"')
        super().__init__(observation_space, features_dim=1)
        self.channel_axis = channel_axis_of(observation_space, channel_axis)
        self._size = image_size(observation_space, self.channel_axis)
        if channel_axis is None and clear_channel_axis(observation_space) is None:
            moved = " (SB3 may have moved the env's last axis to the front)" * is_image_space(observation_space)
            warnings.warn(
                f"It is unclear which axis of the shape {observation_space.shape}{moved} has the channels, so {name} "
                f"takes axis {self.channel_axis}. Say which with "
                "policy_kwargs=dict(features_extractor_kwargs=dict(channel_axis=...))",
                stacklevel=2,
            )
        self.cnn = nn.Sequential(*self.make_layers(observation_space.shape[self.channel_axis]))
        try:
            with th.no_grad():
                self._features_dim = self(th.zeros(1, *observation_space.shape)).shape[1]
        except RuntimeError as error:
            raise ValueError(f"Images of size {self._size} are too small for {name}; use GridCNN") from error

    def make_layers(self, n_channels: int) -> list[nn.Module]:
        raise NotImplementedError

    def forward(self, observations: Tensor) -> Tensor:
        return self.cnn(observations.movedim(self.channel_axis + 1, 1) if self.channel_axis else observations).flatten(
            1
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A network's own file pickles its encoder, which in format 1 has a flag in place of the axis.
        super().__setstate__({"channel_axis": 2 if state.get("_channels_last") else 0} | state)


@capture_safe
class NatureConvolutions(ConvolutionalEncoder):
    """The three convolutions of Mnih et al. 2015."""

    default_net_arch: ClassVar[list[int]] = [512]

    def make_layers(self, n_channels: int) -> list[nn.Module]:
        return _convolutions(n_channels, (32, 8, 4), (64, 4, 2), (64, 3, 1))


@capture_safe
class DataEfficientCNN(ConvolutionalEncoder):
    """The two 5×5 convolutions of stride 5 in data-efficient Rainbow (van Hasselt et al. 2019)."""

    default_net_arch: ClassVar[list[int]] = [256]

    def make_layers(self, n_channels: int) -> list[nn.Module]:
        return _convolutions(n_channels, (32, 5, 5), (64, 5, 5))


@capture_safe
class GridCNN(ConvolutionalEncoder):
    """One 3×3 convolution of 16 channels, as in MinAtar (Young and Tian 2019), for grids too small for the others."""

    default_net_arch: ClassVar[list[int]] = [128]

    def make_layers(self, n_channels: int) -> list[nn.Module]:
        return _convolutions(n_channels, (16, 3, 1), padding=int(min(self._size) < 3))


def _own_encoders(space: spaces.Dict, channel_axis: Any) -> dict[str, tuple[Any, int | None]]:
    """For each image that ``CombinedExtractor`` would get wrong, our encoder and the axis that was given."""
    images = {key: part for key, part in space.spaces.items() if is_image(part)}
    axes = channel_axis if isinstance(channel_axis, dict) else dict.fromkeys(images, channel_axis)
    if channel_axis is not None and not (images and axes.keys() <= images.keys()):
        raise ValueError(f"channel_axis ({channel_axis!r}) applies only to the grids, whose keys are {list(images)}")
    encoders = {key: default_encoder(NatureCNN, part, axes.get(key)) for key, part in images.items()}
    return {
        key: (encoder, axes.get(key))
        for key, encoder in encoders.items()
        if encoder is GridCNN or (is_image_space(images[key]) and channel_axis_of(images[key], axes.get(key)))
    }


@capture_safe
class CombinedGridExtractor(CombinedExtractor):
    """SB3's extractor for Dict observations, with our encoders for images that are small or not channels first.

    :param observation_space: a Dict
    :param channel_axis: for all images, or a dict with an axis for some of their keys
    :param kwargs: ``CombinedExtractor``'s
    """

    def __init__(
        self, observation_space: spaces.Dict, channel_axis: int | dict[str, int] | None = None, **kwargs: Any
    ) -> None:
        parts, own = observation_space.spaces, _own_encoders(observation_space, channel_axis)
        super().__init__(spaces.Dict({key: part for key, part in parts.items() if key not in own}), **kwargs)
        for key, (encoder, axis) in own.items():
            self.extractors[key] = extractor = encoder(parts[key], axis)
            self._features_dim += extractor.features_dim


def default_encoder(stock: Any, space: spaces.Space, channel_axis: Any = None) -> type[BaseFeaturesExtractor]:
    """``stock``, which is ``NatureCNN`` or ``CombinedExtractor``, or ours where that one would not do."""
    if stock is CombinedExtractor:
        if not isinstance(space, spaces.Dict):
            raise ValueError(f'"MultiInputPolicy" needs a Dict, but the observations are {space}; use "MlpPolicy"')
        return CombinedGridExtractor if _own_encoders(space, channel_axis) or channel_axis is not None else stock
    if not is_image(space):
        raise ValueError(f'"CnnPolicy" needs images, but the observations are {space}; use "MlpPolicy"')
    if is_small_image(space, channel_axis):
        return GridCNN
    return NatureConvolutions if channel_axis is not None or channel_axis_of(space) else stock


def with_channel_axis(
    defaults: dict[str, Any], space: spaces.Space, policy_kwargs: dict[str, Any], read: Callable[[spaces.Box], int]
) -> dict[str, Any]:
    """A model's policy defaults, with the axis written down wherever it is not plainly the shortest end.

    A new model calls this with ``channel_axis_of``. A loaded one calls it with ``shortest_end``: if it has no axis
    written down, that is how it was trained.
    """
    encoder: Any = (defaults | policy_kwargs).get("features_extractor_class")
    given = (policy_kwargs | defaults).get("features_extractor_kwargs") or {}
    is_ours = isinstance(encoder, type) and issubclass(encoder, ConvolutionalEncoder | CombinedGridExtractor)
    if not is_ours or "channel_axis" in given or "channel_axis" not in inspect.signature(encoder).parameters:
        return defaults
    parts: dict[Any, Any] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    axes = {
        key: read(part) for key, part in parts.items() if is_image(part) and channel_axis_of(part) != shortest_end(part)
    }
    return (
        defaults | {"features_extractor_kwargs": given | {"channel_axis": axes.get(None, axes)}} if axes else defaults
    )
