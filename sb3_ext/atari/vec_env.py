"""Whole games with raw rewards: ale-py's ``AtariVectorEnv`` behind SB3's ``VecEnv`` interface."""

import math
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

SCREEN_HEIGHT, SCREEN_WIDTH = 210, 160
FRAMES_PER_SECOND = 60
# ale-py keeps seeds and frame counts in signed 32-bit integers.
INT32_RANGE = 2**31
# The accepted chance that sticky actions swallow every frame of a FIRE press.
MISSED_FIRE_PROBABILITY = 1e-4


def fire_steps(sticky_action_probability: float, frame_skip: int) -> int:
    """The fewest steps k to hold FIRE for, so that p^(k · frame_skip) ≤ ``MISSED_FIRE_PROBABILITY``.

    :param sticky_action_probability: p, the chance that a frame repeats the previous frame's action
    :param frame_skip: frames in a step
    """
    if sticky_action_probability == 0:
        return 1
    return math.ceil(math.log(MISSED_FIRE_PROBABILITY, sticky_action_probability) / frame_skip)


def covers_every_core(n_threads: int) -> bool:
    """Whether a pool has a thread for each core of a Linux machine, and this process may use them all.

    :param n_threads: the size of the pool
    """
    return sys.platform == "linux" and n_threads >= len(os.sched_getaffinity(0)) == os.cpu_count()


