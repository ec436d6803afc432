"""Env ids: MinAtar's, and what an id needs installed."""

import importlib
from collections.abc import Iterable

import gymnasium as gym

from sb3_ext.zoo.errors import UsageError, require_extra, suggestion

_MINATAR_GAMES = {
    "Asterix": "asterix",
    "Breakout": "breakout",
    "Freeway": "freeway",
    "Seaquest": "seaquest",
    "SpaceInvaders": "space_invaders",
}
# The start of an entry point: the extra, and the module that it brings.
_EXTRAS = {
    "gymnasium.envs.box2d": ("box2d", "Box2D"),
    "gymnasium.envs.mujoco": ("mujoco", "mujoco"),
    "minatar.": ("minatar", "minatar"),
}


def register_minatar() -> None:
    """MinAtar relies on plugins that Gymnasium no longer loads, and its own ``register_envs`` imports seaborn."""
    for name, game in _MINATAR_GAMES.items():
        for version in (0, 1):
            if (env_id := f"MinAtar/{name}-v{version}") not in gym.registry:
                kwargs = {"game": game, "use_minimal_action_set": version == 1}
                gym.register(env_id, "minatar.gym:BaseEnv", kwargs=kwargs)


def import_packages(names: Iterable[str]) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise UsageError(
                f"--gym-packages ({name}) must name a module that is installed or in the working directory"
            ) from error


def require_env(env_id: str) -> None:
    if env_id not in gym.registry:
        if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
            require_extra(env_id, "atari", "ale_py")
        way_out = suggestion(env_id, gym.registry, "give the module that registers it to --gym-packages")
        raise UsageError(f"{env_id} is not a registered env; {way_out}")
    for prefix, (extra, module) in _EXTRAS.items():
        if str(gym.registry[env_id].entry_point).startswith(prefix):
            require_extra(env_id, extra, module)
