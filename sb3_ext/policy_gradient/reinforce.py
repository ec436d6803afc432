"""REINFORCE (Williams 1992) as an SB3 on-policy algorithm."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule, TensorDict
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.acceleration import Plan, Runner
from sb3_ext.acting.collector import is_absent
from sb3_ext.acting.masks import option_counts
from sb3_ext.arguments import require_finite
from sb3_ext.config import Config, given_arguments
from sb3_ext.observations import Observation, map_parts
from sb3_ext.persistence import ResumableAlgorithm
from sb3_ext.policy_gradient.baselines import Baseline, BaselineSettings, RunningMean, ValueBaseline, baseline_class
from sb3_ext.policy_gradient.buffer import EpisodeBuffer
from sb3_ext.policy_gradient.config import is_episodic, reinforce_config
from sb3_ext.policy_gradient.defaults import FallingRate, reinforce_defaults
from sb3_ext.policy_gradient.episodes import Episodes, affordable_episode_steps
from sb3_ext.policy_gradient.estimator import count_samples, gradient_variance, step_policy
from sb3_ext.policy_gradient.losses import normalized
from sb3_ext.policy_gradient.policy_choice import POLICY_ALIASES, choose_policy_class, policy_arguments, policy_defaults
from sb3_ext.policy_gradient.returns import differential_returns, reward_to_go, trajectory_returns
from sb3_ext.policy_gradient.rollout import Rollout
from sb3_ext.policy_gradient.sampler import CALLS_TO_REPAY, MAX_COMPILED_WEIGHTS, current_sampler
from sb3_ext.policy_gradient.score_policy import ScorePolicy, acts_as_built
from sb3_ext.policy_gradient.units import EarlierObservations, ReturnScale


class REINFORCE(ResumableAlgorithm, OnPolicyAlgorithm):
    """The Monte Carlo policy gradient.

    Each update collects whole episodes, and takes one step along their mean of Σₜ (Gₜ − B) ∇log π(aₜ|sₜ), where Gₜ is
    a return. It then fits the baseline B.

    :param policy: "MlpPolicy", "CnnPolicy" or "MultiInputPolicy", which give a ``SoftmaxPolicy`` or a
        ``GaussianPolicy`` to suit the action space; or an ``ActorCriticPolicy`` class
    :param env: The environment to learn from, or its id
    :param learning_rate: A number, or a function of the progress remaining (from 1 to 0). By default it starts
        at 3e-3 (less for a CNN, up to 0.2 for a linear policy) and falls with the model's count of updates
    :param n_episodes: Whole episodes per update: each env gives ⌈n_episodes / n_envs⌉, then all start afresh. By
        default, as many as make 1000 steps at the previous rollout's mean length
    :param n_steps: Steps per env and update, for ``returns="average_reward"``; 128 by default
    :param max_episode_steps: The length at which an episode that has not ended is an error. By default 100,000, or
        fewer if the observations would fill a quarter of the machine's memory
    :param returns: "reward_to_go"; "trajectory", R(τ) for every step; or "average_reward", for continuing tasks
    :param baseline: "value", a learned B(s); "constant", an estimated one; a number; or "none"
    :param optimal_baseline: Fit the baseline with weights ‖∇log π‖², which gives the one of least variance
    :param gamma: Discount factor; 0.99 by default. For ``returns="average_reward"`` it is 1, and a smaller one lowers
        the variance but adds bias
    :param normalize_advantage: Standardize Gₜ − B over the rollout, at the price of a small bias
    :param ent_coef: Weight of the entropy bonus
    :param vf_coef: Weight of the learned baseline's loss; 0.5 by default
    :param vf_steps: Gradient steps on the learned baseline after each policy step, on minibatches of 200 env
        steps or more; 5 by default
    :param max_grad_norm: The norm that gradients are clipped to. By default they are not, since clipping
        discounts rare large outcomes
    :param log_gradient_variance: Log ``train/gradient_variance``, the total variance of one episode's estimate
    :param accelerate: Whether choosing actions takes a fast path: "auto", "always" (raises when it cannot) or "never"
    :param stats_window_size: The number of episodes that logged means are taken over
    :param tensorboard_log: Where to write TensorBoard logs, or None
    :param policy_kwargs: Keyword arguments of the policy
    :param verbose: 0 for no output, 1 for information, 2 for debug messages
    :param seed: Seed for the pseudo random generators
    :param device: The device to run on; "auto" takes a GPU if there is one
    :param normalize_observations: Standardize the observations inside the policy, with statistics that are saved
        with it. On by default, except for large images, your own policy class, features extractor or ``features``,
        and a linear policy without a bias
    :param normalize_returns: Divide Gₜ − B by its size in earlier rollouts, so that the unit of reward does not
        matter; on by default
    :param _init_setup_model: Whether to build the network at once
    """

    algorithm_name = "REINFORCE"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = POLICY_ALIASES
    rollout_buffer: EpisodeBuffer  # type: ignore[assignment]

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
        max_grad_norm: float | None = None,
        log_gradient_variance: bool = False,
        accelerate: str = "auto",
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        normalize_observations: bool | None = None,
        normalize_returns: bool | None = None,
        _init_setup_model: bool = True,
    ) -> None:
        arguments = given_arguments(locals())
        shared = ("learning_rate", "n_steps", "gamma", "ent_coef", "vf_coef", "max_grad_norm", "tensorboard_log")
        inherited = {name: arguments[name] for name in (*shared, "verbose", "device")}
        super().__init__(
            policy, env, gae_lambda=1.0, use_sde=False, sde_sample_freq=-1, _init_setup_model=False, **inherited
        )
        self._runner, self._episodes = Runner(CALLS_TO_REPAY, MAX_COMPILED_WEIGHTS), Episodes()
        self._return_scale, self._earlier_observations = ReturnScale(), EarlierObservations()
        #: The running means that the baselines learn. They are saved with the weights.
        self._means: defaultdict[str, RunningMean] = defaultdict(RunningMean)
        self._finish_construction(arguments)

    # Building

    def _make_defaults(self) -> dict[str, Any]:
        return reinforce_defaults(self.observation_space, self.policy_class, self._given["policy_kwargs"] or {})

    def _configure(self, given: Mapping[str, Any]) -> Config:
        return reinforce_config(given, self._defaults, self.n_envs)

    def _build(self) -> None:
        space, policy_kwargs = self.observation_space, self._config.policy_kwargs
        if not isinstance(self.action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(f"The action space {self.action_space} is not Box, Discrete, MultiDiscrete or MultiBinary")
        if "policy" not in self._defaults:
            self._defaults["policy"] = policy_defaults(space, self.policy_class, policy_kwargs)
        defaults = self._defaults["policy"]
        self.policy_class = policy_class = choose_policy_class(self.policy_class, self.action_space, policy_kwargs)
        policy = policy_class(space, self.action_space, self.lr_schedule, **policy_arguments(defaults, policy_kwargs))
        if policy.use_sde:
            raise ValueError("use_sde (True) is not supported: REINFORCE needs independent noise at every step")
        if self._config.normalize_observations:
            if not isinstance(policy, ScorePolicy):
                raise ValueError(
                    f"normalize_observations (True) cannot apply to {policy_class.__name__}; "
                    "use a SoftmaxPolicy or a GaussianPolicy, or VecNormalize"
                )
            policy.add_normalizer()
        self.policy = policy.to(self.device)
        if policy.features_extractor_class is FlattenExtractor:
            self._maybe_recommend_cpu(policy_class.__name__)
        self.rollout_buffer = EpisodeBuffer(space, self.action_space, self.device, self.n_envs)

    def _take_load_arguments(self, *arguments: Any) -> None:
        """An open rollout carries on, if the envs are as many."""
        buffer = self._episodes.open_rollout
        if buffer is not None and buffer.n_envs == self.n_envs:
            self.rollout_buffer, buffer.device = buffer, self.device
        else:
            self._episodes.open_rollout = None
        super()._take_load_arguments(*arguments)

    @property
    def plan(self) -> Plan:
        """The path that acting last took (``plan.path``), and why (``plan.reason``)."""
        return self._runner.plan

    # Collecting

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "REINFORCE",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
    ) -> Self:
        """Train for at least ``total_timesteps`` env steps: the last rollout is always finished.

        :param total_timesteps: The budget, which counts the steps of envs that wait for the others too
        :param callback: Called at every step, as in SB3
        :param log_interval: The number of updates between logs, or None
        :param tb_log_name: The name of the run in TensorBoard
        :param reset_num_timesteps: Whether to start a new run; if not, an open rollout carries on
        :param progress_bar: Whether to show one
        :param use_masking: Whether to obey the env's action masks. By default they are obeyed if it has any, and
            ``resume`` does as the interrupted run did
        :return: The model
        """
        self._config, episodes = self.config, self._episodes
        if self._config.given["normalize_observations"] and not self._normalizes():
            raise ValueError(
                "normalize_observations (True) cannot apply: the policy's weights were set for raw observations; "
                "leave it unset"
            )
        if reset_num_timesteps:
            episodes.open_rollout = None
        if self._return_to_env(reset_num_timesteps) and episodes.open_rollout is not None:
            episodes.open_rollout.cut_open_episodes()
        self._runner.verbose = self.verbose
        if not self._resuming:
            self._runner.expect(total_timesteps // self.n_envs)
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        obstacle = f"{type(self.policy).__name__} draws its actions itself; use SoftmaxPolicy's own forward pass"
        width = sum(option_counts(self.action_space))
        env = self._enter_env(use_masking, width, None if acts_as_built(self.policy) else obstacle)

        iteration = 0
        callback.on_training_start(locals(), globals())
        with self._collector.running(env):
            while self.num_timesteps < total_timesteps or episodes.open_rollout is not None:
                quota = episodes.quota(self.config, self.n_envs)
                if not self.collect_rollouts(env, callback, self.rollout_buffer, quota):
                    break
                iteration += 1
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                if log_interval is not None and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                self.train()
                self._fit_inputs()
        self._diagnostics.check_rewards()
        callback.on_training_end()
        return self

    def _prepare_resume(self) -> None:
        self._runner.expect_at_least((self._total_timesteps - self._num_timesteps_at_start) // self.n_envs)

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
        collector = self._collector
        if not self._rollout_can_go_on(rollout_buffer):
            self._start_rollout(env, rollout_buffer, n_rollout_steps)
        affordable = affordable_episode_steps(self._last_obs)  # type: ignore[arg-type]
        callback.on_rollout_start()
        # Without a callback, nobody looks at a step, or changes the policy or the settings in the middle of a rollout.
        is_watched, sampler = not is_absent(callback), None
        while not rollout_buffer.full or not self._rollout_can_go_on(rollout_buffer):
            config = self.config
            if not self._rollout_can_go_on(rollout_buffer):
                self._start_rollout(env, rollout_buffer, self._episodes.quota(config, self.n_envs))
            obs, action_masks = self._last_obs, collector.masks
            if not rollout_buffer.n_vector_steps:
                require_finite("observation", obs)  # type: ignore[arg-type]
            if is_watched or sampler is None or not sampler.takes(obs, action_masks):  # type: ignore[arg-type]
                sampler = current_sampler(self._runner, config.accelerate, self.policy, obs, action_masks)  # type: ignore[arg-type]
            self._require_episodes_to_end(rollout_buffer, config.max_episode_steps or affordable)

            n_steps = rollout_buffer.n_vector_steps  # For callbacks, as in SB3.
            actions, clipped_actions = sampler(obs, action_masks, self._random.generator)  # type: ignore[arg-type]
            new_obs, rewards, dones, infos = collector.step(env, clipped_actions)
            self.num_timesteps += env.num_envs
            self._runner.n_calls += 1
            require_finite("reward", rewards)
            require_finite("observation", new_obs)
            step = (obs, actions, rewards, new_obs, dones, infos, action_masks)
            if not is_watched:
                self._take_step(env, rollout_buffer, step)
            elif not collector.show(callback, locals(), partial(self._take_step, env, rollout_buffer, step)):
                return False

        rollout_buffer.close()
        if self._normalizes() and not self.policy.normalizer.n_seen:  # type: ignore[union-attr]
            # The policy still ignores its input, so it stays the one that acted, and can learn from this rollout.
            self._fit_normalizer()
        self._compute_advantages()
        callback.update_locals(locals())
        callback.on_rollout_end()
        self._episodes.close(rollout_buffer)
        self.logger.record("rollout/used_steps", rollout_buffer.size())
        if not rollout_buffer.episodic:
            mean = self._means["average_reward"]
            mean.update(rollout_buffer.rewards, self.n_envs)
            self.logger.record("rollout/average_reward", mean.value)
        return True

    def _rollout_can_go_on(self, buffer: EpisodeBuffer) -> bool:
        """A change of ``returns``, or masks that have begun to come, call for a new rollout."""
        is_same_kind = buffer.episodic == is_episodic(self._config) and buffer.masked == (
            self._collector.masks is not None
        )
        return is_same_kind and self._episodes.open_rollout is buffer

    def _start_rollout(self, env: VecEnv, buffer: EpisodeBuffer, quota: int) -> None:
        episodic = is_episodic(self._config)
        if episodic and not np.all(self._last_episode_starts):  # type: ignore[arg-type]
            # An episode that an earlier policy began must not reach into this rollout.
            self._last_obs, self._last_episode_starts = map_parts(np.array, env.reset()), np.ones(env.num_envs, bool)
            self._collector.note_reset(env)
        buffer.reset(quota, episodic=episodic, masked=self._collector.masks is not None)
        self._episodes.open_rollout = buffer
        if buffer.masked and isinstance(self.policy, ScorePolicy):
            self.policy.add_mask_model()
        self._note_inputs(self._collector.masks)

    def _require_episodes_to_end(self, buffer: EpisodeBuffer, limit: int) -> None:
        if buffer.episodic and buffer.longest_open_episode >= limit:
            self._episodes.open_rollout = None
            raise ValueError(
                f"An episode has not ended after max_episode_steps ({limit}) steps. Raise that limit, wrap the "
                'env in TimeLimit, or use returns="average_reward" if the task never ends'
            )

    def _take_step(self, env: VecEnv, buffer: EpisodeBuffer, step: tuple) -> None:
        obs, actions, rewards, new_obs, dones, infos, _ = step
        # Logging the extra episodes of envs that wait for the others would favour short ones.
        counted = buffer.active
        buffer.add(*step)
        self._diagnostics.note(obs, actions, rewards, dones)
        self._last_obs, self._last_episode_starts = new_obs, dones
        self._collector.note_step(env, dones, infos)
        if len(counted) < self.n_envs:
            infos, dones = [infos[index] for index in counted.tolist()], dones[counted]
        self._update_info_buffer(infos, dones)

    # Learning

    @property
    def constant_baseline(self) -> float:
        """The B of the next update, unless the baseline is ``"value"``."""
        return self._baseline().constant()

    def _baseline(self) -> Baseline:
        config = self.config
        settings = BaselineSettings(*(config.values[name] for name in BaselineSettings._fields))
        return baseline_class(config.baseline)(settings, self._means)

    def _rollout(self) -> Rollout:
        return Rollout(self.policy, self.rollout_buffer, self._config.max_grad_norm, self._random.generator)

    def _returns(self, rollout: Rollout, baseline: Baseline) -> np.ndarray:
        rewards, ends, config = rollout.buffer.rewards.astype(np.float64), rollout.buffer.ends, self._config
        if config.returns == "trajectory":
            return trajectory_returns(rewards, ends, config.gamma)
        if config.returns == "reward_to_go":
            return reward_to_go(rewards, ends, config.gamma, baseline.final_values(rollout))
        mean = self._means["average_reward"]
        average = mean.value if mean.weight else float(rewards.mean())
        return differential_returns(rewards, ends, config.gamma, average, baseline.final_values(rollout))

    def _compute_advantages(self) -> None:
        buffer, baseline, rollout = self.rollout_buffer, self._baseline(), self._rollout()
        returns = self._returns(rollout, baseline)
        buffer.values = baseline.values(rollout)
        buffer.returns = returns.astype(np.float32)
        buffer.advantages = (returns - buffer.values).astype(np.float32)
        if isinstance(baseline, ValueBaseline):
            self._diagnostics.note_values(buffer.values, buffer.returns, self._config.gamma)

    def _normalizes(self) -> bool:
        policy = self.policy
        return self._config.normalize_observations and isinstance(policy, ScorePolicy) and policy.can_normalize()

    def _fit_normalizer(self) -> None:
        buffer = self.rollout_buffer
        policy: Any = self.policy
        if policy.normalizer.keys:
            obs = self._earlier_observations.sample_with(buffer.observations, self._random.generator)
            policy.normalizer.take_in(policy.preprocess(buffer.tensors(obs, slice(None))), buffer.size())

    def _fit_inputs(self) -> None:
        """This comes after the update, whose gradient must be that of the policy that acted."""
        if self._normalizes():
            self._fit_normalizer()
        if self.rollout_buffer.masked:
            self.policy.set_training_mode(False)
            self._rollout().fit_mask_model()

    def _learning_rates(self) -> tuple[float, float]:
        """The policy's and the baseline's."""
        if isinstance(rate := self._config.learning_rate, FallingRate):
            return rate.after(self._n_updates)
        rate = self.lr_schedule(self._current_progress_remaining)
        return rate, rate

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        rate, _ = self._learning_rates()
        self.logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)

    def train(self) -> None:
        """Take one policy gradient step on the rollout, then fit the baseline to it."""
        config, buffer, rollout, baseline = self.config, self.rollout_buffer, self._rollout(), self._baseline()
        require_finite("return minus its baseline", buffer.advantages)
        self._update_learning_rate(self.policy.optimizer)
        unit, divisor = 1.0, float(count_samples(buffer))
        if config.normalize_returns:
            unit, divisor = self._return_scale.next(buffer.advantages, count_samples(buffer))
        advantages = buffer.advantages / np.float32(unit)
        if config.normalize_advantage:
            advantages, unit = normalized(advantages), 1.0

        # Scores are those of the policy that acted, so they come before the step and in evaluation mode.
        self.policy.set_training_mode(False)
        weights = baseline.optimal_weights(rollout) if config.optimal_baseline else None
        if config.log_gradient_variance and len(buffer.trajectory_lengths) > 1:
            self.logger.record("train/gradient_variance", gradient_variance(rollout, advantages) * unit**2)

        self.policy.set_training_mode(buffer.size() > 1)
        statistics = step_policy(rollout, advantages, config.ent_coef, divisor)
        policy_rate, baseline_rate = self._learning_rates()
        if baseline_rate != policy_rate:
            update_learning_rate(self.policy.optimizer, baseline_rate)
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

    # Parameters

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3, with ``"running_means"`` if there are any. Without them, the parameters fit an A2C or a PPO."""
        means = {name: dict(vars(mean)) for name, mean in self._means.items() if mean.weight}
        return super().get_parameters() | ({"running_means": means} if means else {})

    def _set_parameters(self, parameters: Any, exact_match: bool) -> None:
        parameters = dict(parameters)
        means = {name: RunningMean(**state) for name, state in parameters.pop("running_means", {}).items()}
        super()._set_parameters(parameters, exact_match)
        self._means = defaultdict(RunningMean, means if exact_match else self._means | means)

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
        if not self._collector.is_running:
            self._episodes.open_rollout = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_means"]
