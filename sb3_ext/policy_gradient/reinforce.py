"""REINFORCE (Williams 1992) as an SB3 on-policy algorithm."""

import math
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule, explained_variance
from torch import nn
from torch.utils._pytree import tree_leaves

from sb3_ext.acceleration import MODES
from sb3_ext.arguments import require_choice, require_finite, require_integer, require_number, require_zero_based
from sb3_ext.observations import Observation, space_parts
from sb3_ext.policy_gradient.baselines import RunningMean, ValueHead
from sb3_ext.policy_gradient.buffer import EpisodeBuffer, EpisodeSamples
from sb3_ext.policy_gradient.collection import EpisodeCollector
from sb3_ext.policy_gradient.losses import baseline_loss, normalized, policy_gradient_loss, total_variance
from sb3_ext.policy_gradient.policies import (
    GaussianPolicy,
    LinearSoftmaxPolicy,
    ScorePolicy,
    SoftmaxPolicy,
    acts_as_built,
)
from sb3_ext.policy_gradient.returns import differential_returns, reward_to_go, trajectory_returns
from sb3_ext.policy_gradient.scores import squared_gradient_norms

DEFAULT_LEARNING_RATE = 3e-3
# A CNN's wide layers move its logits far more for the same rate, and the policy can collapse onto one action.
DEFAULT_IMAGE_LEARNING_RATE = 3e-4
DEFAULT_VF_COEF = 0.5
DEFAULT_VF_STEPS = 5
# The baseline's steps share out the rollout, as long as each gets this many env steps.
_MIN_VF_BATCH = 200

# A rollout goes through the network in pieces of at most so many steps and so many numbers, which bounds memory.
_MAX_STEPS_AT_ONCE = 2**14
_MAX_NUMBERS_AT_ONCE = 2**24

_ALIAS_EXTRACTORS = {
    ActorCriticPolicy: FlattenExtractor,
    ActorCriticCnnPolicy: NatureCNN,
    MultiInputActorCriticPolicy: CombinedExtractor,
}


