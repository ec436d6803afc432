"""The estimate of the policy gradient: the step along it, and its variance."""

import numpy as np
import torch as th

from sb3_ext.policy_gradient.buffer import EpisodeBuffer
from sb3_ext.policy_gradient.losses import policy_gradient_loss, total_variance
from sb3_ext.policy_gradient.rollout import Rollout


def count_samples(buffer: EpisodeBuffer) -> int:
    """What the sum over steps is divided by. The steps of whole episodes would not do: their number is random."""
    return len(buffer.trajectory_lengths) if buffer.episodic else buffer.size()


def step_policy(rollout: Rollout, advantages: np.ndarray, ent_coef: float, divisor: float) -> dict[str, float]:
    """Take one step along (1/N) Σₜ [Aₜ ∇log π(aₜ|sₜ) + ent_coef ∇H(π(·|sₜ))], and return what to log.

    :param advantages: (steps,), A
    :param divisor: N
    """
    buffer = rollout.buffer
    totals = th.zeros(2, device=buffer.device)

    def loss(rows: slice) -> th.Tensor:
        log_probs, entropy = rollout.evaluate(rows)
        policy_loss = policy_gradient_loss(log_probs, buffer.tensors(advantages, rows)).sum()
        entropy_loss = -entropy.sum()
        totals.add_(th.stack([policy_loss, entropy_loss]).detach())
        return (policy_loss + ent_coef * entropy_loss if ent_coef else policy_loss) / divisor

    norm = rollout.descend(loss, buffer.size())
    policy_loss, entropy_loss = (totals / buffer.size()).tolist()
    return {"gradient_norm": norm, "policy_loss": policy_loss, "entropy_loss": entropy_loss}


def gradient_variance(rollout: Rollout, advantages: np.ndarray) -> float:
    """tr Cov of one trajectory's estimate, from two or more trajectories.

    :param advantages: (steps,)
    """
    lengths = rollout.buffer.trajectory_lengths
    coefficients = advantages * (len(lengths) / count_samples(rollout.buffer))
    (of_sum,) = rollout.squared_score_norms(lengths.sum(keepdims=True), coefficients)
    return total_variance(rollout.squared_score_norms(lengths, coefficients), of_sum)
