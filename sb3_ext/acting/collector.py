"""What every algorithm does with its env: step it, follow its masks, and stop at any step without losing one."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import is_not
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.acceleration import overrides
from sb3_ext.acting.masks import INFO_KEY, has_mask_method, mask_in_info, masks_from_infos, masks_from_method
from sb3_ext.acting.single_env import SingleVecEnv
from sb3_ext.acting.stepping import innermost, step_env
from sb3_ext.arguments import require_choice
from sb3_ext.observations import map_parts
from sb3_ext.parts import Part


def _reset_infos(env: VecEnv) -> list[dict[str, Any]]:
    """What each env's last reset gave, if the ``VecEnv`` keeps that."""
    return list(getattr(innermost(env), "reset_infos", None) or [_NO_INFO] * env.num_envs)


_NO_INFO: dict[str, Any] = {}


def is_absent(callback: BaseCallback) -> bool:
    """Whether this is what SB3 makes of ``callback=None``."""
    return type(callback) is ConvertCallback and callback.callback is None


def watches_rollouts(callback: BaseCallback) -> bool:
    """Whether any user code runs at the start of a rollout."""
    if type(callback) is CallbackList:
        return any(map(watches_rollouts, callback.callbacks))
    return overrides(callback, BaseCallback, "on_rollout_start", "_on_rollout_start")


