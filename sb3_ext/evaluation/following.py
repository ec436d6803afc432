"""QRTD's explorer: somebody else's agent chooses every action."""

import inspect
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecTransposeImage

from sb3_ext.observations import Observation, map_parts, parts_of
from sb3_ext.parts import Part


class _FunctionAgent:
    """Gives a function of one observation SB3's ``predict``."""

    def __init__(self, function: Any, space: Any) -> None:
        self.function, self._space = function, space

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False, **masks: Any
    ) -> Any:
        key = next(iter(observation)) if isinstance(observation, dict) else None
        part, space = (observation, self._space) if key is None else (observation[key], self._space[key])
        if np.ndim(part) == len(space.shape):
            return np.asarray(self.function(observation, **masks)), state
        rows = (map_parts(lambda values, row=row: values[row], observation) for row in range(len(part)))  # type: ignore[misc]
        if not masks:
            return np.array([self.function(row) for row in rows]), state
        pairs = zip(rows, masks["action_masks"], strict=True)
        return np.array([self.function(row, action_masks=mask) for row, mask in pairs]), state


def as_predictor(agent: Any, space: spaces.Space) -> Any:
    """Something with SB3's ``predict``, or else ``ValueError``."""
    if agent is None:
        raise ValueError(
            "agent is None: pass the policy to evaluate to QRTD(..., agent=model). It is not saved, so give it back "
            "with QRTD.load(path, env, agent=model)"
        )
    if isinstance(agent, type) or not callable(getattr(agent, "predict", agent)):
        raise ValueError(
            f"agent ({agent!r}) must be a function of one observation, or an object with SB3's "
            "predict(observation, state, episode_start, deterministic), such as a trained model"
        )
    return agent if hasattr(agent, "predict") else _FunctionAgent(agent, space)


def takes_masks(predictor: Any) -> bool:
    function = predictor.function if isinstance(predictor, _FunctionAgent) else predictor.predict
    try:
        return "action_masks" in inspect.signature(function).parameters
    except ValueError:
        # Some built-in functions have no signature.
        return False


def check_normalizer(model: BaseAlgorithm, agent: Any) -> None:
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and normalizer.norm_obs and normalizer.training:
        raise ValueError(
            "VecNormalize has training=True, so its statistics would move and change what the agent does; "
            "set training = False on it"
        )
    if normalizer is not None and normalizer.norm_reward:
        raise ValueError(
            "VecNormalize has norm_reward=True, which would rescale and clip the returns; set norm_reward = False on it"
        )
    agents_own = getattr(agent, "_vec_normalize_env", None)
    if normalizer is None and agents_own is not None and agents_own.norm_obs:
        warnings.warn("The agent was trained under VecNormalize, but this env has none", stacklevel=2)


class Follower(Part):
    """Asks the agent as SB3's ``evaluate_policy`` does."""

    saved = ("agent_state", "env_space")

    #: What a recurrent agent carries from step to step.
    agent_state: Any = None
    #: The observations as the env gives them, if SB3 moves their images' channels to the front.
    env_space: spaces.Space | None = None

    def note_env(self, env: Any) -> None:
        is_transposed = isinstance(env, VecTransposeImage) and not env.skip
        self.env_space = env.venv.observation_space if is_transposed else None

    def _space_seen(self, model: BaseAlgorithm, agent: Any) -> spaces.Space:
        """An agent expects SB3's layout of images only if its space says so."""
        as_model = self.env_space is None or getattr(agent, "observation_space", None) == model.observation_space
        return model.observation_space if as_model else self.env_space  # type: ignore[return-value]

    def check(self, model: BaseAlgorithm, agent: Any) -> None:
        predictor = as_predictor(agent, model.observation_space)
        try:
            inspect.signature(predictor.predict).bind(None, state=None, episode_start=None, deterministic=False)
        except TypeError as error:
            raise ValueError(
                f"agent.predict must take SB3's arguments (observation, state, episode_start, deterministic): {error}"
            ) from error
        for name, space in (
            ("observation_space", self._space_seen(model, agent)),
            ("action_space", model.action_space),
        ):
            if getattr(agent, name, None) not in (None, space):
                raise ValueError(
                    f"The agent's {name} is {getattr(agent, name)}, but the env's is {space}; "
                    "wrap the env as it was wrapped for the agent's training"
                )

    def predict(self, model: BaseAlgorithm, agent: Any, obs: Any, **keywords: Any) -> Any:
        """The agent's answer to an observation or a batch, whose images are given back the env's layout."""

        def undo(image: np.ndarray, ours: Any, seen: Any) -> np.ndarray:
            return (
                np.moveaxis(image, -3, -1) if ours.shape != seen.shape and np.shape(image)[-3:] == ours.shape else image
            )

        ours: Any = model.observation_space
        if self.env_space is not None and (seen := self._space_seen(model, agent)) is not ours:
            is_dict = isinstance(obs, dict)
            obs = {key: undo(obs[key], ours[key], seen[key]) for key in obs} if is_dict else undo(obs, ours, seen)  # type: ignore[index]
        return as_predictor(agent, ours).predict(obs, **keywords)

    def __call__(self, model: Any, obs: Observation, masks: np.ndarray | None) -> np.ndarray:
        actions, self.agent_state = self._ask(model, obs, masks, self.agent_state, model._last_episode_starts)
        return actions

    def in_logs(self, model: Any, obs: Any, masks: np.ndarray | None) -> np.ndarray:
        """The agent's actions in states that it did not reach itself, given in the env's own units."""
        starts = np.ones(len(parts_of(obs)[0]), bool)
        seen = obs if model._normalizer is None else model._normalizer.normalize_obs(obs)
        actions, state = self._ask(model, seen, masks if model._mask_width() else None, None, starts)
        if state is not None:
            raise ValueError(
                "The agent has a memory (its predict returns a state), so what it would do depends on a history that "
                "another's logs do not have; evaluate it with learn or observe"
            )
        return actions

    def _ask(self, model: Any, obs: Observation, masks: Any, state: Any, starts: Any) -> tuple[np.ndarray, Any]:
        keywords = {"state": state, "episode_start": starts}
        keywords |= {"deterministic": model.deterministic} | ({} if masks is None else {"action_masks": masks})
        # The observation is yet to be stored, and a scripted agent may work on it in place.
        answer = self.predict(model, model.agent, map_parts(np.copy, obs), **keywords)
        shape = (len(parts_of(obs)[0]), *(model.action_space.shape or ()))
        if not isinstance(answer, tuple) or len(answer) != 2 or np.shape(answer[0]) != shape:
            raise ValueError(
                f"agent.predict returned {answer!r}; it gets a batch of {shape[0]} observations, and must return "
                f"(actions, state) with actions of shape {shape}"
            )
        return np.asarray(answer[0]), answer[1]
