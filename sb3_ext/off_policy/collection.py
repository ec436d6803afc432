"""SB3's off-policy loop, made cheap per step and safe to stop at any step."""

from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.acting import as_masks, env_masks
from sb3_ext.acting.masks import decide_masking
from sb3_ext.acting.single_env import vectorized
from sb3_ext.arguments import require_finite
from sb3_ext.off_policy.final_observations import keeping_raw_final_observations, with_final_observations
from sb3_ext.persistence import ResumableAlgorithm
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.stock import cut_open_episodes

SelfCollector = TypeVar("SelfCollector", bound="Collector")


class Collector(ResumableAlgorithm, OffPolicyAlgorithm):
    """Callbacks get SB3's ``locals`` at SB3's moment: after the env's step and before it is stored.

    That step is held in hand, so that a stop or a save from a callback can still store it.
    """

    # The position in the rollout. Steps above zero mean that its train() has not happened yet.
    _rollout_steps = 0
    _rollout_episodes = 0
    _step_in_hand: tuple | None = None
    # Training waits until here, as well as until learning_starts, while a lost buffer is refilled.
    _refill_until = 0
    # The masks of the envs' current states, or None when not masking.
    _last_masks: np.ndarray | None = None
    # Actions chosen before the last train(), so that the env can step while the device still works on it.
    _early_actions: tuple[np.ndarray, np.ndarray] | None = None

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return OffPolicyAlgorithm._wrap_env(vectorized(env, monitor_wrapper), verbose, monitor_wrapper)

    def _overlaps(self) -> bool:
        """Whether ``train`` returns before its work is done."""
        return self.device.type == "cuda"

    def _finish_training(self) -> None:
        """Wait for a ``train`` that is still running, and log it."""

    def _mask_width(self) -> int | None:
        """The length of an action mask, or None if the agent has no use for masks."""
        return None

    def _start_masking(self, use_masking: bool | None) -> None:
        assert self.env is not None
        width = self._mask_width()
        resumed = self._last_masks is not None if self._resuming else None
        use_masking = decide_masking(use_masking, self.env, usable=width is not None, resumed=resumed)
        if use_masking and not isinstance(self.replay_buffer, PrioritizedReplayBuffer):
            raise ValueError(
                f"The env has action masks, which {type(self.replay_buffer).__name__} cannot store; "
                "leave replay_buffer_class unset, or call learn(use_masking=False)"
            )
        self._last_masks = env_masks(self.env, width) if use_masking and width else None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kw: Any,
    ) -> tuple[int, BaseCallback]:
        self._finish_step()
        self._return_to_env()
        if reset_num_timesteps:
            self._rollout_steps = self._rollout_episodes = self._refill_until = 0
        if reset_num_timesteps or self._last_obs is None:
            self._early_actions = None
            assert self.replay_buffer is not None
            cut_open_episodes(self.replay_buffer)
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kw)
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        return result

    def learn(
        self: SelfCollector,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
    ) -> SelfCollector:
        """As in SB3.

        :param tb_log_name: the name of the TensorBoard run; the algorithm's name by default
        :param use_masking: whether to obey the env's ``action_masks()``; by default, if it has that method
        """
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or self.algorithm_name, progress_bar
        )
        self._start_masking(use_masking)
        callback.on_training_start(locals(), globals())
        grad_enabled = th.is_grad_enabled()
        try:
            with keeping_raw_final_observations(self._vec_normalize_env):
                while self.num_timesteps < total_timesteps or self._rollout_steps:
                    if not self._collect_and_train(callback, log_interval):
                        break
                self._finish_training()
        except BaseException:
            # The env may be a step ahead of the buffer, so the next run starts new episodes.
            self._step_in_hand = self._last_obs = None
            # Ctrl-C can land inside no_grad's own exit.
            th.set_grad_enabled(grad_enabled)
            raise
        self._leave_env()
        callback.on_training_end()
        return self

    def _collect_and_train(self, callback: BaseCallback, log_interval: int | None) -> bool:
        rollout = self.collect_rollouts(
            self.env,  # type: ignore[arg-type]
            train_freq=self.train_freq,  # type: ignore[arg-type]
            action_noise=self.action_noise,
            callback=callback,
            learning_starts=self.learning_starts,
            replay_buffer=self.replay_buffer,  # type: ignore[arg-type]
            log_interval=log_interval,
        )
        gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
        may_train = self.num_timesteps > self.learning_starts and self.num_timesteps > self._refill_until
        if rollout.continue_training and may_train and gradient_steps > 0:
            if self._overlaps() and self.num_timesteps < self._total_timesteps:
                self._early_actions = self._sample_action(self.learning_starts, self.action_noise, self.n_envs)
            self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)
        return rollout.continue_training

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """As in SB3, except that an interrupted rollout carries on where it stopped."""
        if env.num_envs > 1 and train_freq.unit != TrainFrequencyUnit.STEP:
            raise ValueError(f"train_freq in episodes needs a single env, not {env.num_envs}; count it in steps")
        if self.policy.training:
            self.policy.set_training_mode(False)
        callback.on_rollout_start()
        continue_training = True
        while continue_training and should_collect_more_steps(train_freq, self._rollout_steps, self._rollout_episodes):
            early = self._early_actions
            actions, buffer_actions = early or self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            if early:
                self._early_actions = None
                self._finish_training()
            self.num_timesteps += env.num_envs
            self._rollout_steps += 1
            self._step_in_hand = (buffer_actions, new_obs, rewards, dones, infos, log_interval, replay_buffer)

            num_collected_steps, num_collected_episodes = self._rollout_steps, self._rollout_episodes
            callback.update_locals(locals())
            own_buffer = replay_buffer is self.replay_buffer
            continue_training = bool(callback.on_step())
            if own_buffer and replay_buffer is not self.replay_buffer and self._step_in_hand:
                # The callback has loaded another buffer.
                replay_buffer = self.replay_buffer  # type: ignore[assignment]
                self._step_in_hand = (*self._step_in_hand[:-1], replay_buffer)
            self._finish_step()

        rollout = RolloutReturn(self._rollout_steps * env.num_envs, self._rollout_episodes, continue_training)
        if continue_training:
            callback.on_rollout_end()
            self._rollout_steps = self._rollout_episodes = 0
        return rollout

    def _finish_step(self) -> None:
        if self._step_in_hand is None:
            return
        buffer_actions, new_obs, rewards, dones, infos, log_interval, replay_buffer = self._step_in_hand
        self._step_in_hand = None
        self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
        self._update_info_buffer(infos, dones)
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_step()
        for done in dones.tolist():
            if done:
                self._rollout_episodes += 1
                self._episode_num += 1
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store the un-normalised transition, copying the observations only when an episode has ended."""
        normalizer = self._vec_normalize_env
        if normalizer is not None:
            reward = normalizer.get_original_reward()
            normalizer = normalizer if normalizer.norm_obs else None
        obs: Any = self._last_obs if normalizer is None else self._last_original_obs
        raw_new_obs: Any = new_obs if normalizer is None else normalizer.get_original_obs()
        ended = [index for index, done in enumerate(dones.tolist()) if done]
        next_obs = with_final_observations(raw_new_obs, ended, infos, normalizer) if ended else raw_new_obs

        if not isinstance(replay_buffer, PrioritizedReplayBuffer):
            for name, values in (("reward", reward), ("observation", obs), ("next observation", next_obs)):
                require_finite(name, values)
            # SB3's Dict buffers reshape the entries of the dicts that they are given.
            copies: list[Any] = [dict(part) if isinstance(part, dict) else part for part in (obs, next_obs)]
            replay_buffer.add(copies[0], copies[1], buffer_action, reward, dones, infos)
        elif self._last_masks is None:
            replay_buffer.add(obs, next_obs, buffer_action, reward, dones, infos)
        else:
            next_masks = self._advance_masks(ended, infos)
            replay_buffer.add(obs, next_obs, buffer_action, reward, dones, infos, next_masks)
        self._last_obs, self._last_original_obs = new_obs, raw_new_obs

    def _advance_masks(self, ended: list[int], infos: list[dict[str, Any]]) -> np.ndarray:
        """Fetch the new states' masks, and return those to bootstrap with. An env that ended has been reset."""
        assert self.env is not None and self._last_masks is not None
        width = self._last_masks.shape[1]
        self._last_masks = env_masks(self.env, width)
        masks = self._last_masks.copy()
        for index in ended:
            final = infos[index].get("action_mask")
            # A terminal state may allow nothing, and is not bootstrapped from anyway.
            masks[index] = as_masks(final, 1, width) if final is not None and np.any(final) else True
        return masks

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_step_in_hand"]
