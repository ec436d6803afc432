"""What stands in for the ``VecEnv`` and its ``Monitor`` when the user owns the loop."""

from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext import rows
from sb3_ext.observations import Observation, parts_of
from sb3_ext.off_policy.replay_keeping import Step
from sb3_ext.parts import Part


class SpacesOnly(VecEnv):
    """Takes an agent through SB3's constructor, which reads the spaces off an env."""

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("A model made by from_spaces has no env")

    reset = step_async = step_wait = close = set_attr = env_method = _refuse


def _same_rows(first: Observation | None, second: Observation) -> np.ndarray:
    """(rows,), true where two batches have the same observation."""
    n_rows = len(parts_of(second)[0])
    is_comparable = first is not None and len(parts_of(first)[0]) == n_rows
    return rows.are_equal(first, second) if is_comparable else np.zeros(n_rows, bool)  # type: ignore[arg-type]


class OwnLoop(Part):
    """Checks what ``act`` and ``observe`` are given, makes batches of it, and keeps the episodes' statistics."""

    saved = ("is_running", "proposal", "expected", "returns", "lengths")

    #: Whether ``act`` and ``observe``, and not ``learn``, were the last to drive the model.
    is_running = False
    #: False in a model that has been loaded, whose clock and path must be started again.
    is_set_up = False
    #: The observations, masks and actions of the last ``act``, and which of those were exploratory.
    proposal: tuple[Any, Any, Any, Any] = (None, None, None, False)
    #: The next observations and their masks in the last ``observe``.
    expected: tuple[Any, Any] = (None, None)
    returns = lengths = np.zeros(0)

    def start(self, n_envs: int) -> None:
        self.is_running, self.proposal, self.expected = True, OwnLoop.proposal, OwnLoop.expected
        self.returns, self.lengths = np.zeros(n_envs), np.zeros(n_envs)

    def observations(self, model: BaseAlgorithm, obs: Any, name: str = "obs") -> Observation:
        if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict):
            raise ValueError(f"{name} is a tuple (obs, info), as Gymnasium's reset() gives; pass obs alone")
        return rows.members(name, obs, model.observation_space, _n_rows(model))

    def step(self, model: BaseAlgorithm, mask_width: int, *arguments: Any) -> tuple[Step, np.ndarray]:
        """From ``observe``'s arguments: the step, and which envs have been reset in mid-episode. Changes nothing."""
        obs, action, reward, next_obs, terminated, truncated, next_masks = arguments
        n_rows, space = _n_rows(model), model.action_space
        obs, next_obs = self.observations(model, obs), self.observations(model, next_obs, "next_obs")
        actions: Any = rows.members("action", action, space, n_rows)
        if isinstance(space, spaces.Box) and ((actions < space.low) | (actions > space.high)).any():
            raise ValueError(f"action ({action}) is outside {space}")
        rewards = rows.shaped("reward", reward, (), n_rows).astype(np.float32)
        terminated, truncated = rows.flags("terminated", terminated, n_rows), rows.flags("truncated", truncated, n_rows)
        dones = terminated | truncated
        if next_masks is not None:
            next_masks = rows.flags("next_action_masks", next_masks, n_rows, (mask_width,))
            # A final state may allow nothing.
            next_masks[dones & ~next_masks.any(axis=1)] = True
            rows.require_a_choice("next_action_masks", next_masks)

        follows_on, was_asked = _same_rows(self.expected[0], obs), _same_rows(self.proposal[0], obs)
        masks = None
        for is_known, known in ((follows_on & (self.lengths > 0), self.expected[1]), (was_asked, self.proposal[1])):
            if known is not None:
                masks = np.where(is_known[:, None], known, True if masks is None else masks)
        if masks is not None:
            rows.require_allowed("action", actions, masks, space)
        as_proposed = was_asked & _same_rows(self.proposal[2], actions)
        infos = [{"TimeLimit.truncated": limit} for limit in (truncated & ~terminated).tolist()]
        return Step(
            obs, actions, rewards, next_obs, dones, infos, masks, next_masks, ~as_proposed | self.proposal[3]
        ), ~follows_on

    def note(self, step: Step, restarted: np.ndarray) -> None:
        """Count a stored step. An episode that ends gets ``info["episode"]``, as from SB3's ``Monitor``."""
        self.expected = step.next_obs, step.next_masks
        self.returns = np.where(restarted, 0, self.returns) + step.rewards
        self.lengths = np.where(restarted, 0, self.lengths) + 1
        for index in step.dones.nonzero()[0]:
            step.infos[index]["episode"] = {"r": float(self.returns[index]), "l": int(self.lengths[index])}
            self.returns[index] = self.lengths[index] = 0


def _n_rows(model: BaseAlgorithm) -> int | None:
    """A single env's step comes unbatched."""
    return None if model.n_envs == 1 else model.n_envs
