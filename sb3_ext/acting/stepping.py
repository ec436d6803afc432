"""Steps a ``VecEnv`` without losing an episode's final observation."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize

#: Where ``info`` keeps the final observation as it was before ``VecNormalize``, whose clipping cannot be undone.
RAW_KEY = "raw_terminal_observation"


def innermost(env: VecEnv) -> Any:
    """Like ``env.unwrapped``, but the env under the wrappers need not be a ``VecEnv`` of SB3's."""
    while isinstance(env, VecEnvWrapper):
        env = env.venv
    return env


class _StandIn:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _CopiesFinalStep(_StandIn):
    """An env may reuse its array and its ``info``, which the reset that follows would then overwrite."""

    def step(self, action: Any) -> tuple:
        result = self._original.step(action)
        return (copy.deepcopy(result[0]), *result[1:4], copy.copy(result[4])) if result[2] or result[3] else result


class _NotesRawFinal(_StandIn):
    def step_wait(self) -> tuple:
        result = self._original.step_wait()
        for info in result[3]:
            if "terminal_observation" in info:
                info[RAW_KEY] = info["terminal_observation"]
        return result


def step_env(env: VecEnv, actions: np.ndarray | None, normalizer: VecNormalize | None) -> tuple:
    """``env.step``. The stand-ins are in place only meanwhile, so that callbacks find the env as the user built it.

    :param actions: None if the env already has them, from ``step_async``
    """
    inner = innermost(env)
    envs = inner.envs if getattr(type(inner), "step_wait", None) is DummyVecEnv.step_wait else None
    venv = None if normalizer is None else normalizer.venv
    try:
        if envs is not None:
            inner.envs = list(map(_CopiesFinalStep, envs))
        if normalizer is not None:
            normalizer.venv = _NotesRawFinal(venv)  # type: ignore[assignment]
        return env.step_wait() if actions is None else env.step(actions)
    finally:
        if envs is not None:
            inner.envs = envs
        if normalizer is not None:
            normalizer.venv = venv  # type: ignore[assignment]


def with_final_observations(
    observations: Any, ended: list[int], infos: list[dict[str, Any]], normalizer: VecNormalize | None
) -> Any:
    """A copy of ``observations``, un-normalised ones, in which the ``ended`` envs have their episodes' last."""
    observations = copy.deepcopy(observations)
    for index in ended:
        final = infos[index].get("terminal_observation")
        if final is None:
            continue
        if normalizer is not None:
            final = infos[index][RAW_KEY] if RAW_KEY in infos[index] else normalizer.unnormalize_obs(final)
        if isinstance(observations, dict):
            for key, part in observations.items():
                part[index] = final[key]
        else:
            observations[index] = final
    return observations
