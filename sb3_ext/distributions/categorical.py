"""C51's projection and loss (Bellemare et al. 2017)."""

import torch as th
from torch import Tensor


def project(values: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """mᵢ = Σⱼ pⱼ · max(0, 1 − |clip(yⱼ) − zᵢ| / Δz): each value's mass goes to its two nearest atoms.

    This form has no index to round out of range, and no atomic adds to make a GPU's result vary.

    :param values: (batch, m)
    :param probabilities: (batch, m)
    :param atoms: (n,), evenly spaced and ascending
    :return: (batch, n)
    """
    last = len(atoms) - 1
    positions = ((values - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
    distances = positions.unsqueeze(2) - th.arange(len(atoms), dtype=values.dtype, device=values.device)
    return distances.abs_().neg_().add_(1).clamp_(min=0).mul_(probabilities.unsqueeze(2)).sum(dim=1)


def cross_entropy(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """−Σᵢ mᵢ log pᵢ, and KL(m ‖ p), which differs from it by m's entropy and is 0 at the optimum.

    :param logits: (batch, n)
    :param target: (batch, n), the probabilities m
    :return: the loss and, without a gradient, the divergence, both (batch,)
    """
    loss = -(target * logits.log_softmax(dim=1)).sum(dim=1)
    return loss, (loss.detach() + (target * target.clamp(min=1e-30).log()).sum(dim=1)).clamp(min=0)


def central_range(values: Tensor, probabilities: Tensor, tail: float) -> tuple[Tensor, Tensor]:
    """The lowest ``tail`` quantile and the highest 1 − ``tail`` quantile in a batch of distributions.

    :param values: (batch, m), ascending
    :param probabilities: (batch, m)
    """
    cumulative = probabilities.cumsum(dim=1)
    low = values.masked_fill(cumulative < tail, th.inf).min()
    return low, values.masked_fill(cumulative - probabilities > 1 - tail, -th.inf).max()
