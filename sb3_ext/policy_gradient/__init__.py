"""REINFORCE, its policies, returns, baselines and episode storage."""

from sb3_ext.policy_gradient.policies import GaussianPolicy, LinearSoftmaxPolicy, SoftmaxPolicy
from sb3_ext.policy_gradient.reinforce import REINFORCE
from sb3_ext.policy_gradient.score_policy import ScorePolicy

__all__ = ["REINFORCE", "GaussianPolicy", "LinearSoftmaxPolicy", "ScorePolicy", "SoftmaxPolicy"]