class Collector(Part):
    """Callbacks see a step at SB3's moment: after the env has made it and before it is stored.

    The step is held in hand meanwhile, so that a stop, a save or an error in a callback can still store it.
    """

    saved = ("mask_source", "masks", "is_in_step")

    def __init__(self) -> None:
        #: "method", "info", or None when masks are not obeyed.
        self.mask_source: str | None = None
        #: Those of the envs' present states. With "info", they are None until the env has given one.
        self.masks: np.ndarray | None = None
        #: Whether the env stands at the agent's last observation.
        self.is_in_step = True
        self.is_running = False
        #: Whether the present run began with a reset.
        self.is_fresh = True
        self._width = 0
        self._in_hand: Callable[[], None] | None = None
        self._in_callback = self._is_sent = False
        self._left: tuple[VecEnv | None, list] = (None, [])

    # A run

    @contextmanager
    def running(self, env: VecEnv) -> Iterator[None]:
        """Around the loop of ``learn``."""
        grad_enabled, self.is_running = th.is_grad_enabled(), True
        try:
            yield
        except BaseException:
            # Ctrl-C can land inside no_grad's own exit.
            th.set_grad_enabled(grad_enabled)
            # Anywhere but in a callback, the env may be a step ahead of the buffer.
            self.is_in_step = False
            if self._is_sent:
                self._is_sent = False
                # Ctrl-C also ends an env's processes, and their error must not take the place of this one.
                with suppress(Exception):
                    env.step_wait()
            if self._in_callback:
                self.finish_step()
                self.is_in_step = True
            raise
        finally:
            self._in_hand, self._in_callback, self.is_running = None, False, False
            # A reset shows as another object in this list, so it must not hold one that an env gives at every reset.
            if isinstance(infos := getattr(innermost(env), "reset_infos", None), list):
                infos[:] = map(copy.copy, infos)
            self._left = env, _reset_infos(env)

    def finds_env_as_left(self, env: VecEnv) -> bool:
        """Whether the next run can carry on from the last observation. ``evaluate_policy`` resets the env, say."""
        (left, reset_infos), in_step = self._left, self.is_in_step
        self._left, self.is_in_step = (None, []), True
        return in_step and not (left is env and any(map(is_not, reset_infos, _reset_infos(env))))

    # A step

    def step(self, env: VecEnv, actions: np.ndarray, normalizer: VecNormalize | None = None) -> tuple:
        """As ``env.step``, with arrays that are ours to keep: an env may write to its own, and to the actions."""
        if type(env) is SingleVecEnv:
            return env.step(actions.copy())
        is_sent, self._is_sent = self._is_sent, False
        obs, rewards, dones, infos = step_env(env, None if is_sent else actions.copy(), normalizer)
        return map_parts(np.array, obs), np.asarray(rewards), np.array(dones, bool), infos

    def send_early(self, env: VecEnv, actions: np.ndarray) -> None:
        """Let an env with threads or processes of its own begin the next ``step`` now."""
        if type(env) is not SingleVecEnv and not overrides(env, VecEnv, "step"):
            env.step_async(actions.copy())
            self._is_sent = True

    def show(self, callback: BaseCallback, variables: dict[str, Any], store: Callable[[], None]) -> bool:
        """Let the callbacks see a step, then store it. Returns whether the run goes on."""
        self._in_hand, self._in_callback = store, True
        callback.update_locals(variables)
        goes_on = bool(callback.on_step())
        self._in_callback = False
        self.finish_step()
        return goes_on

    @property
    def holds_step(self) -> bool:
        return self._in_hand is not None

    def finish_step(self) -> None:
        """Store the step that the callbacks are looking at, if there is one."""
        store, self._in_hand = self._in_hand, None
        if store is not None:
            store()

    # Masks

    def choose_masks(self, env: VecEnv, use_masking: bool | None, width: int, obstacle: str | None) -> None:
        """Decide, at the start of a run, where its masks come from.

        :param use_masking: the argument of ``learn``
        :param width: the length of a mask, or 0 if masks mean nothing to the agent
        :param obstacle: why the agent cannot obey masks as it is set up, and what to change
        """
        require_choice("use_masking", use_masking, (None, True, False))
        self._width, self._obstacle, self._insists = width, obstacle, bool(use_masking)
        if use_masking is False or not width:
            self.mask_source = self.masks = None
        elif has_mask_method(env):
            if obstacle:
                raise ValueError(f"The env has action masks, but {obstacle}, or call learn(use_masking=False)")
            self.mask_source, self.masks = "method", masks_from_method(env, width)
        else:
            self.mask_source = "info"
            if self.masks is None:
                self.note_reset(env)
                if self.masks is not None and not self.is_fresh:
                    # Those are the masks of the episode's first state, and the present one's are not known.
                    self.masks[:] = True
        if use_masking and self.masks is None:
            raise ValueError(
                f'use_masking (True) needs discrete actions and an env with action_masks() or info["{INFO_KEY}"]; '
                "wrap it in sb3-contrib's ActionMasker, or pass use_masking=False"
            )

    def note_reset(self, env: VecEnv) -> None:
        """Take the masks of the envs' first states."""
        self.note_step(env, np.ones(env.num_envs, bool), [_NO_INFO] * env.num_envs)

    def note_step(self, env: VecEnv, dones: np.ndarray, infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
        """Take the new states' masks. Returns those to bootstrap with, which differ where an env has been reset."""
        if self.mask_source is None or not self._width:
            return None
        ended = dones.nonzero()[0].tolist()
        if self.mask_source == "method":
            self.masks = masks_from_method(env, self._width)
        else:
            present = infos
            if ended:
                present = [first if done else info for info, first, done in zip(infos, _reset_infos(env), dones)]  # noqa: B905
            if self.masks is None and not self._starts_obeying(present):
                return None
            self.masks = masks_from_infos(present, self._width)
        following = self.masks.copy()
        if ended:
            following[ended] = masks_from_infos([infos[index] for index in ended], self._width)
        return following

    def _starts_obeying(self, infos: Sequence[dict[str, Any]]) -> bool:
        """An ``info`` is seldom written with the agent in mind, so a mask there that cannot be used is no error."""
        if INFO_KEY not in set().union(*infos):
            return False
        if (mask := next(mask_in_info(info) for info in infos if INFO_KEY in info)) is None:
            return False
        problem = self._obstacle
        if mask.size != self._width:
            problem = f"they have {mask.size} entries for {self._width} actions; mend the env"
        if problem:
            message = f'The env has masks in info["{INFO_KEY}"], but {problem}, or call learn(use_masking=False)'
            if self._insists:
                raise ValueError(message)
            warnings.warn(f"{message}. They are not obeyed.", stacklevel=2)
            self.mask_source = None
        return not problem
