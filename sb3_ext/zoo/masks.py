"""Our agents train with an env's action masks, so the zoo must score and play them with those masks too."""

from typing import Any

from rl_zoo3.callbacks import TrialEvalCallback
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.acting.masks import option_counts
from sb3_ext.persistence import ResumableAlgorithm
from sb3_ext.zoo.atari import create_test_env


def takes_masks(model: BaseAlgorithm, env: VecEnv) -> bool:
    return isinstance(model, ResumableAlgorithm) and bool(option_counts(env.action_space)) and is_masking_supported(env)


class Evaluation(MaskableEvalCallback):
    """SB3's ``EvalCallback``, or sb3-contrib's where there are masks to obey."""

    def _init_callback(self) -> None:
        super()._init_callback()
        self.use_masking = takes_masks(self.model, self.eval_env)

    def _on_step(self) -> bool:
        return super()._on_step() if self.use_masking else EvalCallback._on_step(self)


class TrialEvaluation(TrialEvalCallback, Evaluation):
    """The same for ``-optimize``."""


class Player:
    """Stands in for an agent's class in ``enjoy``, which makes an env, loads a model and calls its ``predict``."""

    _env: VecEnv

    def __init__(self, agent: type[ResumableAlgorithm]) -> None:
        self._agent = agent

    @classmethod
    def create_env(cls, *args: Any, **kwargs: Any) -> VecEnv:
        cls._env = create_test_env(*args, **kwargs)
        return cls._env

    def load(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._agent.load(*args, **kwargs)
        env, predict = self._env, model.predict
        if takes_masks(model, env):
            model.predict = lambda obs, **keywords: predict(obs, action_masks=get_action_masks(env), **keywords)
        return model
