"""The Q-learning core: acting, the target network, and what users can ask of a trained agent."""

from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import polyak_update
from torch.utils._pytree import tree_leaves

from sb3_ext.acceleration import no_autograd, overrides
from sb3_ext.acting import Actor, as_masks
from sb3_ext.observations import Observation
from sb3_ext.off_policy.schedule import PerCallSchedule
from sb3_ext.off_policy.update import Objective
from sb3_ext.q_learning.configuration import QLearningConfiguration
from sb3_ext.q_learning.exploration import epsilon_greedy
from sb3_ext.q_learning.loss import QLearningLoss
from sb3_ext.q_learning.munchausen import Munchausen
from sb3_ext.q_learning.output_scale import CHECK_AT_GROWTH, needed_scale, return_size
from sb3_ext.q_learning.policies import ActionValuePolicy

# However often the target network is copied, a head gets this many updates between two reviews.
UPDATES_PER_REVIEW = 100
STEPS_TO_RECOVER = 200

_loss_settings = attrgetter(
    "double_q", "td_loss", "kappa", "cvar_alpha", "munchausen", "munchausen_alpha", "munchausen_tau", "munchausen_clip"
)


class QLearning(QLearningConfiguration):
    """Goes in front of SB3's ``DQN`` or sb3-contrib's ``QRDQN``. An agent adds only its signature and defaults."""

    policy: ActionValuePolicy
    action_space: spaces.Discrete
    exploration_rate: float
    exploration_schedule: Schedule
    _n_calls: int

    _review_due = False
    _updates_at_review = 0
    _updates_at_call = 0
    _next_scale_check = 0.0

    def _setup_model(self) -> None:
        super()._setup_model()
        self._bind_policy()

    def _bind_policy(self) -> None:
        self._create_aliases()  # type: ignore[attr-defined]
        self._online, self._target = self.policy.networks
        self._head, self._target_head = self._online.head, self._target.head
        # The parent copies batch norm's statistics to the target network; any other buffer belongs there too.
        self.batch_norm_stats, self.batch_norm_stats_target = (
            [buffer for buffer in network.features_extractor.buffers() if buffer.is_floating_point()]
            for network in self.policy.networks
        )
        self._actor: Actor | None = None
        self._actor_key: tuple = ()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if (self._online, self._target) != self.policy.networks:
            self._bind_policy()
        result = super()._setup_learn(*args, **kwargs)
        self._acts_through_predict = overrides(self, QLearning, "predict") or overrides(
            self.policy, self.policy_aliases["MlpPolicy"], "predict", "_predict"
        )
        self._obs_dtypes = [part.dtype for part in tree_leaves(self._last_obs)]
        if not self._resuming:
            self._update_exploration_rate()
            self._updates_at_call = self._n_updates
            self._next_scale_check = min(self._next_scale_check, self.num_timesteps * CHECK_AT_GROWTH)
        return result

    # Learning

    def _stored_rewards(self) -> np.ndarray:
        buffer = self.replay_buffer
        assert buffer is not None
        return buffer._normalize_reward(buffer.rewards[: max(buffer.size(), 1)], self._vec_normalize_env)

    def _fit_output_scale(self) -> None:
        """A learning rate that the user gives means what it does in SB3, so only the default one gets a scale."""
        self._next_scale_check = max(self.num_timesteps, 1) * CHECK_AT_GROWTH
        if not isinstance(self.learning_rate, PerCallSchedule) or not self._head.is_linear:
            return
        buffer: Any = self.replay_buffer
        rewards, present = self._stored_rewards(), self._head.scale.item()
        terminations = buffer.dones[: len(rewards)] > buffer.timeouts[: len(rewards)]
        if (scale := needed_scale(return_size(rewards, terminations, self.gamma), present)) > present:
            for network in self.policy.networks:
                network.grow_scale(scale)

    def _objective(self, batch_size: int) -> Objective:
        self._settle_targets()
        rewards = self._stored_rewards()
        for network in self.policy.networks:
            network.head.start(float(rewards.min()), float(rewards.max()))
        munchausen = (
            Munchausen(self.munchausen_alpha, self.munchausen_tau, self.munchausen_clip) if self.munchausen else None
        )
        n_fractions = self._head.n_fractions
        return Objective(
            QLearningLoss(
                self._online, self._target, self.double_q, self._head_loss_arguments(), self.cvar_alpha, munchausen
            ),
            normals=(2, self._online.noise_size) if self.noisy else None,
            uniforms=(2, batch_size, n_fractions) if n_fractions else None,
        )

    def _objective_constants(self) -> tuple:
        return _loss_settings(self), self._head.is_scaled, self._target_head.is_scaled

    def _on_step(self) -> None:
        copies = (self._n_calls + 1) % max(self.target_update_interval // self.n_envs, 1) == 0
        if copies and self._head.is_scaled:
            # Weights can be copied only between equal scales, and a user may have loaded one network alone.
            self._target.rescale(self._head.scale)
        super()._on_step()
        if self._anneal_scale != 1:
            self._update_exploration_rate()
        if copies:
            polyak_update(self._head.tracked(), self._target_head.tracked(), self.tau)
            self._review_due = self._n_updates - self._updates_at_review >= UPDATES_PER_REVIEW

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if self.num_timesteps >= self._next_scale_check:
            self._fit_output_scale()
        if self._review_due:
            # A head needs updates to recover from a review, so one near the end is left to the next learn().
            steps_left = self._total_timesteps - self.num_timesteps
            if (
                steps_left >= max(self.target_update_interval, STEPS_TO_RECOVER)
                or self._n_updates == self._updates_at_call
            ):
                self._review_due, self._updates_at_review = False, self._n_updates
                self._head.review()
        super().train(gradient_steps, batch_size)

    def _update_exploration_rate(self) -> None:
        # At exactly 1, SB3's schedule would divide by an exploration_fraction of 0.
        self.exploration_rate = self.exploration_schedule(min(self._left_to_anneal(), 1 - 1e-15))
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def dump_logs(self) -> None:
        for name, value in self._head.statistics().items():
            self.logger.record(f"train/{name}", value)
        super().dump_logs()

    # Acting

    def _mask_width(self) -> int:
        return int(self.action_space.n)

    def _start_masking(self, use_masking: bool | None) -> None:
        super()._start_masking(use_masking)
        if self.munchausen and self._last_masks is not None:
            raise ValueError(
                "munchausen=True cannot apply with action masks: its bonus needs the mask of the state acted in, and "
                "the buffer keeps only the next state's; turn it off, or call learn(use_masking=False)"
            )

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        masks = self._last_masks
        warming_up = self.num_timesteps < learning_starts
        if self._acts_through_predict and not warming_up:
            keywords: Any = {} if masks is None else {"action_masks": masks}
            actions = self.predict(self._last_obs, deterministic=False, **keywords)[0]  # type: ignore[arg-type]
        else:
            epsilon = 1.0 if warming_up else self.exploration_rate
            coins = self._rng.random(n_envs).tolist()
            actions = epsilon_greedy(self._greedy_actions, coins, epsilon, self.action_space, masks)
        return actions, actions

    def _greedy_actions(self) -> np.ndarray:
        size = self._online.noise_size
        inputs = (self._last_obs, self._rng.standard_normal(size, np.float32) if size else None, self._last_masks)
        plan = self.plan
        if self._mode_matters and self._online.training:
            self.policy.set_training_mode(False)
        unmasked = self._last_masks is None
        key = (plan.path, self._structure, unmasked, self.cvar_alpha, self._obs_dtypes, self._head.is_scaled)
        if self._actor is None or key != self._actor_key:
            act = partial(self._online.act, cvar_alpha=self.cvar_alpha)
            self._actor = Actor(act, inputs, plan, self.device, list(self._online.parameters()), self._online.stateless)
            self._actor_key = key
        return self._actor(*inputs)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        cvar_alpha: float | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3. Unless ``deterministic``, noisy layers are on and each observation gets its own ε-greedy coin.

        :param action_masks: true for the allowed actions, as for sb3-contrib's ``MaskablePPO``
        :param cvar_alpha: act on the mean of this worst share of the returns; by default, the agent's own level
        """
        self.policy.cvar_alpha = self.cvar_alpha
        # A policy whose ``predict`` was overridden with SB3's signature gets only what is in use.
        extras: dict[str, Any] = {"action_masks": action_masks, "cvar_alpha": cvar_alpha}
        keywords = {name: value for name, value in extras.items() if value is not None}
        greedy, state = self.policy.predict(observation, state, episode_start, deterministic, **keywords)
        if deterministic or not self.exploration_rate:
            return greedy, state
        masks = None if action_masks is None else as_masks(action_masks, greedy.size, self._mask_width())
        coins = np.random.random(greedy.size).tolist()
        actions = epsilon_greedy(greedy.flatten, coins, self.exploration_rate, self.action_space, masks)
        return actions.reshape(greedy.shape), state

    # Questions to a trained agent

    def q_values(self, observation: Observation) -> np.ndarray:
        """Each action's expected return, without noise: (n_actions,), or (batch, n_actions) for a batch."""
        obs, vectorized = self.policy.prepare(observation)
        online = self.policy.networks[0]
        with no_autograd(online.stateless):
            values = online.distribution(obs).mean().cpu().numpy()
        return values if vectorized else values[0]

    def return_distribution(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """Each action's returns, in ascending order, and their probabilities: both ([batch,] n_actions, n)."""
        if not self._head.is_distributional:
            raise ValueError(f"return_distribution needs a distributional head, not head={self.head!r}; use q_values")
        obs, vectorized = self.policy.prepare(observation)
        with th.no_grad():
            distribution = self.policy.networks[0].distribution(obs).ascending()
        values, masses = (np.array(part.cpu().numpy()) for part in (distribution.values, distribution.masses()))
        return (values, masses) if vectorized else (values[0], masses[0])

    def _excluded_save_params(self) -> list[str]:
        aliases = ["_online", "_target", "_head", "_target_head", "batch_norm_stats", "batch_norm_stats_target"]
        acting = ["_actor", "_actor_key", "_acts_through_predict", "_obs_dtypes"]
        return [*super()._excluded_save_params(), *aliases, *acting]
