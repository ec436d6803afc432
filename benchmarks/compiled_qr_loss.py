"""Importing this compiles sb3-contrib's quantile loss for runs with 100 quantiles or more.

The zoo's QR-DQN config for LunarLander has 170 quantiles, and spends nine tenths of its time in that loss: about an
hour of one core for each seed. Compiling it changes no maths, and can only flatter the zoo's time.
"""

from collections.abc import Callable
from functools import cache

import torch as th
from sb3_contrib.qrdqn import qrdqn

stock = qrdqn.quantile_huber_loss


@cache
def compiled() -> Callable[..., th.Tensor]:
    return th.compile(stock, dynamic=False)


def quantile_huber_loss(current: th.Tensor, target: th.Tensor, **kwargs: bool) -> th.Tensor:
    return (compiled() if current.shape[-1] >= 100 else stock)(current, target, **kwargs)


qrdqn.quantile_huber_loss = quantile_huber_loss
