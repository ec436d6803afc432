"""Storage for a rollout of whole episodes, whose lengths are not known beforehand."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.acting.vector_env import RESET_STEP
from sb3_ext.arguments import require_finite
from sb3_ext.observations import Observation, map_parts, single_precision
from sb3_ext.policy_gradient.returns import episode_lengths

# How a step ends its episode. A positive k means that it was cut short at the k-th final observation.
_GOES_ON, _TERMINATED = 0, -1
_FIRST_CAPACITY = 256


class EpisodeSamples(NamedTuple):
    """The fields of SB3's ``RolloutBufferSamples`` that REINFORCE has, and the masks that the agent acted under."""

    observations: PyTorchObs
    actions: th.Tensor
    old_values: th.Tensor
    advantages: th.Tensor
    returns: th.Tensor
    action_masks: th.Tensor | None


class EpisodeBuffer(BaseBuffer):
    """Takes a fixed quota from each env: of episodes, or of steps on a continuing task.

    Keeping the first episodes to finish would favour short ones. The steps of an env that has filled its quota are
    not stored. After ``close``, the arrays hold one row a step, episode after episode, env after env.

    :param observation_space: Observation space
    :param action_space: Action space
    :param device: Where samples are sent; the storage is in host memory
    :param n_envs: Number of parallel envs
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
    ) -> None:
        super().__init__(0, observation_space, action_space, device, n_envs)
        self.reset()

    def reset(self, quota: int = 1, *, episodic: bool = True, masked: bool = False) -> None:
        """Start an empty rollout.

        :param quota: episodes from each env, or steps if not ``episodic``
        :param episodic: if false, a termination is an ordinary transition to the state that the env restarts in
        :param masked: whether steps come with action masks
        """
        super().reset()
        self.quota, self.episodic, self.masked = quota, episodic, masked
        self.buffer_size = 0
        self.n_vector_steps = 0
        self.values = self.returns = self.advantages = np.zeros(0, dtype=np.float32)
        self._columns: dict[str | tuple[str | None], np.ndarray] = {}
        self._final_observations: list[Observation] = []
        self._next_obs: Any = None
        self._restart_envs()

    def _restart_envs(self) -> None:
        """Derive from the stored steps alone what each env still owes, given that all start a new episode."""
        ended = self._column("env")[self.ends] if self.pos else np.zeros(0, dtype=int)
        self._episodes = np.bincount(ended, minlength=self.n_envs)
        self._episode_starts = np.full(self.n_envs, self.n_vector_steps)
        self._update_active()

    def _update_active(self) -> None:
        done = self._episodes if self.episodic else np.full(self.n_envs, self.n_vector_steps if self.pos else 0)
        #: The envs that have not filled their quota.
        self.active = np.flatnonzero(done < self.quota)
        self.full = len(self.active) == 0
        self._oldest_start = int(self._episode_starts[self.active].min(initial=self.n_vector_steps))

    @property
    def longest_open_episode(self) -> int:
        return self.n_vector_steps - self._oldest_start

    def add(  # type: ignore[override]
        self,
        obs: Observation,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_obs: Observation,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
        action_masks: np.ndarray | None = None,
    ) -> None:
        """Store one step of a ``VecEnv``. A vector env's reset step is left out."""
        active = self.active
        ended: list[int] = []
        restarted: list[int] = []
        if np.count_nonzero(dones):
            for env in active[dones[active].nonzero()].tolist():
                (restarted if infos[env].get(RESET_STEP) else ended).append(env)
            if restarted:
                active = np.delete(active, active.searchsorted(restarted))
        # An observation's columns are named by a tuple, so that no key of a Dict can clash with the others.
        step: dict[Any, np.ndarray] = {(k,): v for k, v in obs.items()} if isinstance(obs, dict) else {(None,): obs}
        step["action"], step["reward"] = actions, rewards
        if action_masks is not None:
            step["mask"] = action_masks
        start, stop = self.pos, self.pos + len(active)
        if stop > self.buffer_size or not self._columns:
            self._grow(step, stop)
        columns = self._columns
        everyone = len(active) == self.n_envs
        for name, values in step.items():
            columns[name][start:stop] = values if everyone else values[active]
        columns["env"][start:stop] = active
        columns["end"][start:stop] = _GOES_ON

        for env in ended:
            row, info = start + int(active.searchsorted(env)), infos[env]
            if info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None:
                self._cut_at(row, info["terminal_observation"])
            elif self.episodic:
                columns["end"][row] = _TERMINATED
        # The step counts from here on, so an interrupt never leaves half of one.
        self.pos, self.n_vector_steps, self._next_obs = stop, self.n_vector_steps + 1, next_obs
        if ended or restarted or (not self.episodic and self.n_vector_steps >= self.quota):
            self._episodes[ended] += 1
            self._episode_starts[ended + restarted] = self.n_vector_steps
            self._update_active()

    def _grow(self, step: dict[Any, np.ndarray], needed: int) -> None:
        capacity = max(2 * needed, _FIRST_CAPACITY)
        integers = np.zeros(0, dtype=np.int64)
        for name, values in (step | {"env": integers, "end": integers}).items():
            dtype = np.float32 if name == "reward" else single_precision(values[:0]).dtype
            grown = np.empty((capacity, *values.shape[1:]), dtype=dtype)
            if self.pos:
                grown[: self.pos] = self._column(name)
            self._columns[name] = grown
        self.buffer_size = capacity

    def _cut_at(self, row: int, final_observation: Observation) -> None:
        require_finite("final observation", final_observation)
        parts = final_observation if isinstance(final_observation, dict) else {None: final_observation}
        self._final_observations.append({key: np.array(part) for key, part in parts.items()})  # type: ignore[misc]
        self._columns["end"][row] = len(self._final_observations)

    def cut_open_episodes(self) -> None:
        """End every open episode as a time limit would, at the last observation that its env gave."""
        envs = self._column("env") if self.pos else np.zeros(0, dtype=int)
        for env, from_end in zip(*np.unique(envs[::-1], return_index=True), strict=True):
            row = self.pos - 1 - int(from_end)
            if self._columns["end"][row] == _GOES_ON:
                self._cut_at(row, map_parts(itemgetter(env), self._next_obs))
        self._restart_envs()

    def close(self) -> None:
        """End the rollout, and put each env's steps in a row."""
        self.cut_open_episodes()
        if self.n_envs > 1:
            order = np.argsort(self._column("env"), kind="stable")
            self._columns, self.buffer_size = {name: self._column(name)[order] for name in self._columns}, self.pos

    def size(self) -> int:
        return self.pos

    def _column(self, name: Any) -> np.ndarray:
        return self._columns[name][: self.pos]

    def _as_observation(self, parts: dict[Any, np.ndarray]) -> Any:
        return parts if isinstance(self.observation_space, spaces.Dict) else parts[None]

    @property
    def observations(self) -> Observation:
        return self._as_observation({name[0]: self._column(name) for name in self._columns if isinstance(name, tuple)})

    @property
    def actions(self) -> np.ndarray:
        """As sampled, before any clipping."""
        return self._column("action")

    @property
    def rewards(self) -> np.ndarray:
        return self._column("reward")

    @property
    def ends(self) -> np.ndarray:
        """True at the last step of each episode."""
        return self._column("end") != _GOES_ON

    @property
    def trajectory_lengths(self) -> np.ndarray:
        """The lengths of the independent trajectories: episodes, or on a continuing task the envs' streams."""
        return episode_lengths(self.ends) if self.episodic else np.unique(self._column("env"), return_counts=True)[1]

    def final_observations(self) -> tuple[np.ndarray, Observation | None]:
        """The rows at which an episode was cut short, and the observations that followed them, if any."""
        rows = np.flatnonzero(self._column("end") > 0)
        finals: list[Any] = [self._final_observations[k - 1] for k in self._columns["end"][rows]]
        if not finals:
            return rows, None
        stacked = {}
        for key in finals[0]:
            column = self._columns[key,]
            stacked[key] = np.array([final[key].reshape(column.shape[1:]) for final in finals], dtype=column.dtype)
        return rows, self._as_observation(stacked)

    def tensors(self, arrays: Observation, rows: slice | np.ndarray) -> Any:
        """Some rows of an array, or of a dict of arrays, on the device."""
        return map_parts(lambda part: self.to_torch(single_precision(part[rows]), copy=False), arrays)

    def get(self, batch_size: int | None = None) -> Iterator[EpisodeSamples]:
        """The closed rollout in order, whole or in batches."""
        batch_size = batch_size or self.pos
        for start in range(0, self.pos, batch_size):
            yield self.samples(slice(start, start + batch_size))

    def samples(self, rows: slice | np.ndarray) -> EpisodeSamples:
        return EpisodeSamples(
            observations=self.tensors(self.observations, rows),
            actions=self.tensors(self.actions.reshape(self.pos, self.action_dim), rows),
            old_values=self.tensors(self.values, rows),
            advantages=self.tensors(self.advantages, rows),
            returns=self.tensors(self.returns, rows),
            action_masks=self.tensors(self._column("mask"), rows) if self.masked else None,
        )

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> EpisodeSamples:
        # SB3 takes a full buffer to have no spare rows.
        return self._get_samples(np.random.randint(self.pos, size=batch_size))

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> EpisodeSamples:  # type: ignore[override]
        return self.samples(batch_inds)

    def __getstate__(self) -> dict[str, Any]:
        stored = {name: self._column(name) for name in self._columns}
        return vars(self) | {"_columns": stored, "buffer_size": self.pos, "device": th.device("cpu")}
