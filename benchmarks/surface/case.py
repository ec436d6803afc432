"""A row of the table, and the agents that the rows compare."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DQN

from sb3_ext import AS_PUBLISHED, REINFORCE, DoubleDuelingPERDQN, PrioritizedQRDQN, PrioritizedReplayBuffer, RainbowDQN

#: Ours and its nearest stock class. A star marks a stock class that does less work.
PAIRS: dict[str, tuple[Any, Any, str]] = {
    "switches off": (DoubleDuelingPERDQN, DQN, "DQN"),
    "per_dqn": (DoubleDuelingPERDQN, DQN, "DQN"),
    "rainbow": (RainbowDQN, DQN, "DQN*"),
    "per_qrdqn": (PrioritizedQRDQN, QRDQN, "QRDQN"),
    "reinforce": (REINFORCE, A2C, "A2C"),
}
#: With these, ours has exactly DQN's work to do.
SWITCHES_OFF = {"double_q": False, "dueling": False, "per_mode": "uniform", "n_steps": 1}


class Case(NamedTuple):
    """``build(ours)`` prepares one side, and returns a function that does ``units`` of the work."""

    name: str
    against: str
    build: Callable[[bool], Callable[[], object]]
    units: int = 1
    warm_ups: int = 2


def with_stock_sizes(pair: str, ours: bool, settings: dict[str, Any]) -> dict[str, Any]:
    """Add the stock classes' default network and capacity, which are not ours, and take out what we add to it."""
    if pair == "reinforce":
        return settings
    network = {"net_arch": [64, 64], **({"n_quantiles": 200} if pair == "per_qrdqn" else {})}
    own = AS_PUBLISHED if ours else {}
    return {"buffer_size": 10**6} | own | settings | {"policy_kwargs": network | settings.get("policy_kwargs", {})}


def fill(buffer: Any) -> None:
    """Make a buffer of vectors full at once, which would take minutes through ``add``."""
    rng = np.random.default_rng(0)
    for table in (buffer.observations, buffer.next_observations, buffer.rewards):
        rng.random(dtype=np.float32, out=table)
    for table in (buffer.actions, buffer.dones, buffer.timeouts):
        table[:] = 0
    if isinstance(buffer, PrioritizedReplayBuffer):
        buffer.storage.n_laps = 1
        buffer.sampler.n_waiting = buffer.sampler.size
    else:
        buffer.full = True
