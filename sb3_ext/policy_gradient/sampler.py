"""Draws the actions that REINFORCE collects with, on the cheapest path that is safe."""

from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.acceleration import Plan, Structure, capture_obstacle, has_hooks, make_plan
from sb3_ext.acceleration.start_up import StartUp
from sb3_ext.acting import Actor
from sb3_ext.observations import Observation, in_dtype_of, single_precision
from sb3_ext.policy_gradient.score_policy import acts_as_built
from sb3_ext.policy_gradient.scores import actor_parameters

# Compiling takes seconds and saves microseconds a call. The other start-ups take milliseconds.
START_UP = StartUp({"recorded": 5_000, "compiled": 1_500_000, "cuda_graph": 1_000}, weight_of_done=1 / 3)
# Compiling removes the overhead of calls, which is little beside the arithmetic of a larger network.
_MAX_COMPILED_WEIGHTS = 200_000


def acting_plan(mode: str, policy: ActorCriticPolicy, repaid: Sequence[str]) -> Plan:
    """The path to act on.

    :param mode: the ``accelerate`` argument
    :param repaid: from ``START_UP.repaid``
    """
    obstacle = None
    if not acts_as_built(policy):
        obstacle = f"{type(policy).__name__} draws its actions itself"
    elif has_hooks(policy):
        obstacle = "the policy has hooks"
    parameters = actor_parameters(policy).values()
    drawbacks = START_UP.drawbacks(repaid, parameters)
    if sum(map(th.numel, parameters)) > _MAX_COMPILED_WEIGHTS:
        drawbacks["compiled"] = "the network is too large for compiling to pay"
    return make_plan(mode, policy.device, drawbacks, obstacle=obstacle, doubt=capture_obstacle(policy))


class ActionSampler:
    """Samples a ~ π(·|s) for every env of a ``VecEnv``.

    :param policy: one of ours acts on noise from the agent's generator; any other, through its ``forward``
    :param obs: like the observations of every later call
    :param masked: whether to ask the env for action masks
    """

    def __init__(self, policy: ActorCriticPolicy, env: VecEnv, obs: Observation, masked: bool, plan: Plan) -> None:
        self._built_for, self._structure = (policy, env, masked, plan.path), Structure(policy)
        self._env, self._masked = env, masked
        self._ours = policy if acts_as_built(policy) else None
        self._shape = (env.num_envs, *(policy.action_space.shape or ()))
        self._box = policy.action_space if isinstance(policy.action_space, spaces.Box) else None

        def forward(obs: th.Tensor, noise: None, masks: None) -> th.Tensor:
            return policy(obs)[0]

        noise, masks = self._other_inputs(np.random.default_rng(0))
        examples = [single_precision(obs), None if noise is None else single_precision(noise), masks]
        function = forward if self._ours is None else self._ours.act
        stateless = self._ours is not None and capture_obstacle(policy) is None and not has_hooks(policy)
        self._actor = Actor(function, examples, plan, policy.device, list(policy.parameters()), stateless)

    def suits(self, policy: ActorCriticPolicy, env: VecEnv, masked: bool, plan: Plan) -> bool:
        """Whether a sampler made now, with these arguments, would be the same."""
        return self._built_for == (policy, env, masked, plan.path) and not self._structure.has_changed()

    def __reduce__(self) -> tuple:
        # A copy would still act with the original's weights. A copied model gets None, and builds its own.
        return type(None), ()

    def _other_inputs(self, rng: np.random.Generator) -> tuple[np.ndarray | None, np.ndarray | None]:
        if self._ours is None:
            return None, None
        n_envs = self._shape[0]
        masks = (
            self._ours.check_masks(get_action_masks(self._env).reshape(n_envs, -1), n_envs) if self._masked else None
        )
        return self._ours.draw_noise(rng, n_envs), masks

    def __call__(self, obs: Observation, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the samples, the same clipped to the action space, and the masks that they obey."""
        noise, masks = self._other_inputs(rng)
        actions = self._actor(obs, noise, masks)
        if self._box is None:
            return actions, in_dtype_of(self._env.action_space, actions), masks
        actions = actions.reshape(self._shape)
        return actions, np.minimum(np.maximum(actions, self._box.low), self._box.high), masks
