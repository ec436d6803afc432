"""Our agents in the zoo's ``enjoy``, which makes an env, loads a model and calls its ``predict``."""

import pickle
from typing import Any

from huggingface_sb3 import EnvironmentName
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.persistence import ResumableAlgorithm
from sb3_ext.zoo.atari import create_test_env
from sb3_ext.zoo.continuation import SavedModel
from sb3_ext.zoo.masks import RemembersMask, obeying_masks


class Player:
    """Stands in for an agent's class."""

    _env: VecEnv
    _env_name: str

    def __init__(self, agent: type[ResumableAlgorithm]) -> None:
        self._agent = agent

    @classmethod
    def create_env(cls, env_id: str, hyperparams: dict[str, Any], **kwargs: Any) -> VecEnv:
        wrappers = hyperparams.get("env_wrapper") or []
        config = hyperparams | {
            "env_wrapper": [*(wrappers if isinstance(wrappers, list) else [wrappers]), RemembersMask]
        }
        cls._env = create_test_env(env_id, hyperparams=config, **kwargs)
        cls._env_name = EnvironmentName(env_id)
        return cls._env

    def load(self, path: str, **kwargs: Any) -> Any:
        normalized, statistics = unwrap_vec_normalize(self._env), SavedModel(path, self._env_name).statistics
        if normalized is not None and normalized.norm_obs and statistics.is_file():
            # The zoo gives a checkpoint the statistics of the run's end.
            normalized.obs_rms = pickle.loads(statistics.read_bytes()).obs_rms
        return obeying_masks(self._agent.load(path, **kwargs), self._env)
