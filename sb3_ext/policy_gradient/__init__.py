"""REINFORCE, its policies, returns, baselines and episode storage."""

from sb3_ext.policy_gradient.policies import GaussianPolicy, LinearSoftmaxPolicy, SoftmaxPolicy
from sb3_ext.policy_gradient.reinforce import REINFORCE

__all__ = ["REINFORCE", "GaussianPolicy", "LinearSoftmaxPolicy", "SoftmaxPolicy"]
