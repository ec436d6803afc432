"""Action masks by sb3-contrib's convention: the env's ``action_masks()`` is true where an action is allowed."""

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.arguments import require_choice


def option_counts(space: spaces.Space) -> list[int]:
    """The number of options of each choice in an action, none for a Box. A mask has them all side by side."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


def decide_masking(use_masking: bool | None, env: VecEnv, *, usable: bool, resumed: bool | None) -> bool:
    """Whether a run obeys the env's masks.

    :param use_masking: the argument of ``learn``
    :param usable: whether masks mean anything to the agent
    :param resumed: what the interrupted run did, or None for a new run
    """
    require_choice("use_masking", use_masking, (None, True, False))
    possible = usable and is_masking_supported(env)
    if use_masking is None:
        use_masking = possible if resumed is None else resumed
    if use_masking and not possible:
        raise ValueError(
            "use_masking (True) needs discrete actions and an env with action_masks(); "
            "wrap it in sb3-contrib's ActionMasker, or pass use_masking=False"
        )
    return use_masking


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
    return as_masks(get_action_masks(env).reshape(env.num_envs, -1), env.num_envs, width)
