"""Observations in standard units, whatever the env's own, from statistics that are saved with the network."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_ext.acceleration import capture_safe
from sb3_ext.nn.channels import channel_axis_of
from sb3_ext.observations import is_image

#: Inputs are squashed toward this size.
BOUND = 5.0
#: Between so many spreads from the centre, where the squash has gone flat, they grow with the logarithm.
FAR, FARTHEST = 15.0, 1e5
#: The share of the deviations that count in full. Larger ones count as the largest of these.
INLIERS = 0.95
# The difference of two finite values can overflow.
_LARGEST_FLOAT = np.finfo(np.float32).max


def centre_and_spread(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's mean and typical deviation, (features,), which outliers do not move.

    Only the samples that differ from the median count toward the spread. So a flag has a spread of 1 however
    seldom it is set, where its standard deviation would be near 0. A constant has a spread of 0.

    :param samples: (n, features)
    """
    # On the host, since squares need float64's range. NumPy sorts ten times as quickly as torch.
    columns = np.sort(np.ascontiguousarray(samples.cpu().numpy().T))
    median = columns[:, (len(samples) - 1) // 2, None]
    with np.errstate(over="ignore"):
        deviations = columns - median
    n_differing = np.count_nonzero(deviations, axis=1)
    rank = len(samples) - 1 - ((1 - INLIERS) * n_differing).astype(int)
    limit = np.take_along_axis(np.sort(np.abs(deviations)), rank[:, None], axis=1).clip(max=_LARGEST_FLOAT)
    deviations = deviations.clip(-limit, limit).astype(np.float64)
    spread = np.sqrt(np.vecdot(deviations, deviations) / n_differing.clip(min=1))
    return th.from_numpy(median[:, 0] + deviations.mean(axis=1)).float(), th.from_numpy(spread).float()


@capture_safe
class BoxNormalizer(nn.Module):
    """z = (x − centre) / spread, for each feature, or for each channel of a grid, then squashed.

    The squash is BOUND · tanh(z / BOUND), with a logarithmic tail, so that rare large values stay distinct.
    A feature that has never varied gives 0, since no weight has learned what to make of it.

    :param channel_axis: for a convolution, which needs the same thing to look the same in every cell
    """

    centre: Tensor
    #: Infinite for a feature that has never varied.
    spread: Tensor
    is_fitted: Tensor

    def __init__(self, space: spaces.Box, channel_axis: int | None = None) -> None:
        super().__init__()
        self.channel_axis = channel_axis
        shape = [size if channel_axis in (None, axis) else 1 for axis, size in enumerate(space.shape)]
        self.register_buffer("centre", th.zeros(shape))
        self.register_buffer("spread", th.ones(shape))
        self.register_buffer("is_fitted", th.zeros((), dtype=th.bool))

    def forward(self, obs: Tensor) -> Tensor:
        z = (obs - self.centre) / self.spread
        return BOUND * th.tanh(z / BOUND) + z.sign() * (z.abs().clamp(FAR, FARTHEST) / FAR).log()

    def fit(self, obs: Tensor, share: float) -> None:
        """Move the statistics this share of the way to those of a batch. A feature's first are taken whole."""
        if not self.is_fitted:
            self.spread.fill_(th.inf)
            self.is_fitted.fill_(True)
        if self.channel_axis is not None:
            obs = obs.movedim(self.channel_axis + 1, -1)
        samples = obs.reshape(-1, self.centre.numel())
        centre, spread = (part.view_as(self.centre).to(obs.device) for part in centre_and_spread(samples))
        is_new = self.spread.isinf()
        self.centre.copy_(th.where(is_new, centre, self.centre.lerp(centre, share)))
        moved = th.where(is_new, spread, self.spread.lerp(spread, share))
        self.spread.copy_(th.where(spread > 0, moved, self.spread))


def convolved_axis(box: spaces.Box, key: str | None, encoder: Any) -> int | None:
    """The channel axis of a part of the observation, or None unless that goes through convolutions."""
    if key is not None and key in getattr(encoder, "extractors", ()):
        encoder = encoder.extractors[key]
    if not is_image(box) or not any(isinstance(module, nn.Conv2d) for module in encoder.modules()):
        return None
    return channel_axis_of(box, getattr(encoder, "channel_axis", None))


@capture_safe
class ObservationNormalizer(nn.Module):
    """Normalizes the Box parts of observations that SB3 has preprocessed. One-hot and binary parts have no units.

    :param encoder: the features extractor that the observations go on to
    """

    def __init__(self, space: spaces.Space, encoder: nn.Module) -> None:
        super().__init__()
        parts: dict[Any, spaces.Space] = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
        boxes = {key: part for key, part in parts.items() if isinstance(part, spaces.Box)}
        # A ModuleDict refuses some keys that a Dict space allows.
        self.keys = list(boxes)
        self.boxes: Any = nn.ModuleList(
            BoxNormalizer(box, convolved_axis(box, key, encoder)) for key, box in boxes.items()
        )

    def forward(self, obs: PyTorchObs) -> PyTorchObs:
        parts: dict[Any, Tensor] = obs if isinstance(obs, dict) else {None: obs}
        parts = parts | {key: box(parts[key]) for key, box in zip(self.keys, self.boxes, strict=True)}
        return parts.get(None, parts)

    def fit(self, obs: PyTorchObs, share: float) -> None:
        """See ``BoxNormalizer.fit``. This runs on the host, between updates."""
        for key, box in zip(self.keys, self.boxes, strict=True):
            box.fit(obs[key] if isinstance(obs, dict) else obs, share)
