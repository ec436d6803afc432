"""Living with SB3's own replay buffers."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_ext.replay.buffer import PrioritizedReplayBuffer
from sb3_ext.replay.storage import mark_time_limit

#: The buffers that SB3 picks by itself. They hold plain transitions, so they can be converted.
PLAIN_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def with_one_axis(actions: spaces.Space) -> spaces.Space:
    """The action space to build a buffer with: SB3's count only the first axis of several choices."""
    if isinstance(actions, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(actions.nvec.ravel(), actions.dtype, start=actions.start.ravel())
    return spaces.MultiBinary(spaces.flatdim(actions)) if isinstance(actions, spaces.MultiBinary) else actions


def cut_open_episodes(buffer: ReplayBuffer, envs: np.ndarray | bool = True) -> None:
    """Keep n-step windows and HER's episodes from running on into what these envs give next."""
    if isinstance(buffer, PrioritizedReplayBuffer):
        buffer.truncate_last_trajectory(envs)
    elif hasattr(buffer, "truncate_last_trajectory"):
        buffer.truncate_last_trajectory()
    elif isinstance(buffer, NStepReplayBuffer) and buffer.size():
        mark_time_limit(buffer.dones[buffer.pos - 1], buffer.timeouts[buffer.pos - 1], envs)


def copy_transitions(source: ReplayBuffer, target: PrioritizedReplayBuffer) -> None:
    """Add a plain SB3 buffer's transitions to ``target``, oldest first."""
    rows = np.arange(source.size())
    if source.full:
        # SB3's memory-saving layout has overwritten the oldest row's observation.
        rows = np.roll(rows, -source.pos)[int(source.optimize_memory_usage) :]

    def row_of(table: Any, row: int) -> dict[Any, np.ndarray]:
        return {key: part[row] for key, part in table.items()} if isinstance(table, dict) else {None: table[row]}

    for row in rows.tolist():
        current = row_of(source.observations, row)
        if source.optimize_memory_usage:
            following = row_of(source.observations, (row + 1) % source.buffer_size)
        else:
            following = row_of(source.next_observations, row)
        infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in source.timeouts[row]]
        observations: Any = (current.get(None, current), following.get(None, following))
        target.add(observations[0], observations[1], source.actions[row], source.rewards[row], source.dones[row], infos)
