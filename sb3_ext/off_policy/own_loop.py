"""What stands in for the ``VecEnv`` and its ``Monitor`` when the user owns the loop."""

from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext import rows
from sb3_ext.observations import Observation
from sb3_ext.off_policy.replay_keeping import Step
from sb3_ext.parts import Part

_MAX_PENDING = 8


class SpacesOnly(VecEnv):
    """Takes an agent through SB3's constructor, which reads the spaces off an env."""

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("A model made by from_spaces has no env")

    reset = step_async = step_wait = close = set_attr = env_method = _refuse


class Proposal(NamedTuple):
    """What ``act`` was asked, and what it answered."""

    obs: Observation
    masks: np.ndarray | None
    actions: np.ndarray
    off_policy: np.ndarray | bool


class OwnLoop(Part):
    """Checks what ``act`` and ``observe`` are given, makes batches of it, and keeps the episodes' statistics."""

    saved = ("is_running", "pending", "next_obs", "next_masks", "returns", "lengths")

    #: Whether ``act`` and ``observe``, and not ``learn``, were the last to drive the model.
    is_running = False
    #: False in a model that has been loaded, whose clock and path must be started again.
    is_set_up = False
    #: The fields of the latest proposals that have not been observed. Players may take turns, or a loop act ahead.
    pending: list[tuple]
    #: Those of the last ``observe``.
    next_obs: Any = None
    next_masks: np.ndarray | None = None
    returns = lengths = np.zeros(0)

    def __init__(self) -> None:
        self.pending = []

    def start(self, n_envs: int) -> None:
        self.is_running, self.pending, self.next_obs, self.next_masks = True, [], None, None
        self.returns, self.lengths = np.zeros(n_envs), np.zeros(n_envs)

    def observations(self, model: BaseAlgorithm, obs: Any, name: str = "obs") -> Observation:
        if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict):
            raise ValueError(f"{name} is a tuple (obs, info), as Gymnasium's reset() gives; pass obs alone")
        return rows.members(name, obs, model.observation_space, _n_rows(model))

    def _follows_on(self, obs: Observation) -> np.ndarray:
        """(n_envs,), true where an open episode stands at this observation."""
        return (self.lengths > 0) & (self.next_obs is not None and rows.are_equal(self.next_obs, obs))

    def propose(
        self, obs: Observation, masks: np.ndarray | None, actions: np.ndarray, off_policy: np.ndarray | None
    ) -> np.ndarray | None:
        """Note an ``act``. Returns the last step's next masks, if ``observe`` had none and these are they."""
        proposal = (obs, masks, actions.copy(), False if off_policy is None else off_policy)
        self.pending = [*self.pending[1 - _MAX_PENDING :], proposal]
        if masks is None or self.next_masks is not None or not (follows_on := self._follows_on(obs)).any():
            return None
        return masks | ~follows_on[:, None]

    def _proposal_for(self, obs: Observation, actions: np.ndarray) -> Proposal | None:
        asked = [Proposal(*fields) for fields in self.pending if rows.are_equal(fields[0], obs).all()]
        return max(reversed(asked), key=lambda one: rows.are_equal(one.actions, actions).sum(), default=None)

    def step(self, model: BaseAlgorithm, mask_width: int, *arguments: Any) -> tuple[Step, np.ndarray]:
        """From ``observe``'s arguments: the step, and which envs do not go on from their last. Changes nothing."""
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

        follows_on, proposal = self._follows_on(obs), self._proposal_for(obs, actions)
        masks = proposal and proposal.masks
        if masks is None and self.next_masks is not None:
            masks = self.next_masks | ~follows_on[:, None]
        if masks is not None:
            rows.require_allowed("action", actions, masks, space)
        off_policy = np.ones(len(dones), bool)
        if proposal is not None:
            off_policy = ~rows.are_equal(proposal.actions, actions) | proposal.off_policy
        infos = [{"TimeLimit.truncated": limit} for limit in (truncated & ~terminated).tolist()]
        return Step(obs, actions, rewards, next_obs, dones, infos, masks, next_masks, off_policy), ~follows_on

    def note(self, step: Step) -> None:
        """Count a stored step. An episode that ends gets ``info["episode"]``, as from SB3's ``Monitor``."""
        self.pending = [fields for fields in self.pending if not rows.are_equal(fields[0], step.obs).all()]
        self.next_obs, self.next_masks = step.next_obs, step.next_masks
        self.returns, self.lengths = self.returns + step.rewards, self.lengths + 1
        for index in step.dones.nonzero()[0]:
            step.infos[index]["episode"] = {"r": float(self.returns[index]), "l": int(self.lengths[index])}
            self.returns[index] = self.lengths[index] = 0


def _n_rows(model: BaseAlgorithm) -> int | None:
    """A single env's step comes unbatched."""
    return None if model.n_envs == 1 else model.n_envs
