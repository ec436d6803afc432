"""Convolutional encoders, for ``policy_kwargs=dict(features_extractor_class=...)``.

Unlike SB3's ``NatureCNN`` they end before the hidden layer. That layer comes from ``net_arch``, so ``noisy``
reaches it, as in the papers.
"""

from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import Tensor, nn

from sb3_ext.acceleration import capture_safe
from sb3_ext.observations import is_image


def has_channels_last(space: spaces.Box) -> bool:
    """SB3 has moved the channels of uint8 images to the front. In other grids they come last unless fewest first."""
    return not is_image_space(space) and space.shape[0] >= min(space.shape[1:])


def image_size(space: spaces.Box) -> tuple[int, ...]:
    return space.shape[:2] if has_channels_last(space) else space.shape[1:]


def is_small_image(space: spaces.Space) -> bool:
    """Whether the space is of images too small to get through the Nature CNN's convolutions."""
    return is_image(space) and min(image_size(space)) < 36


def _convolutions(n_channels: int, *layers: tuple[int, int, int], padding: int = 0) -> list[nn.Module]:
    """A convolution and a ReLU for each (channels, kernel size, stride)."""
    modules: list[nn.Module] = []
    for n_out, kernel_size, stride in layers:
        modules += [nn.Conv2d(n_channels, n_out, kernel_size, stride, padding), nn.ReLU()]
        n_channels = n_out
    return modules


class ConvolutionalEncoder(BaseFeaturesExtractor):
    """Flattens what ``make_layers`` makes of an image."""

    #: What the Q-learning agents use when ``net_arch`` is not given.
    default_net_arch: ClassVar[list[int]]

    def __init__(self, observation_space: spaces.Box) -> None:
        name = type(self).__name__
        if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 3:
            raise ValueError(f'{name} needs images, but the observations are {observation_space}; use "MlpPolicy"')
        super().__init__(observation_space, features_dim=1)
        self._channels_last = has_channels_last(observation_space)
        self._size = image_size(observation_space)
        self.cnn = nn.Sequential(*self.make_layers(observation_space.shape[2 if self._channels_last else 0]))
        try:
            with th.no_grad():
                self._features_dim = self(th.zeros(1, *observation_space.shape)).shape[1]
        except RuntimeError as error:
            raise ValueError(f"Images of size {self._size} are too small for {name}; use GridCNN") from error

    def make_layers(self, n_channels: int) -> list[nn.Module]:
        raise NotImplementedError

    def forward(self, observations: Tensor) -> Tensor:
        return self.cnn(observations.permute(0, 3, 1, 2) if self._channels_last else observations).flatten(1)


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


@capture_safe
class CombinedGridExtractor(CombinedExtractor):
    """SB3's extractor for Dict observations, with a ``GridCNN`` for each small image. It takes the same arguments."""

    def __init__(self, observation_space: spaces.Dict, **kwargs: Any) -> None:
        parts: dict[str, Any] = observation_space.spaces
        super().__init__(spaces.Dict({key: part for key, part in parts.items() if not is_small_image(part)}), **kwargs)
        for key, part in parts.items():
            if is_small_image(part):
                self.extractors[key] = grid = GridCNN(part)
                self._features_dim += grid.features_dim
