"""Layers and encoders. Knows no agent."""

from sb3_ext.nn.dueling import dueling_combination
from sb3_ext.nn.encoders import DataEfficientCNN, GridCNN, NatureConvolutions
from sb3_ext.nn.impala import ImpalaCNN
from sb3_ext.nn.linear import Linear
from sb3_ext.nn.noisy import NoisyLinear, NoisySequential

__all__ = [
    "DataEfficientCNN",
    "GridCNN",
    "ImpalaCNN",
    "Linear",
    "NatureConvolutions",
    "NoisyLinear",
    "NoisySequential",
    "dueling_combination",
]
