"""The on-policy loop for whole episodes, which can stop and carry on at any step."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import psutil
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TensorDict
from stable_baselines3.common.vec_env import VecEnv
from torch.utils._pytree import tree_leaves

from sb3_ext.acting.masks import decide_masking, option_counts
from sb3_ext.acting.single_env import vectorized
from sb3_ext.arguments import require_finite
from sb3_ext.observations import Observation
from sb3_ext.persistence import ResumableAlgorithm
from sb3_ext.policy_gradient.buffer import EpisodeBuffer
from sb3_ext.policy_gradient.sampler import START_UP, ActionSampler, acting_plan
from sb3_ext.policy_gradient.score_policy import acts_as_built

SelfCollector = TypeVar("SelfCollector", bound="EpisodeCollector")

DEFAULT_STEPS_PER_UPDATE = 1000
DEFAULT_N_STEPS = 128
DEFAULT_MAX_EPISODE_STEPS = 100_000
# A few episodes say little about the mean length, so the default number of them grows by at most this factor.
_MAX_GROWTH = 8


class EpisodeCollector(ResumableAlgorithm, OnPolicyAlgorithm):
    """SB3's ``learn`` and ``collect_rollouts`` for rollouts of whole episodes, or of steps on a continuing task.

    A subclass sets ``n_episodes``, ``n_steps``, ``max_episode_steps`` and ``accelerate``, which ``REINFORCE``
    describes, and turns each rollout into an update.
    """

    rollout_buffer: EpisodeBuffer  # type: ignore[assignment]
    n_episodes: int | None
    max_episode_steps: int | None
    accelerate: str

    _default_n_episodes = 1.0
    _use_masking = False
    # Vector steps since the model was built or loaded.
    _n_acting_calls = 0
    # Saved, so that a resumed run takes the path that it began on.
    _paths_repaid: Sequence[str] = ()
    # True from a rollout's start until it is handed to ``train``. Only then is the buffer saved with the model.
    _rollout_open = False
    _step_in_hand: tuple | None = None
    _sampler: ActionSampler | None = None
    _learning = False
    # True while ``load`` has restored an open rollout, but not yet the weights that collected it.
    _awaiting_weights = False

    @property
    @abstractmethod
    def _episodic(self) -> bool:
        """Whether rollouts are counted in episodes."""

    @property
    @abstractmethod
    def _fewest_episodes(self) -> int:
        """The number of episodes that an update needs."""

    @abstractmethod
    def _settle_arguments(self) -> None:
        """Fill in defaults, and refuse what cannot be honoured. A user may change attributes between runs."""

    @abstractmethod
    def _compute_advantages(self) -> None:
        """Fill in the closed buffer's ``returns``, ``values`` and ``advantages``, and change nothing else."""

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return OnPolicyAlgorithm._wrap_env(vectorized(env, monitor_wrapper), verbose, monitor_wrapper)

    def _setup_buffer(self) -> None:
        """Keep a loaded open rollout if it can carry on; otherwise start with none."""
        if self._rollout_open and hasattr(self, "rollout_buffer") and self.rollout_buffer.n_envs == self.n_envs:
            self.rollout_buffer.device = self.device
            self._awaiting_weights = True
        else:
            self.rollout_buffer = EpisodeBuffer(self.observation_space, self.action_space, self.device, self.n_envs)
            self._rollout_open = False

    def learn(
        self: SelfCollector,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "REINFORCE",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
    ) -> SelfCollector:
        """Train for at least ``total_timesteps`` env steps: the last rollout is always finished.

        :param total_timesteps: The budget, which counts the steps of envs that wait for the others too
        :param callback: Called at every step, as in SB3
        :param log_interval: The number of updates between logs, or None
        :param tb_log_name: The name of the run in TensorBoard
        :param reset_num_timesteps: Whether to start a new run; if not, an open rollout carries on
        :param progress_bar: Whether to show one
        :param use_masking: Whether to obey the env's ``action_masks()``. By default they are obeyed if it has them,
            and ``resume`` does as the interrupted run did
        :return: The model
        """
        self._settle_arguments()
        self._return_to_env()
        if self.env is not None:
            self._choose_masking(self.env, use_masking)
        buffer = self.rollout_buffer
        if reset_num_timesteps or (buffer.episodic, buffer.masked) != (self._episodic, self._use_masking):
            self._rollout_open = False
        elif self._rollout_open and self._last_obs is None:
            buffer.cut_open_episodes()
        if not self._resuming:
            budgeted = total_timesteps // self.n_envs
            self._paths_repaid = START_UP.repaid(budgeted, self._n_acting_calls, self._paths_repaid)
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        assert self.env is not None

        grad_enabled = th.is_grad_enabled()
        self._learning = True
        try:
            iteration = 0
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps or self._rollout_open:
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self._quota()):
                    break
                iteration += 1
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                if log_interval is not None and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                self.train()
            self._leave_env()
            callback.on_training_end()
        finally:
            self._learning = False
            # Ctrl-C while acting can land inside ``no_grad``'s own exit, which would leave gradients off for good.
            th.set_grad_enabled(grad_enabled)
        return self

    def _choose_masking(self, env: VecEnv, use_masking: bool | None) -> None:
        resumed = self._use_masking if self._resuming else None
        use_masking = decide_masking(use_masking, env, usable=bool(option_counts(self.action_space)), resumed=resumed)
        if use_masking and not acts_as_built(self.policy):
            raise ValueError(
                f"The env has action masks, but {type(self.policy).__name__} draws its actions itself; "
                "use SoftmaxPolicy's own forward pass, or pass use_masking=False"
            )
        self._use_masking = use_masking

    def _quota(self) -> int:
        """What each env gives to the next rollout. It is fixed beforehand, so it cannot favour any episode."""
        if not self._episodic:
            return self.n_steps or DEFAULT_N_STEPS
        n_episodes = self.n_episodes or max(self._default_n_episodes, self._fewest_episodes)
        return math.ceil(n_episodes / self.n_envs)

    def _episode_limit(self) -> float:
        if not self._episodic:
            return math.inf
        step_bytes = sum(part.nbytes for part in tree_leaves(self._last_obs))
        affordable = psutil.virtual_memory().total // (4 * step_bytes)
        return self.max_episode_steps or min(DEFAULT_MAX_EPISODE_STEPS, affordable)

    def _current_sampler(self, env: VecEnv, obs: Observation) -> ActionSampler:
        plan = acting_plan(self.accelerate, self.policy, self._paths_repaid)
        if self._sampler is None or not self._sampler.suits(self.policy, env, self._use_masking, plan):
            if self.verbose >= 1:
                print(plan)
            self._sampler = ActionSampler(self.policy, env, obs, self._use_masking, plan)
        return self._sampler

    def _start_rollout(self, env: VecEnv, quota: int) -> None:
        if self._last_obs is None or (self._episodic and not np.all(self._last_episode_starts)):  # type: ignore[arg-type]
            # An episode that an earlier policy began must not reach into this rollout.
            self._last_obs = None
            self._move_to(env.reset(), np.ones(env.num_envs, dtype=bool))
        self.rollout_buffer.reset(quota, episodic=self._episodic, masked=self._use_masking)
        self._rollout_open = True

    def _move_to(self, obs: Any, episode_starts: np.ndarray) -> None:
        self._last_obs, self._last_episode_starts = obs, episode_starts

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: EpisodeBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer from the current policy, or finish filling it, and compute its advantages.

        :param env: The training env
        :param callback: Called at each step, and at the start and the end of the rollout
        :param rollout_buffer: The model's buffer
        :param n_rollout_steps: Episodes from each env, or steps for ``returns="average_reward"``
        :return: False if a callback stopped the run
        """
        self.policy.set_training_mode(False)
        if not self._rollout_open:
            self._start_rollout(env, n_rollout_steps)
        limit = self._episode_limit()
        callback.on_rollout_start()
        obs: Any = self._last_obs
        sampler = self._current_sampler(env, obs)

        in_callback = False
        try:
            require_finite("observation", obs)
            while not rollout_buffer.full:
                n_steps = rollout_buffer.n_vector_steps  # For callbacks, as in SB3.
                if rollout_buffer.longest_open_episode >= limit:
                    self._rollout_open = False
                    raise ValueError(
                        f"An episode has not ended after max_episode_steps ({limit}) steps. Raise that limit, wrap the "
                        'env in TimeLimit, or use returns="average_reward" if the task never ends'
                    )
                obs = self._last_obs
                actions, clipped_actions, action_masks = sampler(obs, self._rng)
                new_obs, rewards, dones, infos = env.step(clipped_actions)
                self.num_timesteps += env.num_envs
                self._n_acting_calls += 1
                require_finite("reward", rewards)
                require_finite("observation", new_obs)  # type: ignore[arg-type]

                self._step_in_hand = (obs, actions, rewards, new_obs, dones, infos, action_masks)
                in_callback = True
                callback.update_locals(locals())
                carry_on = callback.on_step()
                in_callback = False
                self._finish_step()
                if not carry_on:
                    return False
        except BaseException:
            if in_callback:
                self._finish_step()
            else:
                # The envs may be anywhere in a step, so the next ``learn`` resets them.
                self._step_in_hand = self._last_obs = None
            raise

        rollout_buffer.close()
        self._compute_advantages()
        callback.update_locals(locals())
        callback.on_rollout_end()

        self._rollout_open = False
        self._note_rollout(rollout_buffer)
        return True

    def _note_rollout(self, rollout_buffer: EpisodeBuffer) -> None:
        """Called once for each finished rollout, whatever ``train`` does with it."""
        self.logger.record("rollout/used_steps", rollout_buffer.size())
        if self._episodic:
            growth = min(DEFAULT_STEPS_PER_UPDATE / rollout_buffer.size(), _MAX_GROWTH)
            self._default_n_episodes = growth * len(rollout_buffer.trajectory_lengths)

    def _finish_step(self) -> None:
        step, self._step_in_hand = self._step_in_hand, None
        if step is None:
            return
        *_, new_obs, dones, infos, _ = step
        # Logging the extra episodes of envs that wait for the others would favour short ones.
        counted = self.rollout_buffer.active
        self._last_obs = None
        self.rollout_buffer.add(*step)
        self._move_to(new_obs, dones)
        if len(counted) < self.n_envs:
            infos, dones = [infos[env] for env in counted], dones[counted]
        self._update_info_buffer(infos, dones)

    def set_parameters(
        self, load_path_or_dict: str | TensorDict, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """As in SB3. Outside ``learn`` it also drops an open rollout, which the old weights collected.

        :param load_path_or_dict: A saved model, or what ``get_parameters`` returned. Both include the running
            means, such as the constant baseline and the average reward
        :param exact_match: Whether everything is replaced; if not, what is left out stays as it is
        :param device: Where a file's tensors are loaded
        """
        super().set_parameters(load_path_or_dict, exact_match, device)
        if not self._learning and not self._awaiting_weights:
            self._rollout_open = False
        self._awaiting_weights = False

    def _excluded_save_params(self) -> list[str]:
        own = ["_step_in_hand", "_sampler", "_learning", "_awaiting_weights", "_n_acting_calls"]
        excluded = [*super()._excluded_save_params(), *own]
        return [name for name in excluded if name != "rollout_buffer" or not self._rollout_open]
