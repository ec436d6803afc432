"""The terms of REINFORCE's update."""

import numpy as np
from torch import Tensor


def policy_gradient_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """−(Gₜ − B) log π(aₜ|sₜ), whose gradient is minus the score times the advantage. All (steps,)."""
    return -advantages.detach() * log_probs


def baseline_loss(values: Tensor, returns: Tensor, weights: Tensor) -> Tensor:
    """w (B(sₜ) − Gₜ)², which is least at B(s) = E[w G | s] / E[w | s]. All (steps,).

    w = 1 gives the value function, and w = ‖∇log π‖² the baseline of least variance.
    """
    return weights * (values - returns).square()


def normalized(advantages: np.ndarray) -> np.ndarray:
    """(A − mean A) / (std A + 1e-8), as in SB3's A2C. A single advantage has no spread, and is left as it is."""
    if len(advantages) == 1:
        return advantages
    return (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)


def total_variance(squared_norms: np.ndarray, squared_norm_of_sum: float) -> float:
    """tr Cov(g) ≈ (Σᵢ ‖gᵢ‖² − ‖Σᵢ gᵢ‖² / n) / (n − 1), from (n,) squared norms of independent draws of g."""
    n = len(squared_norms)
    return max(float(squared_norms.sum() - squared_norm_of_sum / n) / (n - 1), 0.0)
