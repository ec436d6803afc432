"""n-step windows over a ring of transitions."""

import torch as th
from torch import Tensor


def window_indices(starts: Tensor, n_steps: int, n_envs: int, capacity: int) -> Tensor:
    """(batch, n_steps): each start and the items that follow it in the same env. Item = row · n_envs + env."""
    return (starts.unsqueeze(1) + th.arange(0, n_steps * n_envs, n_envs, device=starts.device)) % capacity


def n_step_return(rewards: Tensor, is_last: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """Σₖ γᵏ rₜ₊ₖ over the m ≤ n steps that are really in the window.

    :param rewards: (batch, n)
    :param is_last: (batch, n), true at a step that ends an episode or is the newest one stored
    :return: the sum and m, both (batch, 1)
    """
    n_steps = rewards.shape[1]
    offsets = th.arange(n_steps, device=rewards.device)
    last = th.where(is_last, offsets, n_steps - 1).amin(dim=1, keepdim=True)
    return th.where(offsets <= last, rewards * gamma**offsets, 0.0).sum(dim=1, keepdim=True), last + 1
