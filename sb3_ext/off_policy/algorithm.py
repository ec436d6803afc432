"""The SB3 class of every agent that learns from replay. ``learn`` and ``observe`` feed the same step."""

import gc
import time
import warnings
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import configure_logger, should_collect_more_steps, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.acceleration import Plan, Runner, overrides
from sb3_ext.acting.collector import is_absent, watches_rollouts
from sb3_ext.acting.stepping import with_final_observations
from sb3_ext.acting.vector_env import RESET_STEP, has_reset_steps
from sb3_ext.arguments import require_integer
from sb3_ext.config import Config
from sb3_ext.observations import Observation
from sb3_ext.off_policy import forecasts
from sb3_ext.off_policy.calibration import Calibration
from sb3_ext.off_policy.config import BUFFER_SHAPE
from sb3_ext.off_policy.learner import UPDATES_TO_REPAY, Learner
from sb3_ext.off_policy.offline import Offline
from sb3_ext.off_policy.own_loop import OwnLoop, SpacesOnly
from sb3_ext.off_policy.recollection import sequences_of
from sb3_ext.off_policy.replay_keeping import ReplayKeeper, Step, has_shape, home_of, make_buffer, store
from sb3_ext.off_policy.schedule import Annealing, PerCallSchedule, Rollout, WarmUp, updates_per_step
from sb3_ext.off_policy.update import Objective, Source, samples_as_built
from sb3_ext.persistence import ResumableAlgorithm
from sb3_ext.persistence.files import File
from sb3_ext.persistence.migrations import STATE
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.logs import LogBuffer
from sb3_ext.replay.stock import cut_open_episodes
from sb3_ext.replay.transitions import Transitions

#: An action for each env, and which of them are not the policy's own, if earlier windows are to end before those.
Choice = tuple[np.ndarray, np.ndarray | None]

# A buffer that is worth the tenth of a second that a garbage collection takes.
_LARGE_BYTES = 2**28
_LOG_INTERVAL = 4


