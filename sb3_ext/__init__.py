"""Rainbow, Double Dueling DQN, prioritized replay and REINFORCE for Stable-Baselines3."""

from sb3_ext.q_learning import DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from sb3_ext.replay import PrioritizedReplayBuffer

__all__ = ["DoubleDuelingPERDQN", "PrioritizedQRDQN", "PrioritizedReplayBuffer", "RainbowDQN"]
