"""Action masks by sb3-contrib's convention: the env's ``action_masks()`` is true where an action is allowed."""

import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.vec_env import VecEnv


def as_masks(masks: np.typing.ArrayLike, n_rows: int, width: int) -> np.ndarray:
    """Check masks, and return them as booleans of shape (n_rows, width). One mask may stand for every row."""
    allowed = np.asarray(masks, dtype=bool)
    if allowed.shape != (n_rows, width):
        if allowed.shape not in ((width,), (1, width)):
            raise ValueError(f"action_masks has shape {allowed.shape}, but ({n_rows}, {width}) is needed")
        allowed = np.tile(allowed, (n_rows, 1))
    if not allowed.any(axis=1).all():
        raise ValueError("action_masks forbids every action; at least one must be allowed")
    return allowed


def env_masks(env: VecEnv, width: int) -> np.ndarray:
    """The masks of the states that the envs are in now."""
    return as_masks(get_action_masks(env), env.num_envs, width)
