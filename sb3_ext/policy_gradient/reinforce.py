"""REINFORCE (Williams 1992) as an SB3 on-policy algorithm."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ext.arguments import require_finite
from sb3_ext.observations import Observation
from sb3_ext.policy_gradient.baselines import Baseline, BaselineSettings, RunningMean, baseline_class
from sb3_ext.policy_gradient.buffer import EpisodeBuffer
from sb3_ext.policy_gradient.configuration import ReinforceConfiguration
from sb3_ext.policy_gradient.estimator import gradient_variance, step_policy
from sb3_ext.policy_gradient.losses import normalized
from sb3_ext.policy_gradient.returns import differential_returns, reward_to_go, trajectory_returns
from sb3_ext.policy_gradient.rollout import Rollout
from sb3_ext.policy_gradient.score_policy import ScorePolicy


class REINFORCE(ReinforceConfiguration):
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
    :param gamma: Discount factor; by default 0.99, and 1 for ``returns="average_reward"``, where less trades bias
        for variance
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

        self._defaults_used = {}
        self._policy_defaults = None
        self._means = defaultdict(RunningMean)

        if _init_setup_model:
            if self.env is None:
                raise ValueError("REINFORCE needs an env; to open a saved model, use load()")
            self._setup_model()

    @property
    def constant_baseline(self) -> float:
        """The B of the next update, unless the baseline is ``"value"``."""
        return self._baseline().constant()

    def _baseline(self) -> Baseline:
        settings = BaselineSettings(*(getattr(self, name) for name in BaselineSettings._fields))
        return baseline_class(self.baseline)(settings, self._means)

    def _rollout(self) -> Rollout:
        return Rollout(self.policy, self.rollout_buffer, self.max_grad_norm, self._rng)

    def _returns(self, rollout: Rollout, baseline: Baseline) -> np.ndarray:
        rewards, ends = rollout.buffer.rewards.astype(np.float64), rollout.buffer.ends
        if self.returns == "trajectory":
            return trajectory_returns(rewards, ends, self.gamma)
        if self.returns == "reward_to_go":
            return reward_to_go(rewards, ends, self.gamma, baseline.final_values(rollout))
        mean = self._means["average_reward"]
        average = mean.value if mean.weight else float(rewards.mean())
        return differential_returns(rewards, ends, self.gamma, average, baseline.final_values(rollout))

    def _compute_advantages(self) -> None:
        buffer, rollout, baseline = self.rollout_buffer, self._rollout(), self._baseline()
        returns = self._returns(rollout, baseline)
        buffer.values = baseline.values(rollout)
        buffer.returns = returns.astype(np.float32)
        buffer.advantages = (returns - buffer.values).astype(np.float32)

    def _note_rollout(self, rollout_buffer: EpisodeBuffer) -> None:
        super()._note_rollout(rollout_buffer)
        if not self._episodic:
            mean = self._means["average_reward"]
            mean.update(rollout_buffer.rewards, self.n_envs)
            self.logger.record("rollout/average_reward", mean.value)

    def train(self) -> None:
        """Take one policy gradient step on the rollout, then fit the baseline to it."""
        buffer, rollout, baseline = self.rollout_buffer, self._rollout(), self._baseline()
        require_finite("return minus its baseline", buffer.advantages)
        self._update_learning_rate(self.policy.optimizer)
        advantages = normalized(buffer.advantages) if self.normalize_advantage else buffer.advantages

        # Scores are those of the policy that acted, so they come before the step and in evaluation mode.
        self.policy.set_training_mode(False)
        weights = baseline.optimal_weights(rollout) if self.optimal_baseline else None
        if self.log_gradient_variance and len(buffer.trajectory_lengths) > 1:
            self.logger.record("train/gradient_variance", gradient_variance(rollout, advantages))

        self.policy.set_training_mode(buffer.size() > 1)
        statistics = step_policy(rollout, advantages, self.ent_coef)
        statistics |= baseline.fit(rollout, weights)

        self._n_updates += 1
        for name, value in statistics.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, with sb3-contrib's ``action_masks``.

        :param observation: One observation or a batch
        :param state: Returned as it is: the policy is not recurrent
        :param episode_start: Not used
        :param deterministic: Whether to take the most likely action instead of a sample
        :param action_masks: True where an action is allowed; one mask, or one for each observation
        :return: The actions, clipped to a Box, and ``state``
        """
        if action_masks is None:
            return super().predict(observation, state, episode_start, deterministic)
        if not isinstance(self.policy, ScorePolicy):
            raise ValueError(f"action_masks need a SoftmaxPolicy, but the policy is {type(self.policy).__name__}")
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)
