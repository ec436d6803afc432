"""What ``VecNormalize`` does to observations on their way to the policy, as tensor code for ``export_onnx``."""

import pathlib
import pickle
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from torch import Tensor, nn

# VecTransposeImage moves only uint8 images, which a normalized part no longer is.
_LEAVE_NORMALIZED_PARTS = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder, vec_env.VecTransposeImage)


def named_parts(value: Any) -> dict[str, Any]:
    """A Dict space or a dict by its keys, and anything else under the name of the only input."""
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {"observation": value}


def wrappers_of(env: VecEnv | None) -> list[VecEnvWrapper]:
    """From the outermost inwards. An unpickled ``VecNormalize`` wraps nothing."""
    return [env, *wrappers_of(env.venv)] if isinstance(env, VecEnvWrapper) else []


class Normalization(nn.Module):
    """``normalizer.normalize_obs``, of each frame if ``stack`` stacks what it gives."""

    def __init__(self, normalizer: VecNormalize, stack: VecFrameStack | None, space: spaces.Space) -> None:
        super().__init__()
        stacked: Any = stack and stack.stacked_obs
        self.n_stack = stacked.n_stack if stacked else 1
        self.clip = float(normalizer.clip_obs)
        stacks = named_parts(getattr(stacked, "sub_stacked_observations", stacked))
        parts, examples = named_parts(space), named_parts(vars(normalizer).get("old_obs"))
        self.statistics: dict[str, tuple[Tensor, Tensor]] = {}
        #: For each normalized part, the age of the frame that each of its numbers belongs to. The newest has 0.
        self.ages: dict[str, Tensor] = {}
        #: The raw parts that are bytes. ``VecNormalize`` overwrites their spaces with float ones.
        self.bytes = [name for name, part in examples.items() if part is not None and part.dtype == np.uint8]
        for name, moments in named_parts(normalizer.obs_rms).items():
            axis = stacks[name].repeat_axis if stacked else 0
            frames = [
                (moments.mean, np.sqrt(moments.var + normalizer.epsilon), np.full(moments.mean.shape, age))
                for age in reversed(range(self.n_stack))
            ]
            columns = [np.concatenate(column, axis) for column in zip(*frames, strict=True)] if stacked else frames[0]
            mean, std, self.ages[name] = map(th.tensor, columns)
            if name not in parts or mean.shape != parts[name].shape:
                raise ValueError(
                    f"vec_normalize has statistics of shape {tuple(mean.shape)} for {name!r}, but the model observes "
                    f"{space}; pass the env that it trained in, with its VecNormalize and any VecFrameStack"
                )
            self.statistics[name] = mean, std

    def _frames_in_use(self, parts: dict[str, Tensor]) -> Tensor:
        """(batch,): ``VecFrameStack`` fills the frames before an episode's start with zeros."""
        oldest = [th.where(parts[name] != 0, ages, 0).reshape(-1, ages.numel()) for name, ages in self.ages.items()]
        return th.cat(oldest, dim=1).amax(dim=1) + 1

    def forward(self, parts: dict[str, Tensor], n_frames: Tensor | None) -> dict[str, Tensor]:
        """:param n_frames: (batch,), how many frames of a stack are real, or 0 for all but the leading zero ones"""
        if n_frames is not None:
            n_frames = th.where(n_frames > 0, n_frames, self._frames_in_use(parts))
        result = dict(parts)
        for name, (mean, std) in self.statistics.items():
            # In float32 a large mean would swamp a small spread.
            normalized = ((parts[name].double() - mean) / std).float().clamp(-self.clip, self.clip)
            if n_frames is not None:
                normalized = th.where(self.ages[name] < n_frames.reshape(-1, *[1] * mean.dim()), normalized, 0.0)
            result[name] = normalized
        return result


def find_normalization(source: VecEnv | str | pathlib.Path | None, space: spaces.Space) -> Normalization | None:
    """What an env's wrappers, or the ``VecNormalize`` in a file, make of raw observations.

    :param space: the model's observation space
    """
    if isinstance(source, str | pathlib.Path):
        source = pickle.loads(pathlib.Path(source).read_bytes())
    if not isinstance(source, VecEnv | None):
        raise ValueError(f"vec_normalize ({source!r}) must be a VecEnv, a file from VecNormalize.save, or False")
    wrappers = wrappers_of(source)
    normalizers = [wrapper for wrapper in wrappers if isinstance(wrapper, VecNormalize) and wrapper.norm_obs]
    if not normalizers:
        return None
    normalizer = normalizers[-1]
    outer = [
        wrapper for wrapper in wrappers[: wrappers.index(normalizer)] if type(wrapper) not in _LEAVE_NORMALIZED_PARTS
    ]
    outer = [wrapper for wrapper in outer if wrapper in normalizers or not isinstance(wrapper, VecNormalize)]
    stack: Any = outer.pop() if outer and type(outer[-1]) is VecFrameStack else None
    if any(
        getattr(type(normalizer), name) is not getattr(VecNormalize, name)
        for name in ("normalize_obs", "_normalize_obs")
    ):
        outer.append(normalizer)
    if outer:
        raise ValueError(
            f"export_onnx cannot include what {type(outer[-1]).__name__} does to normalized observations. If it leaves "
            "them as they are, pass the env inside it as vec_normalize; or pass False, and normalize them yourself"
        )
    return Normalization(normalizer, stack, space)
