"""Rainbow, Double Dueling DQN, prioritized replay and REINFORCE for Stable-Baselines3."""

from sb3_ext.evaluation import QRTD
from sb3_ext.export import export_onnx
from sb3_ext.policy_gradient import REINFORCE, GaussianPolicy, LinearSoftmaxPolicy, SoftmaxPolicy
from sb3_ext.q_learning import DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from sb3_ext.replay import PrioritizedReplayBuffer

__all__ = [
    "QRTD",
    "REINFORCE",
    "DoubleDuelingPERDQN",
    "GaussianPolicy",
    "LinearSoftmaxPolicy",
    "PrioritizedQRDQN",
    "PrioritizedReplayBuffer",
    "RainbowDQN",
    "SoftmaxPolicy",
    "export_onnx",
]
