"""The observation that a step really led to, though the ``VecEnv`` has since been reset."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.vec_env import VecNormalize

RAW_KEY = "raw_terminal_observation"


@contextmanager
def keeping_raw_final_observations(normalizer: VecNormalize | None) -> Iterator[None]:
    """``VecNormalize`` clips the final observation, which cannot be undone, so note it in ``info`` beforehand.

    An extra wrapper would not do: ``EvalCallback`` wants the training and evaluation envs wrapped alike.
    """
    if normalizer is None or "step_wait" in vars(normalizer.venv):
        yield
        return
    inner = normalizer.venv
    step_wait = inner.step_wait

    def step_wait_and_note() -> Any:
        result = step_wait()
        for info in result[3]:
            if "terminal_observation" in info:
                info[RAW_KEY] = info["terminal_observation"]
        return result

    vars(inner)["step_wait"] = step_wait_and_note
    try:
        yield
    finally:
        del vars(inner)["step_wait"]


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
