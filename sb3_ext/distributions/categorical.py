"""C51's projection and loss (Bellemare et al. 2017)."""

import torch as th
from torch import Tensor


def project(values: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """mᵢ = Σⱼ pⱼ · max(0, 1 − |clip(yⱼ) − zᵢ| / Δz): each value's mass goes to its two nearest atoms.

    Time and memory are linear in m and n.

    :param values: (batch, m), in any order
    :param probabilities: (batch, m)
    :param atoms: (n,), evenly spaced and ascending
    :return: (batch, n)
    """
    last = len(atoms) - 1
    positions = ((values - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
    # The clamp also keeps a NaN's index in range. The NaN itself goes on in the masses.
    below = positions.long().clamp(0, last - 1)
    share_above = positions - below
    masses = th.cat([(1 - share_above) * probabilities, share_above * probabilities], dim=1)
    return (sum_in_any_order if masses.is_cuda else sum_into_bins)(masses, th.cat([below, below + 1], dim=1), last + 1)


def sum_into_bins(masses: Tensor, bins: Tensor, n_bins: int) -> Tensor:
    """From (batch, m) masses and the bin of each, the (batch, n_bins) totals."""
    return masses.new_zeros(len(masses), n_bins).scatter_add_(1, bins, masses)


def sum_in_any_order(masses: Tensor, bins: Tensor, n_bins: int) -> Tensor:
    """``sum_into_bins`` for a GPU, whose order of adding varies: a sum of integers does not depend on it.

    Each mass is rounded down to a multiple of a unit that is about 10⁻¹⁹ of the most that its row could add up to.
    """
    unit = masses.amax(dim=1, keepdim=True).clamp(min=2.0**-50) * (masses.shape[1] * 2.0**-62)
    return sum_into_bins((masses / unit).long(), bins, n_bins) * unit


def cross_entropy(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """−Σᵢ mᵢ log pᵢ, and KL(m ‖ p), which differs from it by m's entropy and is 0 at the optimum.

    :param logits: (batch, n)
    :param target: (batch, n), the probabilities m
    :return: the loss and, without a gradient, the divergence, both (batch,)
    """
    loss = -(target * logits.log_softmax(dim=1)).sum(dim=1)
    return loss, (loss.detach() + (target * target.clamp(min=1e-30).log()).sum(dim=1)).clamp(min=0)
