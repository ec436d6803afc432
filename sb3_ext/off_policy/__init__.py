"""What every agent that learns from replay shares: collecting, keeping the buffer, and running the update."""

from sb3_ext.off_policy.algorithm import ReplayAlgorithm

__all__ = ["ReplayAlgorithm"]
