"""``VecNormalize``'s scaling of a batch: through its own methods, or as tensor code that can be captured."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from sb3_ext.acceleration import Staged, upload


class HostNormalizer:
    """Calls the env's methods, which a subclass may have replaced."""

    def __init__(self, normalizer: VecNormalize) -> None:
        self._normalizer = normalizer

    def rewards(self, rewards: Tensor) -> Tensor:
        return _via_numpy(self._normalizer.normalize_reward, rewards)

    def observations(self, obs: PyTorchObs) -> PyTorchObs:
        return _via_numpy(self._normalizer.normalize_obs, obs)


def _via_numpy(function: Any, tensors: Any) -> Any:
    if isinstance(tensors, dict):
        arrays = function({key: part.cpu().numpy() for key, part in tensors.items()})
        return {key: upload(th.from_numpy(arrays[key]), part.device) for key, part in tensors.items()}
    return upload(th.from_numpy(function(tensors.cpu().numpy())), tensors.device)


def normalized_keys(normalizer: VecNormalize | None) -> list[str | None]:
    """The parts of an observation that are normalised. None stands for a whole array."""
    if normalizer is None or not normalizer.norm_obs:
        return []
    return list(normalizer.norm_obs_keys or ()) if isinstance(normalizer.obs_rms, dict) else [None]


class StagedNormalizer:
    """clip((x − mean) / √(var + ε)), with statistics that ``push`` copies from the host."""

    #: The methods of ``VecNormalize`` whose work this does.
    METHODS = ("normalize_obs", "_normalize_obs", "normalize_reward")

    def __init__(self, normalizer: VecNormalize, device: th.device) -> None:
        self._normalizer = normalizer
        self._rewards = Staged.zeros(3, device, np.float64)
        self._parts = {
            key: Staged.zeros((3, *self._moments(key).mean.shape), device, np.float64)
            for key in normalized_keys(normalizer)
        }

    def _moments(self, key: str | None) -> Any:
        moments: Any = self._normalizer.obs_rms
        return moments if key is None else moments[key]

    def push(self) -> None:
        env = self._normalizer
        scaled = (0, float(env.ret_rms.var + env.epsilon) ** 0.5, env.clip_reward)
        self._rewards.set(scaled if env.norm_reward else (0, 1, np.inf))
        for key, staged in self._parts.items():
            moments, host = self._moments(key), staged.host
            host[0], host[1], host[2] = moments.mean, np.sqrt(moments.var + env.epsilon), env.clip_obs
            staged.push()

    def rewards(self, rewards: Tensor) -> Tensor:
        return _standardized(rewards, self._rewards)

    def observations(self, obs: PyTorchObs) -> PyTorchObs:
        parts: dict[Any, Tensor] = obs if isinstance(obs, dict) else {None: obs}
        parts = parts | {key: _standardized(parts[key], staged) for key, staged in self._parts.items()}
        return parts.get(None, parts)


def _standardized(values: Tensor, statistics: Staged) -> Tensor:
    mean, deviation, limit = statistics.tensor.unbind()
    return ((values - mean) / deviation).clamp(-limit, limit).float()
