"""The quantile regression loss (Dabney et al. 2018)."""

import torch as th
from torch import Tensor

from sb3_ext.acceleration import is_fusing

# From this many pairs a sample, sorting is quicker on a CPU than pairwise code: eager, and fused into one loop.
SORT_FROM_PAIRS, SORT_FROM_FUSED_PAIRS = 64 * 64, 3072 * 3072


def midpoints(n: int, device: th.device) -> Tensor:
    """τ̂ᵢ = (2i − 1) / 2n: the quantiles there are the n points closest to a distribution in 1-Wasserstein distance."""
    return (th.arange(n, device=device) + 0.5) / n


def quantile_loss(quantiles: Tensor, targets: Tensor, fractions: Tensor, kappa: float) -> Tensor:
    """Σᵢ meanⱼ |τᵢ − 1{u < 0}| L_κ(u), with u = yⱼ − θᵢ and L_κ the Huber loss. κ = 0 means |u|.

    :param quantiles: (batch, n), the estimates θ
    :param targets: (batch, m), the samples y, which get no gradient
    :param fractions: (n,) or (batch, n), the levels τ
    :return: (batch,)
    """
    n_pairs = quantiles.shape[1] * targets.shape[1]
    sort = quantiles.is_cpu and n_pairs >= (SORT_FROM_FUSED_PAIRS if is_fusing() else SORT_FROM_PAIRS)
    fixed = quantiles.detach()
    loss, slope = (sorted_sums if sort else pairwise_sums)(fixed, targets.detach(), fractions, kappa)
    # The slope comes with the loss, which spares the backward pass a second visit to every pair.
    return th.addcmul(loss, slope, quantiles - fixed).sum(dim=1) / targets.shape[1]


def pairwise_sums(quantiles: Tensor, targets: Tensor, fractions: Tensor, kappa: float) -> tuple[Tensor, Tensor]:
    """Each quantile's loss summed over the targets, and its derivative by that quantile. Both are (batch, n)."""
    u = targets.unsqueeze(1) - quantiles.unsqueeze(2)
    fractions = fractions.unsqueeze(-1)
    if kappa == 0:
        signed_weights = th.where(u < 0, fractions - 1, fractions)
        return (signed_weights * u).sum(dim=2), -signed_weights.sum(dim=2)
    clipped = u.clamp(-kappa, kappa)
    # Twice the weight, τ above a quantile and 1 − τ below, times the clipped error. A comparison would be slower.
    pull = th.addcmul(clipped, clipped.abs(), 2 * fractions - 1)
    return (pull * u.sub(clipped, alpha=0.5)).sum(dim=2) / 2, pull.sum(dim=2) / -2


def sorted_sums(quantiles: Tensor, targets: Tensor, fractions: Tensor, kappa: float) -> tuple[Tensor, Tensor]:
    """``pairwise_sums`` in O((n + m) log m), from prefix sums of the sorted targets. For the CPU."""
    # Differences of prefix sums of squares would lose float32's digits at large or widely spread returns.
    centre = targets.mean(dim=1, keepdim=True)
    theta, y = (quantiles - centre).double(), (targets - centre).sort(dim=1).values.double()
    powers = th.stack([th.ones_like(y), y, y * y] if kappa else [th.ones_like(y), y])
    prefix = th.nn.functional.pad(powers.cumsum(dim=2), (1, 0))

    def below(edge: Tensor) -> Tensor:
        """Σ 1, Σ y and Σ y² over the targets below each edge."""
        return prefix.gather(2, th.searchsorted(y, edge).expand(len(prefix), -1, -1))

    def linear(sums: Tensor, sign: int) -> tuple[Tensor, Tensor]:
        scale = kappa or 1.0
        return scale * (sign * (sums[1] - sums[0] * theta) - sums[0] * (kappa / 2)), (-sign * scale) * sums[0]

    def quadratic(sums: Tensor) -> tuple[Tensor, Tensor]:
        slope = sums[0] * theta - sums[1]
        return (sums[2] + theta * (slope - sums[1])) / 2, slope

    middle = below(theta)
    low, high = (below(theta - kappa), below(theta + kappa)) if kappa else (middle, middle)
    left, right = th.stack(linear(low, -1)), th.stack(linear(prefix[:, :, -1:] - high, 1))
    if kappa:
        left, right = left + th.stack(quadratic(middle - low)), right + th.stack(quadratic(high - middle))
    loss, slope = ((1 - fractions) * left + fractions * right).to(quantiles.dtype)
    return loss, slope