class REINFORCE(EpisodeCollector):
    """REINFORCE: one step along the mean over episodes of Σₜ (Gₜ − B) ∇log π(aₜ|sₜ), then a fit of the baseline B.

    :param policy: "MlpPolicy", "CnnPolicy" or "MultiInputPolicy", which give a ``SoftmaxPolicy`` or a
        ``GaussianPolicy`` to suit the action space; or an ``ActorCriticPolicy`` class
    :param env: The environment to learn from, or its id
    :param learning_rate: A number, or a function of the progress remaining (from 1 to 0). By default it falls
        linearly from 3e-3, or 3e-4 on images, to a tenth of that
    :param n_episodes: Whole episodes per update: each env gives ⌈n_episodes / n_envs⌉, then all start afresh. By
        default, as many as make 1000 steps at the previous rollout's mean length
    :param n_steps: Steps per env and update, for ``returns="average_reward"``; 128 by default
    :param max_episode_steps: The length at which an episode that has not ended is an error. By default 100,000, or
        fewer if the observations would fill a quarter of the machine's memory
    :param returns: "reward_to_go"; "trajectory", R(τ) for every step; or "average_reward", for continuing tasks
    :param baseline: "value", a learned B(s); "constant", an estimated one; a number; or "none"
    :param optimal_baseline: Fit the baseline with weights ‖∇log π‖², which gives the one of least variance
    :param gamma: Discount factor; by default 0.99, and 1 for ``returns="average_reward"``
    :param normalize_advantage: Standardize Gₜ − B over the rollout, at the price of a small bias
    :param ent_coef: Weight of the entropy bonus
    :param vf_coef: Weight of the learned baseline's loss; 0.5 by default
    :param vf_steps: Gradient steps on the learned baseline after each policy step, on minibatches of 200 env
        steps or more; 5 by default
    :param max_grad_norm: The norm that gradients are clipped to, or None
    :param log_gradient_variance: Log ``train/gradient_variance``, the total variance of one episode's estimate
    :param accelerate: "auto", "always" (raises when it cannot) or "never": whether acting is compiled on a CPU, or
        runs as a CUDA graph
    :param stats_window_size: The number of episodes that logged means are taken over
    :param tensorboard_log: Where to write TensorBoard logs, or None
    :param policy_kwargs: Keyword arguments of the policy
    :param verbose: 0 for no output, 1 for information, 2 for debug messages
    :param seed: Seed for the pseudo random generators
    :param device: The device to run on; "auto" takes a GPU if there is one
    :param _init_setup_model: Whether to build the network at once
    """

    algorithm_name = "REINFORCE"
    # Stand-ins until the action space is known.
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ActorCriticPolicy,
        "CnnPolicy": ActorCriticCnnPolicy,
        "MultiInputPolicy": MultiInputActorCriticPolicy,
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        n_episodes: int | None = None,
        n_steps: int | None = None,
        max_episode_steps: int | None = None,
        returns: str = "reward_to_go",
        baseline: str | float = "value",
        optimal_baseline: bool = False,
        gamma: float | None = None,
        normalize_advantage: bool = False,
        ent_coef: float = 0.0,
        vf_coef: float | None = None,
        vf_steps: int | None = None,
        max_grad_norm: float | None = 0.5,
        log_gradient_variance: bool = False,
        accelerate: str = "auto",
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,  # type: ignore[arg-type]
            n_steps=n_steps,  # type: ignore[arg-type]
            gamma=gamma,  # type: ignore[arg-type]
            gae_lambda=1.0,
            ent_coef=ent_coef,
            vf_coef=vf_coef,  # type: ignore[arg-type]
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
            use_sde=False,
            sde_sample_freq=-1,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.n_episodes = n_episodes
        self.max_episode_steps = max_episode_steps
        self.returns = returns
        self.baseline = baseline
        self.optimal_baseline = optimal_baseline
        self.normalize_advantage = normalize_advantage
        self.vf_steps = vf_steps
        self.log_gradient_variance = log_gradient_variance
        self.accelerate = accelerate

        self._policy_defaults: dict[str, Any] = {}
        self._constant_baseline = RunningMean()
        self._score_weight = RunningMean()
        self._average_reward = RunningMean()

        if _init_setup_model:
            if self.env is None:
                raise ValueError("REINFORCE needs an env; to open a saved model, use load()")
            self._setup_model()

    def _setup_model(self) -> None:
        require_zero_based(self.observation_space)
        if self.gamma is None:
            self.gamma = 0.99 if self._episodic else 1.0
        if self.learning_rate is None:
            parts = space_parts(self.observation_space)
            images = any(is_image_space(part, normalized_image=True) for part in parts)
            rate = DEFAULT_IMAGE_LEARNING_RATE if images else DEFAULT_LEARNING_RATE
            self.learning_rate = LinearSchedule(rate, rate / 10, 1.0)
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)

        if self.policy_class in _ALIAS_EXTRACTORS:
            self._policy_defaults = {"features_extractor_class": _ALIAS_EXTRACTORS[self.policy_class]}  # type: ignore[index]
            self.policy_class = GaussianPolicy if isinstance(self.action_space, spaces.Box) else SoftmaxPolicy
        if not issubclass(self.policy_class, ActorCriticPolicy):
            raise ValueError(f"policy ({self.policy_class.__name__}) must be an alias or an ActorCriticPolicy class")
        for name in ("std", "learn_std", "log_std_init"):
            if name in self.policy_kwargs and self.policy_class in (SoftmaxPolicy, LinearSoftmaxPolicy):
                raise ValueError(
                    f"{name} ({self.policy_kwargs[name]!r}) is for Box actions, not {self.action_space}; "
                    "take it out of policy_kwargs"
                )
        if "features" in self.policy_kwargs and self.policy_class in (SoftmaxPolicy, GaussianPolicy):
            raise ValueError(
                f"features in policy_kwargs cannot apply to {self.policy_class.__name__}; "
                "pass the class LinearSoftmaxPolicy as policy, or leave it unset"
            )
        arguments = self._policy_defaults | self.policy_kwargs
        self.policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **arguments)
        self.policy = self.policy.to(self.device)
        if self.policy.use_sde:
            raise ValueError("use_sde (True) is not supported: REINFORCE needs independent noise at every step")
        if self.policy.features_extractor_class is FlattenExtractor:
            self._maybe_recommend_cpu(self.policy_class.__name__)
        self._setup_buffer()

    def _check_settings(self) -> None:
        if not isinstance(self.action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(f"The action space {self.action_space} is not Box, Discrete, MultiDiscrete or MultiBinary")
        require_choice("returns", self.returns, ("reward_to_go", "trajectory", "average_reward"))
        require_choice("accelerate", self.accelerate, MODES)
        for name in ("optimal_baseline", "normalize_advantage", "log_gradient_variance"):
            require_choice(name, getattr(self, name), (True, False))
        if self.baseline is None or isinstance(self.baseline, str):
            if self.baseline not in ("value", "constant", "none"):
                raise ValueError(f"baseline ({self.baseline!r}) must be 'value', 'constant', 'none' or a number")
        else:
            require_number("baseline", self.baseline)
        if not callable(self.learning_rate):
            require_number("learning_rate", self.learning_rate, 0)
        require_number("gamma", self.gamma, 0, 1)
        require_number("ent_coef", self.ent_coef)
        if self.vf_coef is not None:
            require_number("vf_coef", self.vf_coef, 0)
        if self.max_grad_norm not in (None, math.inf):
            require_number("max_grad_norm", self.max_grad_norm, 0, above_low=True)
        for name in ("n_episodes", "n_steps", "max_episode_steps", "vf_steps"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))

        switches = ("optimal_baseline", "normalize_advantage")
        for name, applies, other in (
            ("n_episodes", self._episodic, "returns"),
            ("max_episode_steps", self._episodic, "returns"),
            ("n_steps", not self._episodic, "returns"),
            ("vf_coef", self.baseline == "value", "baseline"),
            ("vf_steps", self.baseline == "value", "baseline"),
            ("optimal_baseline", self.baseline in ("value", "constant"), "baseline"),
            # Centring the advantages would cancel any constant.
            ("normalize_advantage", self.baseline in ("value", "none"), "baseline"),
        ):
            value = getattr(self, name)
            if not applies and (value if name in switches else value is not None):
                raise ValueError(
                    f"{name} ({value!r}) does not apply with {other}={getattr(self, other)!r}; "
                    f"leave it unset, or change {other}"
                )
        if self.log_gradient_variance and self.n_envs == 1 and (self.n_episodes == 1 or not self._episodic):
            way_out = "n_episodes of 2 or more" if self._episodic else "2 or more envs"
            raise ValueError(f"log_gradient_variance (True) needs independent trajectories to compare: use {way_out}")

    @property
    def _episodic(self) -> bool:
        return self.returns != "average_reward"

    @property
    def _fewest_episodes(self) -> int:
        return 2 if self.log_gradient_variance else 1

    @property
    def constant_baseline(self) -> float:
        """The B of the next update, unless the baseline is ``"value"``."""
        if self.baseline == "constant":
            return self._constant_baseline.value
        return 0.0 if isinstance(self.baseline, str) else float(self.baseline)

    # Returns and advantages

    def _max_steps_at_once(self) -> int:
        numbers = spaces.flatdim(self.observation_space)
        return max(min(_MAX_STEPS_AT_ONCE, _MAX_NUMBERS_AT_ONCE // numbers), 4)

    def _pieces(self, n_steps: int) -> list[slice]:
        """Nearly equal ranges of steps: batch norm could not take a last one of a single step."""
        n_pieces = math.ceil(n_steps / self._max_steps_at_once())
        return [slice(*bounds) for bounds in pairwise(n_steps * k // n_pieces for k in range(n_pieces + 1))]

    @th.no_grad()
    def _values(self, observations: Observation) -> np.ndarray:
        pieces = self._pieces(len(tree_leaves(observations)[0]))
        values = [self.policy.predict_values(self.rollout_buffer.tensors(observations, rows)) for rows in pieces]
        return th.cat(values).flatten().cpu().numpy()

    def _final_values(self) -> np.ndarray:
        """V(s_T) where an episode was cut short, if the baseline is a value function; zero elsewhere."""
        values = np.zeros(self.rollout_buffer.size())
        if self.baseline == "value" and not self.optimal_baseline:
            rows, observations = self.rollout_buffer.final_observations()
            if observations is not None:
                values[rows] = self._values(observations)
        return values

    def _compute_advantages(self) -> None:
        buffer = self.rollout_buffer
        rewards = buffer.rewards.astype(np.float64)
        if self.returns == "trajectory":
            returns = trajectory_returns(rewards, buffer.ends, self.gamma)
        elif self.returns == "reward_to_go":
            returns = reward_to_go(rewards, buffer.ends, self.gamma, self._final_values())
        else:
            average = self._average_reward.value if self._average_reward.weight else float(rewards.mean())
            returns = differential_returns(rewards, buffer.ends, self.gamma, average, self._final_values())
        if self.baseline == "value":
            buffer.values = self._values(buffer.observations)
        else:
            buffer.values = np.full(len(returns), self.constant_baseline, dtype=np.float32)
        buffer.returns = returns.astype(np.float32)
        buffer.advantages = (returns - buffer.values).astype(np.float32)

    def _note_rollout(self, rollout_buffer: EpisodeBuffer) -> None:
        super()._note_rollout(rollout_buffer)
        if not self._episodic:
            self._average_reward.update(rollout_buffer.rewards, self.n_envs)
            self.logger.record("rollout/average_reward", self._average_reward.value)

    # Learning

    def train(self) -> None:
        """Take one policy gradient step on the rollout, then fit the baseline to it."""
        buffer = self.rollout_buffer
        require_finite("return minus its baseline", buffer.advantages)
        self._update_learning_rate(self.policy.optimizer)
        advantages = normalized(buffer.advantages) if self.normalize_advantage else buffer.advantages

        # Scores are those of the policy that acted, so they come before the step and in evaluation mode.
        self.policy.set_training_mode(False)
        weights = self._squared_score_norms() if self.optimal_baseline else None
        if self.log_gradient_variance:
            self._log_gradient_variance(advantages)

        self.policy.set_training_mode(buffer.size() > 1)
        self._step_policy(advantages)
        if self.baseline == "value":
            self._fit_value_baseline(weights)
        elif self.baseline == "constant":
            returns = buffer.returns[buffer.ends] if self._fits_whole_trajectories else buffer.returns
            self._constant_baseline.update(returns, len(buffer.trajectory_lengths), weights)
            self.logger.record("train/baseline", self.constant_baseline)

        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())

    @property
    def _fits_whole_trajectories(self) -> bool:
        return self.returns == "trajectory" and self.baseline == "constant"

    def _evaluate(self, batch: EpisodeSamples) -> tuple[th.Tensor, th.Tensor]:
        """log π(aₜ|sₜ) and the entropy of π(·|sₜ), each (steps,)."""
        if isinstance(self.policy, ScorePolicy) and acts_as_built(self.policy):
            distribution = self.policy.get_distribution(batch.observations, batch.action_masks)
            log_probs, entropy = distribution.log_prob(batch.actions), distribution.entropy()
        else:
            actions = batch.actions.flatten() if isinstance(self.action_space, spaces.Discrete) else batch.actions
            _, log_probs, entropy = self.policy.evaluate_actions(batch.observations, actions)
        return log_probs, -log_probs if entropy is None else entropy

    def _squared_norms(self, lengths: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """‖Σₜ cₜ ∇log π(aₜ|sₜ)‖² for each group of consecutive steps."""
        buffer = self.rollout_buffer

        def terms(rows: slice) -> th.Tensor:
            return buffer.tensors(coefficients, rows) * self._evaluate(buffer.samples(rows))[0]

        return squared_gradient_norms(self.policy, terms, lengths, self._max_steps_at_once())

    def _squared_score_norms(self) -> np.ndarray:
        ones = np.ones(self.rollout_buffer.size(), dtype=int)
        lengths = self.rollout_buffer.trajectory_lengths if self._fits_whole_trajectories else ones
        return self._squared_norms(lengths, ones)

    def _log_gradient_variance(self, advantages: np.ndarray) -> None:
        lengths = self.rollout_buffer.trajectory_lengths
        if len(lengths) > 1:
            coefficients = advantages * (len(lengths) / self._n_samples())
            (of_sum,) = self._squared_norms(lengths.sum(keepdims=True), coefficients)
            variance = total_variance(self._squared_norms(lengths, coefficients), of_sum)
            self.logger.record("train/gradient_variance", variance)

    def _n_samples(self) -> int:
        """What the sum over steps is divided by. The steps of whole episodes would not do: their number is random."""
        return len(self.rollout_buffer.trajectory_lengths) if self._episodic else self.rollout_buffer.size()

    def _step_policy(self, advantages: np.ndarray) -> None:
        buffer = self.rollout_buffer
        n_samples = self._n_samples()
        totals = th.zeros(2, device=self.device)

        def loss(rows: slice) -> th.Tensor:
            log_probs, entropy = self._evaluate(buffer.samples(rows))
            policy_loss = policy_gradient_loss(log_probs, buffer.tensors(advantages, rows)).sum()
            entropy_loss = -entropy.sum()
            totals.add_(th.stack([policy_loss, entropy_loss]).detach())
            return (policy_loss + self.ent_coef * entropy_loss if self.ent_coef else policy_loss) / n_samples

        self.logger.record("train/gradient_norm", self._descend(loss, buffer.size()))
        policy_loss, entropy_loss = (totals / buffer.size()).tolist()
        self.logger.record("train/policy_loss", policy_loss)
        self.logger.record("train/entropy_loss", entropy_loss)

    def _fit_value_baseline(self, score_weights: np.ndarray | None) -> None:
        buffer = self.rollout_buffer
        weights = np.ones(buffer.size(), dtype=np.float32)
        if score_weights is not None:
            # Dividing by this rollout's own mean would erase the weights of a rollout of one step.
            self._score_weight.update(score_weights, len(buffer.trajectory_lengths))
            weights = score_weights / (self._score_weight.value or 1.0)
        head = self.policy.value_net
        scale = head.rescale(buffer.returns, buffer.values) if isinstance(head, ValueHead) else 1.0
        coefficient = (DEFAULT_VF_COEF if self.vf_coef is None else self.vf_coef) / scale**2

        def loss(batch: np.ndarray, piece: slice) -> th.Tensor:
            rows = batch[piece]
            values = self.policy.predict_values(buffer.tensors(buffer.observations, rows)).flatten()
            errors = baseline_loss(values, buffer.tensors(buffer.returns, rows), buffer.tensors(weights, rows))
            return coefficient / len(batch) * errors.sum()

        n_steps = self.vf_steps or DEFAULT_VF_STEPS
        n_batches = min(n_steps, buffer.size() // _MIN_VF_BATCH)
        batches = [np.arange(buffer.size())]
        if n_batches > 1:
            batches = np.array_split(self._rng.permutation(buffer.size()), n_batches)
        for batch in islice(cycle(batches), n_steps):
            self._descend(partial(loss, batch), len(batch))
        self.logger.record("train/value_loss", float(np.mean(weights * (buffer.returns - buffer.values) ** 2)))
        self.logger.record("train/explained_variance", explained_variance(buffer.values, buffer.returns))

    def _descend(self, loss: Callable[[slice], th.Tensor], n_rows: int) -> float:
        """Take one optimizer step on ``loss`` summed over ``n_rows`` rows. Return the gradient's norm, unclipped."""
        # An optimizer skips parameters without a gradient, so the policy and the baseline can share one.
        self.policy.optimizer.zero_grad(set_to_none=True)
        for rows in self._pieces(n_rows):
            loss(rows).backward()
        parameters = [p for group in self.policy.optimizer.param_groups for p in group["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters], foreach=True)
        size = norm.item()
        if not math.isfinite(size):
            raise ValueError(f"The gradient's norm is {size}; lower learning_rate, or scale rewards with VecNormalize")
        if self.max_grad_norm is not None and size > self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, norm)
        self.policy.optimizer.step()
        return size

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, with sb3-contrib's ``action_masks``: true where an action is allowed."""
        if action_masks is None:
            return super().predict(observation, state, episode_start, deterministic)
        if not isinstance(self.policy, ScorePolicy):
            raise ValueError(f"action_masks need a SoftmaxPolicy, but the policy is {type(self.policy).__name__}")
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)
