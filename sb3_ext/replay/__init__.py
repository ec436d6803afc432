"""Prioritized n-step replay. Knows no agent."""

from sb3_ext.replay.buffer import PrioritizedReplayBuffer
from sb3_ext.replay.sampler import PrioritizedReplayBufferSamples
from sb3_ext.replay.transitions import Transitions

__all__ = ["PrioritizedReplayBuffer", "PrioritizedReplayBufferSamples", "Transitions"]
