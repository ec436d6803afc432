"""From an env's observations to its actions, without SB3's per-step conversions."""

from sb3_ext.acting.actor import Actor
from sb3_ext.acting.masks import as_masks, env_masks

__all__ = ["Actor", "as_masks", "env_masks"]
