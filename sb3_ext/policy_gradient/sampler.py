"""REINFORCE's explorer: draws the actions that it collects with, on the cheapest path that is safe."""

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.acceleration import Runner, capture_obstacle
from sb3_ext.acting import Actor, input_kinds
from sb3_ext.observations import Observation, in_dtype_of, parts_of, single_precision
from sb3_ext.policy_gradient.score_policy import acts_as_built

#: Compiling takes seconds and saves microseconds a call. The other start-ups take milliseconds.
CALLS_TO_REPAY = {"recorded": 5_000, "compiled": 1_500_000, "cuda_graph": 1_000}
#: Compiling removes the overhead of calls, which is little beside the arithmetic of a larger policy and baseline.
MAX_COMPILED_WEIGHTS = 400_000


def current_sampler(
    runner: Runner, mode: str, policy: ActorCriticPolicy, obs: Observation, masks: np.ndarray | None
) -> "ActionSampler":
    """The sampler for the policy as it is now.

    :param mode: the ``accelerate`` argument
    """
    obstacle = None if acts_as_built(policy) else f"{type(policy).__name__} draws its actions itself"
    runner.check(mode, (policy,), obstacle=obstacle)
    kinds = (input_kinds(obs, masks), runner.has_hooks)
    return runner.get("act", lambda: ActionSampler(policy, obs, masks, runner), (), kinds)


class ActionSampler:
    """Samples a ~ π(·|s) for every env of a ``VecEnv``.

    :param policy: one of ours acts on noise from the agent's generator; any other, through its ``forward``
    :param obs: like the observations of every later call
    :param masks: likewise
    """

    def __init__(self, policy: ActorCriticPolicy, obs: Observation, masks: np.ndarray | None, runner: Runner) -> None:
        self._ours = policy if acts_as_built(policy) else None
        self._space, self._n_envs = policy.action_space, len(parts_of(obs)[0])

        def forward(obs: th.Tensor, noise: None, masks: None) -> th.Tensor:
            return policy(obs)[0]

        noise = self._noise(np.random.default_rng(0))
        examples = [single_precision(obs), None if noise is None else single_precision(noise), masks]
        function = forward if self._ours is None else self._ours.act
        stateless = self._ours is not None and capture_obstacle(policy) is None and not runner.has_hooks
        self._actor = Actor(function, examples, runner, list(policy.parameters()), stateless)
        self._kinds = input_kinds(obs, masks)

    def takes(self, obs: Observation, masks: np.ndarray | None) -> bool:
        return input_kinds(obs, masks) == self._kinds

    def _noise(self, rng: np.random.Generator) -> np.ndarray | None:
        return None if self._ours is None else self._ours.draw_noise(rng, self._n_envs)

    def __call__(
        self, obs: Observation, masks: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples, and the same as the env takes them: clipped to a Box, or in the space's dtype."""
        if masks is not None and self._ours is not None:
            self._ours.check_masks(masks, self._n_envs)
        actions, space = self._actor(obs, self._noise(rng), masks), self._space
        if not isinstance(space, spaces.Box):
            return actions, in_dtype_of(space, actions)
        actions = actions.reshape(self._n_envs, *space.shape)
        return actions, np.minimum(np.maximum(actions, space.low), space.high)
