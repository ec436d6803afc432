"""The Q-learning agents and the core that they share."""

from sb3_ext.q_learning.defaults import AS_PUBLISHED
from sb3_ext.q_learning.per_dqn import DoubleDuelingPERDQN
from sb3_ext.q_learning.per_qrdqn import PrioritizedQRDQN
from sb3_ext.q_learning.rainbow import RainbowDQN

__all__ = ["AS_PUBLISHED", "DoubleDuelingPERDQN", "PrioritizedQRDQN", "RainbowDQN"]
