"""ε-greedy action choice."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.acceleration import Runner
from sb3_ext.acting import Actor
from sb3_ext.config import Config
from sb3_ext.observations import Observation, in_dtype_of, parts_of


def epsilon_greedy(
    greedy: Callable[[], np.ndarray],
    coins: list[float],
    epsilon: float,
    space: spaces.Discrete,
    masks: np.ndarray | None,
) -> np.ndarray:
    """Each env tosses its own coin. ``greedy`` is not called if all of them explore.

    :param coins: a uniform number in [0, 1) for each env. One that falls below ε is uniform there, so it also
        picks the action.
    :param masks: (n_envs, n_actions), true where an action is allowed
    """
    exploring = [index for index, coin in enumerate(coins) if coin < epsilon]
    actions = greedy() if len(exploring) < len(coins) else np.empty(len(coins), np.int64)
    for index in exploring:
        allowed = range(int(space.n)) if masks is None else masks[index].nonzero()[0]
        actions[index] = int(space.start) + allowed[int(coins[index] / epsilon * len(allowed)) % len(allowed)]
    return in_dtype_of(space, actions)


class Explorer:
    """Observations and masks in, actions out: ε-greedy on the online network, with its noisy layers on."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __call__(
        self,
        policy: Any,
        config: Config,
        obs: Observation,
        masks: np.ndarray | None,
        epsilon: float,
        rng: np.random.Generator,
    ) -> np.ndarray:
        coins = rng.random(len(parts_of(obs)[0])).tolist()
        greedy = partial(self._greedy, policy, config, obs, masks, rng)
        return epsilon_greedy(greedy, coins, epsilon, policy.action_space, masks)

    def _greedy(
        self, policy: Any, config: Config, obs: Observation, masks: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        online, runner = policy.networks[0], self._runner
        runner.check(config.accelerate, policy.networks, policy.optimizer)
        if runner.mode_matters and online.training:
            policy.set_training_mode(False)
        inputs = (obs, rng.standard_normal(online.noise_size, np.float32) if online.noise_size else None, masks)

        def build() -> Actor:
            act = partial(online.act, cvar_alpha=config.cvar_alpha)
            return Actor(act, inputs, runner, list(online.parameters()), online.stateless)

        kinds = (masks is None, [part.dtype for part in parts_of(obs)])
        return runner.get("act", build, (config.constants,), kinds)(*inputs)
