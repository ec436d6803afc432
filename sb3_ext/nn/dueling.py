"""The dueling combination (Wang et al. 2016)."""

from torch import Tensor


def dueling_combination(value: Tensor, advantages: Tensor) -> Tensor:
    """Q = V + A − meanₐ A, for each atom or quantile.

    :param value: (batch, 1, ...)
    :param advantages: (batch, actions, ...)
    """
    return advantages + (value - advantages.mean(dim=1, keepdim=True))
