"""What an Atari id means."""

import dataclasses
import difflib

import ale_py
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

gym.register_envs(ale_py)


def atari_spec(env_id: str) -> EnvSpec:
    """Find the game and the sticky-action probability that an id stands for.

    :param env_id: an id that ale-py registers, or a game's bare name, which means no sticky actions
    :return: a spec with ``game`` and ``repeat_action_probability`` in its ``kwargs``
    """
    specs = {name: spec for name, spec in gym.registry.items() if spec.entry_point == "ale_py.env:AtariEnv"}
    games = {spec.name: spec for spec in specs.values() if spec.namespace == "ALE"}

    if isinstance(env_id, str) and env_id in games:
        spec = games[env_id]
        return dataclasses.replace(spec, id=env_id, kwargs={**spec.kwargs, "repeat_action_probability": 0.0})
    if not isinstance(env_id, str) or env_id not in specs:
        closest = difflib.get_close_matches(str(env_id), [*games, *specs], n=1)
        hint = f"did you mean {closest[0]!r}? Ids" if closest else "ids"
        raise ValueError(
            f"env_id ({env_id!r}) is not an Atari id; {hint} look like 'Pong', 'ALE/Pong-v5' or 'PongNoFrameskip-v4'"
        )

    spec = specs[env_id]
    if isinstance(spec.kwargs.get("frameskip"), tuple):
        raise ValueError(
            f"env_id ({env_id!r}) skips a random number of frames, which ale-py's vector environment cannot do; "
            f"use '{spec.name}NoFrameskip-v{spec.version}'"
        )
    return spec
