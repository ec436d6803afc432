"""Collecting experience with somebody else's agent."""

import inspect
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, PolicyPredictor
from stable_baselines3.common.vec_env import VecTransposeImage

from sb3_ext.acting.masks import option_counts
from sb3_ext.arguments import require_choice
from sb3_ext.observations import Observation
from sb3_ext.off_policy import ReplayAlgorithm


def channels_last(obs: Any, transposer: VecTransposeImage | None) -> Observation:
    """Undo a ``VecTransposeImage`` on an observation or a batch, unless its shape shows that it never met one."""
    if transposer is None:
        return obs

    def undo(image: np.ndarray, transposed: spaces.Space) -> np.ndarray:
        return np.moveaxis(image, -3, -1) if np.shape(image)[-3:] == transposed.shape else image

    space: Any = transposer.observation_space
    if isinstance(obs, dict):
        return obs | {key: undo(obs[key], space[key]) for key in transposer.image_space_keys}
    return undo(obs, space)


class AgentFollower(ReplayAlgorithm):
    """The agent chooses every action, and is asked as by SB3's ``evaluate_policy``. It is never saved."""

    agent: PolicyPredictor | None
    deterministic: bool

    # What a recurrent agent carries from step to step.
    _agent_state: Any = None

    def _required_agent(self) -> PolicyPredictor:
        if self.agent is None:
            raise ValueError(
                f"agent is None: pass the policy to evaluate to {type(self).__name__}(..., agent=model). It is not "
                f"saved, so give it back with {type(self).__name__}.load(path, env, agent=model)"
            )
        return self.agent

    def _transposer_to_undo(self) -> VecTransposeImage | None:
        """SB3 moves an image's channels to the front, which an agent expects only if its space says so."""
        expected = getattr(self.agent, "observation_space", None) == self.observation_space
        return self.env if isinstance(self.env, VecTransposeImage) and not self.env.skip and not expected else None

    def _check_agent(self) -> None:
        require_choice("deterministic", self.deterministic, (False, True))
        agent = self._required_agent()
        if isinstance(agent, type) or not callable(getattr(agent, "predict", None)):
            raise ValueError(
                f"agent ({agent!r}) must be an object with SB3's "
                "predict(observation, state, episode_start, deterministic), such as a trained model"
            )
        try:
            inspect.signature(agent.predict).bind(None, state=None, episode_start=None, deterministic=False)
        except TypeError as error:
            raise ValueError(
                f"agent.predict must take SB3's arguments (observation, state, episode_start, deterministic): {error}"
            ) from error
        transposer = self._transposer_to_undo()
        seen = self.observation_space if transposer is None else transposer.venv.observation_space
        for name, space in (("observation_space", seen), ("action_space", self.action_space)):
            if getattr(agent, name, None) not in (None, space):
                raise ValueError(
                    f"The agent's {name} is {getattr(agent, name)}, but the env's is {space}; "
                    "wrap the env as it was wrapped for the agent's training"
                )

    def _check_normalizer(self) -> None:
        normalizer = self._vec_normalize_env
        if normalizer is not None and normalizer.norm_obs and normalizer.training:
            raise ValueError(
                "VecNormalize has training=True, so its statistics would move and change what the agent does; "
                "set training = False on it"
            )
        if normalizer is not None and normalizer.norm_reward:
            raise ValueError(
                "VecNormalize has norm_reward=True, which would rescale and clip the returns; "
                "set norm_reward = False on it"
            )
        agents_own = getattr(self.agent, "_vec_normalize_env", None)
        if normalizer is None and agents_own is not None and agents_own.norm_obs:
            warnings.warn("The agent was trained under VecNormalize, but this env has none", stacklevel=2)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kw: Any,
    ) -> tuple[int, BaseCallback]:
        if self.env is not None:
            self._check_agent()
            self._check_normalizer()
        if reset_num_timesteps or self._last_obs is None:
            self._agent_state = None
        self._transposer = self._transposer_to_undo()
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kw)

    def _agent_takes_masks(self) -> bool:
        return "action_masks" in inspect.signature(self._required_agent().predict).parameters

    def _mask_width(self) -> int | None:
        counts = option_counts(self.action_space)
        return sum(counts) if counts and self._agent_takes_masks() else None

    def _start_masking(self, use_masking: bool | None) -> None:
        if use_masking and not self._agent_takes_masks():
            raise ValueError("use_masking (True) needs an agent whose predict takes action_masks; leave it unset")
        super()._start_masking(use_masking)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        obs: Any = channels_last(self._last_obs, self._transposer)
        # The observation is yet to be stored, and a scripted agent may work on it in place.
        obs = {key: np.copy(part) for key, part in obs.items()} if isinstance(obs, dict) else np.copy(obs)
        masks = {} if self._last_masks is None else {"action_masks": self._last_masks}
        answer = self._required_agent().predict(
            obs,
            state=self._agent_state,
            episode_start=self._last_episode_starts,
            deterministic=self.deterministic,
            **masks,
        )
        shape = (n_envs, *(self.action_space.shape or ()))
        if not isinstance(answer, tuple) or len(answer) != 2 or np.shape(answer[0]) != shape:
            raise ValueError(
                f"agent.predict returned {answer!r}; it gets a batch of {n_envs} observations, and must return "
                f"(actions, state) with actions of shape {shape}"
            )
        actions, self._agent_state = np.asarray(answer[0]), answer[1]
        return actions, actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        self._last_episode_starts = dones

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        **kwargs: Any,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The agent's own ``predict``, so that ``evaluate_policy`` and ``EvalCallback`` score the agent.

        :param observation: one observation or a batch
        :param state: a recurrent agent's
        :param episode_start: true where a recurrent agent's state is to be reset
        :param deterministic: passed to the agent, whatever QRTD was constructed with
        :param kwargs: passed to the agent, such as ``action_masks``
        :return: the agent's actions and next state
        """
        observation = channels_last(observation, self._transposer_to_undo())
        return self._required_agent().predict(
            observation, state=state, episode_start=episode_start, deterministic=deterministic, **kwargs
        )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "agent", "_transposer"]
