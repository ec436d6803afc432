"""The settings of every agent that learns from replay."""

import math
from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_ext.arguments import require_choice, require_integer
from sb3_ext.config import Settler
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.priorities import PRIORITY_MODES

#: The buffer's attributes that are settings of the agent, and their names there.
BUFFER_SETTINGS = {
    "gamma": "gamma",
    "n_steps": "n_steps",
    "mode": "per_mode",
    "alpha": "per_alpha",
    "beta": "per_beta",
    "eps": "per_eps",
}
#: The settings that only an empty buffer can follow.
BUFFER_SHAPE = frozenset({"buffer_size", "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"})
# (α, β) in Schaul et al. 2016
_RANK_EXPONENTS = (0.7, 0.5)


def settle_updates(settle: Settler, n_envs: int) -> None:
    """When updates happen, and how large they are."""
    settle.common()
    settle.integer("batch_size", change="free")
    settle.number("learning_starts", 0, change="free")
    settle.number("tau", 0, 1, change="free")
    settle.number("target_update_interval", 1, change="free")
    settle.integer("weight_averaging", 0, change="never")

    # By default the ratio of updates to env steps is the same for any number of envs.
    steps_per_update = settle.defaults["steps_per_update"]
    common = math.gcd(steps_per_update, n_envs)
    # A train_freq written for SB3 comes with SB3's one gradient step.
    settle.integer(
        "gradient_steps", -1, default=1 if settle.is_given("train_freq") else n_envs // common, change="free"
    )
    settle.values["train_freq"] = _train_freq(settle.take("train_freq", steps_per_update // common, change="free"))


def _train_freq(value: Any) -> TrainFreq:
    frequency, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    require_integer("train_freq", frequency)
    require_choice("train_freq's unit", getattr(unit, "value", unit), ("step", "episode"))
    return TrainFreq(int(frequency), TrainFrequencyUnit(unit))


def settle_replay(settle: Settler) -> None:
    """The buffer, its windows and its priorities."""
    buffer_class = settle.take("replay_buffer_class", PrioritizedReplayBuffer, change="free")
    ours = issubclass(buffer_class, PrioritizedReplayBuffer)
    has_windows = ours or issubclass(buffer_class, NStepReplayBuffer)
    if has_windows:
        _take_over_buffer_kwargs(settle, BUFFER_SETTINGS if ours else {"gamma": "gamma", "n_steps": "n_steps"})
    settle.take("replay_buffer_kwargs", {}, change="free")
    settle.choice("optimize_memory_usage", default=False, change="free")
    settle.integer("buffer_size", change="free")
    settle.number("gamma", 0, 1, change="free")

    foreign = f"with replay_buffer_class={buffer_class.__name__}"
    n_steps = settle.integer("n_steps", default=None if has_windows else 1)
    if not has_windows and n_steps > 1:
        raise ValueError(f"n_steps ({n_steps}) cannot apply {foreign}, which has one-step returns only")
    mode = settle.choice("per_mode", PRIORITY_MODES, default=None if ours else "uniform")
    if not ours and mode != "uniform":
        raise ValueError(f"per_mode ({mode!r}) cannot apply {foreign}, which is sampled uniformly")

    uniform = mode == "uniform" and ('with per_mode="uniform"' if ours else foreign)
    alpha, beta = _RANK_EXPONENTS if mode == "rank" else (None, None)
    settle.number("per_alpha", 0, default=alpha, unless=uniform, change="free")
    settle.number("per_beta", 0, default=beta, unless=uniform, change="free")
    settle.number("per_final_beta", 0, unless=uniform, change="free")
    settle.number("per_eps", 0, unless=uniform or (mode == "rank" and 'with per_mode="rank"'), change="free")


def _take_over_buffer_kwargs(settle: Settler, names: dict[str, str]) -> None:
    """SB3 has users configure a buffer through ``replay_buffer_kwargs``; such values become the agent's."""
    given = settle.given
    kwargs = given.get("replay_buffer_kwargs") or {}
    for key in kwargs.keys() & names.keys():
        if given.get(names[key]) not in (None, kwargs[key]):
            raise ValueError(
                f"replay_buffer_kwargs has {key}={kwargs[key]!r}, but {names[key]} is {given[names[key]]!r}"
            )
        given[names[key]] = kwargs[key]
    given["replay_buffer_kwargs"] = {key: value for key, value in kwargs.items() if key not in names}