class AtariVecEnv(VecEnv):
    """Copies of one game, stepped by a pool of threads between ``step_async`` and ``step_wait``.

    An episode is a whole game and rewards are the game's points. ``make_atari_vec_env`` checks the arguments and
    documents those not listed here.

    :param spec: names the game, in ``kwargs["game"]``
    :param fire_reset: ``None`` presses FIRE in the games that have it
    """

    _SHARED_ATTRIBUTES = ("action_space", "get_action_meanings", "metadata", "observation_space", "render_mode", "spec")

    def __init__(
        self,
        spec: EnvSpec,
        n_envs: int,
        *,
        noop_max: int,
        frame_skip: int,
        max_pool: bool,
        fire_reset: bool | None,
        n_stack: int,
        screen_size: int,
        sticky_action_probability: float,
        full_action_space: bool,
        max_episode_frames: int,
        color_render: bool,
        n_threads: int | None,
    ) -> None:
        n_threads = min(n_threads or n_envs, n_envs)
        make_emulators = partial(
            AtariVectorEnv,
            spec.kwargs["game"],
            n_envs,
            # ale-py caps this at the number of cores.
            num_threads=n_threads,
            # Unpinned threads often wake on the same core. Smaller pools stay free: ale-py would put those of every
            # process on the first cores.
            thread_affinity_offset=0 if covers_every_core(n_threads) else -1,
            autoreset_mode="SameStep",
            frameskip=frame_skip,
            maxpool=max_pool,
            # ale-py's bound is exclusive.
            noop_max=noop_max + 1,
            repeat_action_probability=sticky_action_probability,
            full_action_space=full_action_space,
            reward_clipping=False,
            # ale-py presses FIRE for a single frame, and never after a lost life.
            use_fire_reset=False,
            # At its own limit ale-py repeats the previous frame, in the observation that agents bootstrap from.
            max_num_frames_per_episode=INT32_RANGE - 2,
        )
        observed = make_emulators(stack_num=n_stack, img_height=screen_size, img_width=screen_size)
        self._emulators = [observed]
        if color_render:
            # The vector interface gives no access to the screen, so a twin plays the same games in colour.
            self._emulators.append(
                make_emulators(stack_num=1, img_height=SCREEN_HEIGHT, img_width=SCREEN_WIDTH, grayscale=False)
            )

        self._action_meanings = [action.name for action in observed.ale.get_action_set()]
        has_fire = "FIRE" in self._action_meanings
        if fire_reset and not has_fire:
            raise ValueError(f"fire_reset (True) cannot apply: {spec.id} has no FIRE action; leave it unset")
        presses_fire = has_fire if fire_reset is None else fire_reset
        self._fire_steps = fire_steps(sticky_action_probability, frame_skip) if presses_fire else 0
        self._fire_steps_left = np.zeros(n_envs, dtype=np.int64)
        self._max_episode_frames = max_episode_frames
        self._lives = np.zeros(n_envs, dtype=np.int32)
        # The latest observations of each pool of emulators; empty until the first reset.
        self._stacks: list[np.ndarray] = []
        self._stepping = False

        self.spec = spec
        self.render_mode = "rgb_array"
        super().__init__(n_envs, observed.single_observation_space, observed.single_action_space)
        self.metadata["render_fps"] = FRAMES_PER_SECOND / frame_skip  # type: ignore[assignment]

    def reset(self) -> np.ndarray:
        if not self._emulators:
            raise RuntimeError("The environment is closed; make a new one")
        self._finish_pending_step()
        if not self._stacks and self._seeds[0] is None:
            # The twin only stays in step if the first reset is seeded.
            self.seed()
        seeds = None
        if self._seeds[0] is not None:
            seeds = np.array([seed % INT32_RANGE for seed in self._seeds if seed is not None])
        self._reset_seeds()
        self._start_games(np.ones(self.num_envs, dtype=bool), seeds)
        self.reset_infos = [{"lives": lives} for lives in self._lives.tolist()]
        return self._stacks[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._require_games()
        if self._stepping:
            raise RuntimeError("A step is already running; call step_wait() before the next step_async()")
        actions = self._checked_copy(actions)
        if self._fire_steps_left.any():
            # The emulators only step together, so FIRE takes the place of an action instead of a step of its own.
            firing = self._fire_steps_left > 0
            actions[firing] = self._action_meanings.index("FIRE")
            self._fire_steps_left -= firing
        for emulators in self._emulators:
            emulators.send(actions)
        self._stepping = True

    def step_wait(self) -> VecEnvStepReturn:
        if not self._stepping:
            raise RuntimeError("No step is running; call step_async() before step_wait()")
        self._stepping = False
        results = [emulators.recv() for emulators in self._emulators]
        self._stacks = [result[0] for result in results]
        observations, rewards, game_over, _, state = results[0]

        # Where the game is over, `state` already describes the next one.
        playing = ~game_over
        lives = state["lives"] * playing
        # Some games show zero lives for a while before they end, which is one ending and not two.
        life_lost = (lives > 0) & (lives < self._lives)
        truncated = playing & (state["episode_frame_number"] >= self._max_episode_frames)
        dones = game_over | truncated
        self._lives = state["lives"]
        self._fire_steps_left[life_lost | game_over] = self._fire_steps

        infos: list[dict[str, Any]] = [
            {"lives": n_lives, "life_lost": lost, "TimeLimit.truncated": cut}
            for n_lives, lost, cut in zip(lives.tolist(), life_lost.tolist(), truncated.tolist(), strict=True)
        ]
        if dones.any():
            for i in np.flatnonzero(dones):
                infos[i]["terminal_observation"] = (state["final_obs"] if game_over[i] else observations)[i].copy()
            if truncated.any():
                self._start_games(truncated)
        return self._stacks[0], rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self._finish_pending_step()
        # ale-py joins its threads when the emulators are collected.
        self._emulators = []
        self._stacks = []

    def get_images(self) -> Sequence[np.ndarray]:
        self._require_games()
        frames = self._stacks[-1][:, -1]
        return list(frames if frames.ndim == 4 else np.repeat(frames[..., None], 3, axis=-1))

    def get_action_meanings(self) -> list[str]:
        """The name of each action, such as ``"FIRE"``."""
        return list(self._action_meanings)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name not in self._SHARED_ATTRIBUTES:
            raise AttributeError(f"The Atari emulators have no {attr_name!r}, only {self._SHARED_ATTRIBUTES}")
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"{attr_name!r} cannot be set on running emulators; pass settings to make_atari_vec_env")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if any(options) if isinstance(options, list) else options:
            raise ValueError(f"options ({options!r}) cannot apply: Atari games take no reset options; pass None")

    def _start_games(self, mask: np.ndarray, seeds: np.ndarray | None = None) -> None:
        results = [emulators.reset(seed=seeds, options={"reset_mask": mask}) for emulators in self._emulators]
        self._stacks = [result[0] for result in results]
        self._lives = results[0][1]["lives"]
        self._fire_steps_left[mask] = self._fire_steps

    def _finish_pending_step(self) -> None:
        if self._stepping:
            self.step_wait()

    def _require_games(self) -> None:
        if not self._stacks:
            raise RuntimeError("No game is running: call reset() first, and nothing after close()")

    def _checked_copy(self, actions: np.ndarray) -> np.ndarray:
        """Refuse bad actions here, since ale-py only meets them inside a worker thread."""
        actions = np.asarray(actions)
        n_actions = len(self._action_meanings)
        if (
            actions.shape != (self.num_envs,)
            or actions.dtype.kind not in "iu"
            or not all(0 <= action < n_actions for action in actions.tolist())
        ):
            raise ValueError(
                f"actions ({actions!r}) must have shape ({self.num_envs},) and hold integers from 0 to {n_actions - 1}"
            )
        return actions.astype(np.int64)
