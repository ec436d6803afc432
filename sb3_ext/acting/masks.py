"""Action masks, true where an action is allowed: sb3-contrib's ``action_masks()`` or Gymnasium's ``info``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

METHOD, INFO_KEY = "action_masks", "action_mask"


def option_counts(space: spaces.Space) -> list[int]:
    """The number of options of each choice in an action, none for a Box. A mask has them all side by side."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


def as_masks(masks: np.typing.ArrayLike, n_rows: int, width: int, name: str = METHOD) -> np.ndarray:
    """Check masks, and return them as booleans of shape (n_rows, width). One mask may stand for every row."""
    given = np.asarray(masks)
    if given.dtype.kind != "b" and (given.dtype.kind not in "iuf" or not (given >= 0).all()):
        raise ValueError(f"{name} must be true or 1 where an action is allowed and 0 elsewhere, not {masks!r}")
    allowed = given.astype(bool)
    if allowed.shape != (n_rows, width):
        if allowed.shape not in ((width,), (1, width)):
            raise ValueError(f"{name} has shape {allowed.shape}, but ({n_rows}, {width}) is needed")
        allowed = np.tile(allowed, (n_rows, 1))
    if not allowed.any(axis=1).all():
        raise ValueError(f"{name} forbids every action; at least one must be allowed")
    return allowed


def has_mask_method(env: VecEnv) -> bool:
    """SB3's own agents never ask a ``VecEnv`` about its envs, so its ways to ask may be missing, or be stubs."""
    try:
        if not env.has_attr(METHOD):
            return False
    except Exception:
        return False
    try:
        masks = env.env_method(METHOD)
    except NotImplementedError:
        return False
    except AttributeError as error:
        if error.name not in (METHOD, "env_method"):
            raise
        return False
    return masks is not None and len(masks) > 0 and all(mask is not None for mask in masks)


def masks_from_method(env: VecEnv, width: int) -> np.ndarray:
    """The masks of the states that the envs are in now."""
    return as_masks(np.reshape(env.env_method(METHOD), (env.num_envs, -1)), env.num_envs, width)


def mask_in_info(info: dict[str, Any]) -> np.ndarray | None:
    """Gymnasium gives a tuple of masks for several choices."""
    mask = info.get(INFO_KEY)
    return None if mask is None else np.hstack(mask) if isinstance(mask, tuple) else np.ravel(mask)


def masks_from_infos(infos: Sequence[dict[str, Any]], width: int) -> np.ndarray:
    """(len(infos), width). A state that comes without a mask allows every action, and so does one with no move left."""
    masks = np.ones((len(infos), width), bool)
    for row, mask in enumerate(map(mask_in_info, infos)):
        if mask is not None and mask.any():
            masks[row] = as_masks(mask, 1, width, f'info["{INFO_KEY}"]')
    return masks