class ReplayAlgorithm(ResumableAlgorithm, OffPolicyAlgorithm):
    """A subclass supplies the config, the policy, the learner's objective, and ``_choose_actions``."""

    policy: Any
    replay_buffer: ReplayBuffer
    _learner: Learner
    _n_calls = 0

    def _make_policy(self) -> BasePolicy:
        raise NotImplementedError

    @staticmethod
    def _objective(config: Config, networks: Any, batch_size: int) -> Objective:
        raise NotImplementedError

    def _choose_actions(
        self, obs: Observation, masks: np.ndarray | None, warming_up: bool, goes_on: Any = True
    ) -> Choice:
        """:param goes_on: true, for all envs or for each, where the observation is the one that the last step led to"""
        raise NotImplementedError

    @property
    def _may_remember(self) -> bool:
        """Whether the actions may depend on the episode so far."""
        return self.policy.networks[0].recurrent

    def _note_unasked(self, obs: Observation, goes_on: np.ndarray) -> None:
        """``observe`` has a step that ``act`` was not asked about last."""

    def _mask_width(self) -> int:
        """The length of an action mask, or 0 if the agent has no use for masks."""
        raise NotImplementedError

    # Building

    def _finish_construction(self, arguments: dict[str, Any]) -> None:
        self._runner = Runner(UPDATES_TO_REPAY)
        self._calibration, self._warm_up = Calibration(), WarmUp()
        self._learner = Learner(self._runner, self._calibration, self._objective)
        self._keeper, self._own_loop = ReplayKeeper(), OwnLoop()
        self._rollout, self._annealing, self._offline = Rollout(), Annealing(), Offline()
        super()._finish_construction(arguments)

    @classmethod
    def from_spaces(
        cls,
        policy: str | type[BasePolicy],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        n_envs: int = 1,
        total_timesteps: int | None = None,
        **kwargs: Any,
    ) -> Self:
        """A model with no env, for a loop of your own that calls ``act`` and ``observe``.

        :param policy: as in the constructor
        :param observation_space: the space of one observation
        :param action_space: the space of one action
        :param n_envs: how many steps each call takes side by side
        :param total_timesteps: the length of the run, which only schedules of your own need
        :param kwargs: the constructor's other arguments
        """
        require_integer("n_envs", n_envs)
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, spaces.Space):
                raise ValueError(f"{name} ({space!r}) must be a Gymnasium space")
        model = cls(policy, SpacesOnly(n_envs, observation_space, action_space), **kwargs)  # type: ignore[arg-type]
        model.env = None
        if total_timesteps is not None:
            require_integer("total_timesteps", total_timesteps)
            model._total_timesteps = total_timesteps
        return model

    def _build(self) -> None:
        self._ensure_buffer()
        self.policy = self._make_policy().to(self.device)

    def _ensure_buffer(self) -> ReplayBuffer:
        """A user may drop the buffer at any time, by setting it to None."""
        if self.replay_buffer is None:
            self._new_buffer()
        return self.replay_buffer

    def _new_buffer(self) -> None:
        config, logs = self._config, getattr(self.replay_buffer, "logs", None)
        self.replay_buffer = make_buffer(self, config, config.buffer_size, config.replay_buffer_class)
        if logs and isinstance(self.replay_buffer, PrioritizedReplayBuffer):
            self.replay_buffer.logs = logs
        self._configure_buffer()

    def _configure_buffer(self) -> None:
        annealed = 1 - self._annealing.left("beta", self._current_progress_remaining)
        self._keeper.configure(self.replay_buffer, self._config, annealed)

    # Settings

    def _changes_made_elsewhere(self) -> dict[str, Any]:
        return super()._changes_made_elsewhere() | self._keeper.settings_written_on(self.replay_buffer, self._config)

    def _require_changeable(self, name: str, config: Config) -> None:
        super()._require_changeable(name, config)
        buffer = self.replay_buffer
        if name in BUFFER_SHAPE and buffer is not None and buffer.size() and not has_shape(buffer, config, name):
            raise ValueError(
                f"cannot set {name} to {config.values[name]!r}: the replay buffer already holds transitions; "
                "set model.replay_buffer = None first, to start with an empty one"
            )

    def _follow(self, changed: set[str]) -> None:
        super()._follow(changed)
        buffer = self.replay_buffer
        if buffer is None or (
            not buffer.size() and not all(has_shape(buffer, self._config, name) for name in changed & BUFFER_SHAPE)
        ):
            self._new_buffer()
        if "per_beta" in changed:
            self._annealing.to_restart.add("beta")
        self._configure_buffer()

    @property
    def plan(self) -> Plan:
        """The path that acting and learning take (``path``), why (``reason``), and where the ``replay`` lives."""
        plan = self._runner.check(self._config.accelerate, self.policy.networks, self.policy.optimizer)
        return replace(plan, replay=home_of(self.replay_buffer))

    @property
    def _normalizer(self) -> VecNormalize | None:
        """The ``VecNormalize`` whose raw values the buffer holds.

        Under a wrapper that changes its observations, such as ``VecFrameStack``, the buffer holds what the agent saw.
        """
        env = self._vec_normalize_env
        return env if env is not None and _shapes(env.observation_space) == _shapes(self.observation_space) else None

    # SB3's loop

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = _LOG_INTERVAL,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
    ) -> Self:
        """As in SB3.

        :param tb_log_name: the name of the TensorBoard run; the algorithm's name by default
        :param use_masking: whether to obey the env's action masks; by default, if it has any
        """
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or self.algorithm_name, progress_bar
        )
        env = self._enter_env(use_masking, self._mask_width(), self._mask_obstacle())
        callback.on_training_start(locals(), globals())
        with self._collector.running(env), self._runner.left_alone(is_absent(callback)):
            while self.num_timesteps < total_timesteps or self._rollout.n_steps:
                config = self.config if self._has_unapplied_change else self._config
                rollout = self.collect_rollouts(
                    env,
                    callback=callback,
                    train_freq=config.train_freq,
                    replay_buffer=self.replay_buffer,
                    action_noise=self.action_noise,
                    learning_starts=config.learning_starts,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                self._train_if_due(rollout.episode_timesteps, act_first=self.num_timesteps < total_timesteps)
            self._finish_training()
        self._diagnostics.check_rewards()
        callback.on_training_end()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        self._offline.leave(self)
        config, progress_before = self.config, self._current_progress_remaining
        self._own_loop.is_running = False
        resets_env = self._return_to_env(reset_num_timesteps)
        self._ensure_buffer()
        if resets_env:
            self._rollout.early_actions = None
            cut_open_episodes(self.replay_buffer)
        if reset_num_timesteps:
            self._rollout.clear()
        # For its memory-saving layout, SB3's off-policy class would turn the newest step into a termination.
        parent = BaseAlgorithm if isinstance(self.replay_buffer, PrioritizedReplayBuffer) else OffPolicyAlgorithm
        result = parent._setup_learn(self, total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        if not self._resuming:
            self._annealing.start_call(
                None if reset_num_timesteps else progress_before, self._current_progress_remaining
            )
        self._start_run()
        if reset_num_timesteps:
            self._warm_up.warn_if_longer(config, total_timesteps)
        return result

    def _start_run(self) -> None:
        """What ``learn`` and a user's loop both begin with."""
        self._runner.verbose, steps_left = self.verbose, self._total_timesteps - self.num_timesteps
        if steps_left > 0 and isinstance(self.replay_buffer, PrioritizedReplayBuffer):
            self.replay_buffer.expect(steps_left)
        if self._own_loop.is_running and steps_left <= 0:
            self._runner.expect(None)
        elif not self._resuming:
            self._runner.expect(self._updates_from(self.num_timesteps))
        if self.num_timesteps == 0:
            self._keeper.run_id = int(self._random.generator.integers(2**62))
        # HER finds rewards in experience that had none, and a loaded buffer may have some.
        if not self._warm_up.has_reward:
            buffer = self.replay_buffer
            self._warm_up.has_reward = isinstance(buffer, HerReplayBuffer) or bool(
                buffer.rewards[: buffer.size()].any()
            )
        self._keeper.loaded_stamp = None

    def _updates_from(self, step: int) -> float:
        """The updates that the budget allows from a step on."""
        return (self._total_timesteps - max(step, self.learning_starts)) * updates_per_step(self._config, self.n_envs)

    def _mask_obstacle(self) -> str | None:
        if isinstance(self.replay_buffer, PrioritizedReplayBuffer):
            return None
        return f"{type(self.replay_buffer).__name__} cannot store them; leave replay_buffer_class unset"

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
        self._require_countable(train_freq)
        if not isinstance(replay_buffer, PrioritizedReplayBuffer) and has_reset_steps(env):
            raise ValueError(
                f"{type(replay_buffer).__name__} would store this vector env's reset steps as transitions; leave "
                "replay_buffer_class unset, or make the env with the autoreset mode SAME_STEP"
            )
        position, normalizer, continue_training = self._rollout, self._normalizer, True
        if self.policy.training:
            self.policy.set_training_mode(False)
        is_unwatched = is_absent(callback)
        if position.early_actions and watches_rollouts(callback):
            self._finish_training()
        callback.on_rollout_start()
        # A callback may load another buffer, which then takes the place of the model's.
        other_buffer = None if replay_buffer is self.replay_buffer else replay_buffer
        while continue_training and should_collect_more_steps(train_freq, position.n_steps, position.n_episodes):
            early = position.early_actions
            actions, buffer_actions = early or self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = self._collector.step(env, actions, normalizer)
            if early:
                position.early_actions = None
                # With nobody to look at the update, the host stores this step while the device still works on it.
                if not is_unwatched:
                    self._finish_training()
            self.num_timesteps += env.num_envs
            position.n_steps += 1
            step = (buffer_actions, new_obs, rewards, dones, infos)
            if is_unwatched:
                self._take_env_step(other_buffer, step, log_interval)
                continue
            num_collected_steps, num_collected_episodes = position.n_steps, position.n_episodes
            take_in = partial(self._take_env_step, other_buffer, step, log_interval)
            continue_training = self._collector.show(callback, locals(), take_in)

        rollout = RolloutReturn(position.n_steps * env.num_envs, position.n_episodes, continue_training)
        if continue_training:
            callback.on_rollout_end()
            position.clear()
        return rollout

    def _require_countable(self, train_freq: TrainFreq) -> None:
        if self.n_envs > 1 and train_freq.unit != TrainFrequencyUnit.STEP:
            raise ValueError(f"train_freq in episodes needs a single env, not {self.n_envs}; count it in steps")

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        obs: Any = self._last_obs
        warming_up = self._steps_past_warm_up(learning_starts) < 0
        actions, self._rollout.off_policy = self._choose_actions(obs, self._collector.masks, warming_up)
        return actions, actions

    def _steps_past_warm_up(self, learning_starts: float) -> float:
        return self._warm_up.steps_past(self._config, self.num_timesteps, learning_starts)

    def _take_env_step(self, other_buffer: ReplayBuffer | None, step: tuple, log_interval: int | None) -> None:
        self._store_transition(self._ensure_buffer() if other_buffer is None else other_buffer, *step)
        *_, dones, infos = step
        self._after_step(dones, infos, log_interval)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store the env's step without its normalisation, and with the observation that it really led to."""
        normalizer = self._normalizer
        if normalizer is not None:
            reward = normalizer.get_original_reward()
            normalizer = normalizer if normalizer.norm_obs else None
        obs: Any = self._last_obs if normalizer is None else self._last_original_obs
        raw_new_obs: Any = new_obs if normalizer is None else normalizer.get_original_obs()
        ended = dones.nonzero()[0].tolist()
        next_obs = with_final_observations(raw_new_obs, ended, infos, normalizer) if ended else raw_new_obs
        masks = self._collector.masks
        next_masks = self._collector.note_step(self.env, dones, infos)  # type: ignore[arg-type]
        self._store(
            replay_buffer,
            Step(obs, buffer_action, reward, next_obs, dones, infos, masks, next_masks, self._rollout.off_policy),
        )
        vars(self).update(_last_obs=new_obs, _last_original_obs=raw_new_obs)

    # The user's loop

    def act(self, obs: Observation, action_masks: np.ndarray | None = None) -> Any:
        """The action to take while learning, which explores. ``predict(deterministic=True)`` gives the best one.

        :param obs: one observation, or with several envs a batch of ``n_envs``
        :param action_masks: true for the allowed actions; one mask, or one for each env
        :return: one action, or a batch
        """
        return self._own_loop.act(self, obs, action_masks)

    def observe(
        self,
        obs: Observation,
        action: Any,
        reward: Any,
        next_obs: Observation,
        terminated: Any,
        truncated: Any,
        next_action_masks: np.ndarray | None = None,
    ) -> None:
        """Learn from one step, as ``learn`` does after each env step. With several envs, each argument is a batch.

        Bad input raises ``ValueError``, and nothing is stored.

        :param obs: the observation acted on
        :param action: the action that was really taken, which need not be the one from ``act``
        :param reward: what the step paid
        :param next_obs: what it led to; at the end of an episode, the final observation
        :param terminated: whether the task ended
        :param truncated: whether the episode was cut short, as by a time limit
        :param next_action_masks: true for the actions allowed in ``next_obs``
        """
        step = self._own_loop.observe(self, obs, action, reward, next_obs, terminated, truncated, next_action_masks)
        self.num_timesteps += self.n_envs
        position = self._rollout
        position.n_steps += 1
        self._after_step(step.dones, step.infos, _LOG_INTERVAL)
        if not should_collect_more_steps(self._config.train_freq, position.n_steps, position.n_episodes):
            n_steps = position.n_steps * self.n_envs
            position.clear()
            self._train_if_due(n_steps, act_first=False)

    def _start_logging(self) -> None:
        """What ``dump_logs`` needs, and only ``learn`` sets up."""
        if self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps

    def _schedule_over_the_run(self, config: Config) -> str | None:
        """The name of a setting that the user gave and that changes with SB3's progress, if there is one."""
        if callable(config.given["learning_rate"]) and self.lr_schedule(1.0) != self.lr_schedule(0.0):
            return "learning_rate"
        given = [name for name in ("per_final_beta", "per_beta") if config.given[name] is not None]
        return given[0] if given and config.per_final_beta != config.per_beta else None

    def _set_parameters(self, parameters: Any, exact_match: bool) -> None:
        """SB3 loads an optimizer that was built on the whole policy, but only if that has just two networks."""
        groups = parameters.get("policy.optimizer", {}).get("param_groups", ())
        n_online, n_networks = len(list(self.policy.networks[0].parameters())), len(self.policy.all_networks)
        if len(groups) == 1 and len(groups[0]["params"]) == n_networks * n_online and STATE in vars(self):
            groups[0]["params"] = groups[0]["params"][: 2 * n_online]
        super()._set_parameters(parameters, exact_match)

    # Logs

    def learn_offline(
        self, logs: Transitions, n_updates: int, callback: MaybeCallback = None, progress_bar: bool = False
    ) -> Self:
        """Learn from logged experience, with no env. A later ``learn`` or ``observe`` keeps the logs in its batches.

        :param logs: they take the place of any that were given before
        :param n_updates: the number of gradient steps
        :param callback: called after each update, which it counts as a step
        :param progress_bar: whether to show one
        :return: the model
        """
        self._offline.start(self, logs, n_updates)
        self._offline.run(self, callback, progress_bar)
        return self

    def _log_buffer(self, logs: Transitions) -> PrioritizedReplayBuffer:
        return LogBuffer(logs, self.observation_space, self.action_space, self.device)

    # What follows every step, whoever made it

    def _store(self, buffer: ReplayBuffer, step: Step) -> None:
        store(buffer, step)
        self._warm_up.note(step.rewards)
        self._diagnostics.note(step.obs, step.actions, step.rewards, step.dones)
        self._offline.steps_since += self.n_envs
        if (
            "masks" not in self.trained_with
            and (masks := step.next_masks if step.masks is None else step.masks) is not None
        ):
            self._note_inputs(masks)

    def _after_step(self, dones: np.ndarray, infos: list[dict[str, Any]], log_interval: int | None) -> None:
        self._update_info_buffer(infos, dones)
        if self._total_timesteps:
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_step()
        if self._n_calls % max(forecasts.INTERVAL // self.n_envs, 25) == 0:
            self._compare_forecasts()
        for done, info in zip(dones.tolist(), infos, strict=True):
            if done and not info.get(RESET_STEP):
                self._rollout.n_episodes += 1
                self._episode_num += 1
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()

    def _on_step(self) -> None:
        config = self._config
        self._n_calls += 1
        if self._n_calls % max(config.target_update_interval // self.n_envs, 1) == 0:
            self._learner.copy_target(self.policy, config.tau)

    def _compare_forecasts(self) -> None:
        buffer, (online, target), gamma = self.replay_buffer, self.policy.networks, self._config.gamma
        if isinstance(buffer, PrioritizedReplayBuffer) and buffer.size():
            # A buffer's memories are the online network's.
            network = online if self._source(buffer, 1).sequences else target
            normalizer = self._normalizer
            unit = 1.0 if normalizer is None else float(normalizer.unnormalize_reward(np.ones(())))
            returns = forecasts.predicted_and_realised(network, buffer, normalizer, gamma)
            self._diagnostics.note_values(*returns, gamma, unit)

    def _train_if_due(self, n_steps_collected: int, act_first: bool) -> None:
        config = self._config
        gradient_steps = config.gradient_steps if config.gradient_steps >= 0 else n_steps_collected
        is_warm = self._steps_past_warm_up(config.learning_starts) > 0
        may_train = is_warm and not self._warm_up.is_refilling(config, self._ensure_buffer())
        if gradient_steps > 0 and may_train:
            if act_first and self._overlaps():
                early = self._rollout.early_actions = self._sample_action(config.learning_starts, None, self.n_envs)
                if self._has_env_to_itself():
                    self._collector.send_early(self.env, early[0])  # type: ignore[arg-type]
            self.train(batch_size=config.batch_size, gradient_steps=gradient_steps)

    def _overlaps(self) -> bool:
        """Whether the env can step while the device works on an update."""
        return self.device.type == "cuda"

    def _has_env_to_itself(self) -> bool:
        """Whether only our code runs until the next step. Any other might call the env, as HER's ``sample`` does."""
        is_subclassed = overrides(self, ReplayAlgorithm, "train", "collect_rollouts")
        return self._runner.is_left_alone and not is_subclassed and samples_as_built(self.replay_buffer)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps on batches from the replay buffer.

        :param gradient_steps: how many
        :param batch_size: transitions in each
        """
        if gradient_steps < 1:
            return
        self._finish_training()
        config, sources = self.config, self._sources(batch_size)
        self._update_learning_rate(self.policy.optimizer)
        self._configure_buffer()
        rng, caution = self._random.generator, 1.0 if self._offline.is_running else self._offline.caution
        self._learner.start(self.policy, sources, self._normalizer, config, gradient_steps, caution, rng)
        self._n_updates += gradient_steps
        if self._rollout.early_actions is None:
            self._finish_training()

    def _sources(self, batch_size: int) -> list[Source]:
        """Logs make up half of each batch (Ball et al. 2023), or all of it while there is nothing else."""
        require_integer("batch_size", batch_size)
        own = self.replay_buffer
        logs = getattr(own, "logs", None)
        if logs is not None and (self._offline.is_running or not own.size()):
            return [self._source(logs, batch_size)]
        if logs is None or batch_size == 1:
            return [self._source(own, batch_size)]
        return [self._source(own, batch_size - batch_size // 2), self._source(logs, batch_size // 2)]

    def _source(self, buffer: Any, size: int) -> Source:
        memory = self.policy.networks[0].memory
        length = memory and self._config.sequence_length
        return Source(buffer, size, memory and sequences_of(buffer, length, memory.state_size, self._keeper.run_id))

    def _finish_training(self) -> None:
        if statistics := self._learner.finish():
            record = self.logger.record
            for key, value in statistics.items():
                record(key, value)
            record("train/n_updates", self._n_updates, exclude="tensorboard")
            if self._config.per_mode != "uniform":
                record("train/per_beta", getattr(self.replay_buffer, "beta", None))

    def dump_logs(self) -> None:
        self._finish_training()
        super().dump_logs()

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        progress = self._current_progress_remaining
        if isinstance(self.learning_rate, PerCallSchedule):
            progress = self._annealing.left_of_call(progress)
        rate = self.lr_schedule(progress)
        self.logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)

    @property
    def logger(self) -> Logger:
        """SB3 makes it in ``learn``, but a model also learns without that."""
        try:
            return self._logger
        except AttributeError:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, self.algorithm_name, not self._n_calls)
            return self._logger

    # Files

    def resume(self, callback: MaybeCallback = None, **kwargs: Any) -> Self:
        """Finish an interrupted ``learn`` or ``learn_offline``, with its original budget and schedules.

        :param callback: as in ``learn``
        :param kwargs: the other arguments of that method, such as ``progress_bar``
        """
        if not self._offline.n_budgeted:
            return super().resume(callback, **kwargs)
        self._offline.prepare_resume(self)
        self._offline.run(self, callback, **kwargs)
        return self

    def _prepare_resume(self) -> None:
        self._keeper.require_own_buffer(self.num_timesteps)
        self._runner.expect_at_least(self._updates_from(self._num_timesteps_at_start))
        if self.replay_buffer is None or not self.replay_buffer.size():
            self._rollout.clear()
            if 0 < self.num_timesteps < self._total_timesteps:
                n_steps = max(self.learning_starts, self.batch_size)
                warnings.warn(
                    f"No replay buffer was loaded: collecting {n_steps} steps before learning again. "
                    "For an exact resume, call load_replay_buffer first.",
                    stacklevel=3,
                )

    def save_replay_buffer(self, path: File) -> None:
        """As in SB3, except that an interrupted save leaves the previous file whole."""
        self._collector.finish_step()
        self._keeper.save(self.replay_buffer, path, self.num_timesteps, self.verbose)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool | None = None) -> None:
        """Load a saved buffer, with its capacity. One saved by a stock agent becomes prioritized.

        If the file does not suit the agent, this raises ``ValueError`` and the buffer in memory stays.
        Files are pickles: load only those that you trust.

        :param truncate_last_traj: whether to end the open episodes as time limits would. By default they are
            ended unless the buffer was saved at the very step that the model is at.
        """
        old = self.replay_buffer
        is_large = (
            isinstance(old, PrioritizedReplayBuffer) and old.sampler.size * old.storage.item_bytes() > _LARGE_BYTES
        )
        del old
        self.replay_buffer = self._keeper.load(path, self, self.config, truncate_last_traj)
        if self._collector.holds_step:
            self._keeper.loaded_stamp = None
        self._configure_buffer()
        self._runner.forget()
        if is_large:
            # A finished run's callbacks hold the old buffer in a cycle, and the new one may need its room.
            gc.collect()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []


def _shapes(space: spaces.Space) -> Any:
    return {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
