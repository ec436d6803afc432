"""What the three Q-learning agents share: their parts, ε, and what users can ask of a trained agent."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_ext.acceleration import no_autograd, overrides
from sb3_ext.acting.masks import option_counts
from sb3_ext.config import Config
from sb3_ext.distributions.discrete import Distribution
from sb3_ext.distributions.reward_statistics import reward_limit
from sb3_ext.nn.encoders import has_large_images
from sb3_ext.observations import Observation, has_images
from sb3_ext.off_policy import ReplayAlgorithm
from sb3_ext.off_policy.algorithm import Choice
from sb3_ext.off_policy.replay_keeping import Step
from sb3_ext.q_learning.config import policy_arguments, q_learning_config, q_learning_objective
from sb3_ext.q_learning.defaults import defaults_for
from sb3_ext.q_learning.exploration import Explorer, HalfLifeSchedule, overrule, random_options
from sb3_ext.q_learning.heads import HEADS, check_cvar_alpha
from sb3_ext.q_learning.policies import ActionValuePolicy, adapt_policy
from sb3_ext.q_learning.policy_choice import encoder_class, has_own_encoder, papers_layers, policy_defaults
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.transitions import Transitions

_PARENT_ARGUMENTS = frozenset(inspect.signature(DQN.__init__).parameters)
_EPSILON_SETTINGS = frozenset(
    {"exploration_initial_eps", "exploration_final_eps", "exploration_fraction", "exploration_half_life"}
)
#: Unless one of these is given, ε skips its fall after logs, since that would throw their policy away.
_EPSILON_FALL = ("exploration_initial_eps", "exploration_fraction", "exploration_half_life", "exploration_schedule")


class QLearning(ReplayAlgorithm):
    """Goes in front of SB3's ``DQN`` or sb3-contrib's ``QRDQN``. An agent adds only its signature and defaults."""

    policy: ActionValuePolicy
    exploration_rate: float
    exploration_schedule: Schedule

    #: Where the agent's defaults differ from the shared recipe.
    _own_defaults: ClassVar[dict[str, Any]] = {}
    #: The defaults on Atari-sized images that come from the agent's own paper.
    _papers_defaults: ClassVar[dict[str, Any]]
    _objective = staticmethod(q_learning_objective)

    # Building

    def __init__(self, **arguments: Any) -> None:
        """Takes all of an agent's arguments, by name."""
        inherited = {name: value for name, value in arguments.items() if name in _PARENT_ARGUMENTS}
        # The parents take only Discrete actions, so they get no env. QRDQN would overwrite the user's optimizer_kwargs.
        postponed: dict[str, Any] = {"env": None, "_init_setup_model": False}
        postponed["policy_kwargs"] = {"optimizer_class": th.optim.Adam}
        super().__init__(**inherited | postponed)
        if arguments["env"] is not None:
            self.env = env = self._wrap_env(maybe_make_env(arguments["env"], self.verbose), self.verbose)
            self.observation_space, self.action_space = env.observation_space, env.action_space
            self.n_envs, self._vec_normalize_env = env.num_envs, unwrap_vec_normalize(env)
            if arguments["policy"] in ("MlpPolicy", "CnnPolicy") and isinstance(env.observation_space, spaces.Dict):
                raise ValueError(f'Dict observations need "MultiInputPolicy", not {arguments["policy"]!r}')
        self._finish_construction(arguments)

    def _make_defaults(self) -> dict[str, Any]:
        space, policy_class = self.observation_space, adapt_policy(self.policy_class, self.policy_aliases)
        encoder = encoder_class(space, policy_class, self._given["policy_kwargs"])
        is_convolutional = has_images(space) and encoder is not FlattenExtractor
        switches = self._given["noisy"], self._given["recurrent"]
        defaults = defaults_for(space, is_convolutional, *switches, self._own_defaults, self._papers_defaults)
        # An encoder of the user's may rely on the values as they are, to look up an embedding say.
        if has_own_encoder(space, policy_class, self._given["policy_kwargs"]):
            defaults["normalize_observations"] = False
        return defaults | {"is_convolutional": is_convolutional}

    def _configure(self, given: Mapping[str, Any]) -> Config:
        return q_learning_config(given, self._defaults, self.n_envs, self.action_space)

    def _finish_construction(self, arguments: dict[str, Any]) -> None:
        self._explorer = Explorer()
        super()._finish_construction(arguments)

    def _make_policy(self) -> BasePolicy:
        config, space = self._config, self.observation_space
        policy_class: Any = adapt_policy(self.policy_class, self.policy_aliases)
        if "policy" not in self._defaults:
            self._defaults["policy"] = self._policy_defaults(policy_class)
        arguments = policy_arguments(config, self._defaults["policy"], takes_quantiles=not isinstance(self, DQN))
        return policy_class(space, self.action_space, self.lr_schedule, **arguments)

    def _policy_defaults(self, policy_class: type[BasePolicy]) -> dict[str, Any]:
        space, policy_kwargs = self.observation_space, self._config.policy_kwargs
        defaults = policy_defaults(space, policy_class, policy_kwargs)
        # A policy class of the user's may choose the network in its constructor.
        if policy_class in self.policy_aliases.values():
            config, is_atari = self._config, has_large_images(space) and self._defaults["is_convolutional"]
            if is_atari and not isinstance(space, spaces.Dict):
                defaults |= papers_layers(defaults, policy_kwargs, config)
            # A factored choice's share of the return is small, and would be lost in a layer that also serves the value.
            if (is_atari or config.factored) and config.dueling and "dueling_streams" not in policy_kwargs:
                defaults["dueling_streams"] = True
            has_quantiles = "n_quantiles" in HEADS[self._config.head].arguments
            for name in ("net_arch", "n_quantiles")[: 1 + has_quantiles]:
                if self._defaults[name] is not None and name not in policy_kwargs:
                    defaults.setdefault(name, self._defaults[name])
        if "optimizer_class" not in policy_kwargs and "adam_eps" in self._defaults:
            defaults["optimizer_kwargs"] = {"eps": self._defaults["adam_eps"]} | (
                policy_kwargs.get("optimizer_kwargs") or {}
            )
        return defaults

    def _log_buffer(self, logs: Transitions) -> PrioritizedReplayBuffer:
        """An env would show whether a huge reward recurs. Logs never will, so only the user can tell."""
        buffer, limit = super()._log_buffer(logs), reward_limit(logs.rewards)
        if self._config.recurrent and not (logs.goes_on.any() or logs.terminations.all()):
            raise ValueError("No row of the logs follows on from the one before, but a memory needs them in order")
        outliers = np.flatnonzero(np.abs(logs.rewards) > limit)
        if self.config.normalize_returns and outliers.size:
            warnings.warn(
                f"The rewards of rows {outliers.tolist()} are over ten times the size of any other, so they are taken "
                "for glitches and clipped. If they are real, give more logs, in which they recur, or pass "
                "normalize_returns=False with rewards of a size near 1. QRTD counts them in full.",
                stacklevel=4,
            )
        return buffer

    def _build(self) -> None:
        super()._build()
        self._create_aliases()  # type: ignore[attr-defined]
        if self.n_envs > (self._config.given["target_update_interval"] or self.n_envs):
            warnings.warn(
                f"The number of environments used is greater than the target network update interval ({self.n_envs} > "
                f"{self._config.target_update_interval}), so the target network is updated after every step",
                stacklevel=4,
            )

    @classmethod
    def _settings_for_stock_file(cls, attributes: dict[str, Any]) -> dict[str, Any]:
        is_quantile = "n_quantiles" in attributes
        if "exploration_rate" not in attributes or is_quantile == issubclass(cls, DQN):
            return super()._settings_for_stock_file(attributes)
        warnings.warn(
            f"Loading a stock {'QRDQN' if is_quantile else 'DQN'} model: its network is kept as it is, so dueling "
            "and noisy are off. Other arguments that it lacks, such as double_q and td_loss, take our defaults.",
            stacklevel=3,
        )
        return {"head": "quantile" if is_quantile else "scalar", "dueling": False, "noisy": False}

    # Settings

    def _changes_made_elsewhere(self) -> dict[str, Any]:
        changes = super()._changes_made_elsewhere()
        if self.policy.cvar_alpha != self._config.cvar_alpha and not self._has_unapplied_change:
            changes["cvar_alpha"] = self.policy.cvar_alpha
        return changes

    def _follow(self, changed: set[str]) -> None:
        super()._follow(changed)
        self.policy.cvar_alpha = self._config.cvar_alpha
        is_new_schedule = "exploration_schedule" in changed and self._config.given["exploration_schedule"]
        if is_new_schedule or changed & {"exploration_initial_eps", "exploration_fraction"}:
            self._annealing.to_restart.add("epsilon")
        if "exploration_initial_eps" in changed:
            self._explorer.n_steps = 0

    def _change(self, changes: dict[str, Any]) -> None:
        # ε has a schedule and the arguments that make one. The later write rules.
        super()._change({"exploration_schedule": None} | changes if changes.keys() & _EPSILON_SETTINGS else changes)

    def _schedule_over_the_run(self, config: Config) -> str | None:
        schedule = config.exploration_schedule
        for name in ("exploration_schedule", "exploration_fraction"):
            if (
                config.given[name]
                and not isinstance(schedule, HalfLifeSchedule)
                and schedule(1 - 1e-15) != schedule(0.0)
            ):
                return name
        return super()._schedule_over_the_run(config)

    # Acting

    def _return_to_env(self, reset_num_timesteps: bool) -> bool:
        if resets_env := super()._return_to_env(reset_num_timesteps):
            self._explorer.memory = None
        return resets_env

    def _start_run(self) -> None:
        super()._start_run()
        self._create_aliases()  # type: ignore[attr-defined]
        if not self._explorer.has_contrast:
            # Hindsight makes contrasts of its own, and a buffer may have come with some.
            buffer = self.replay_buffer
            rewards = buffer.rewards[: buffer.size()]
            self._explorer.has_contrast = isinstance(buffer, HerReplayBuffer) or bool(
                (rewards != rewards[:1, :1]).any()
            )
        if not self._resuming:
            self._update_exploration_rate()

    def _on_step(self) -> None:
        super()._on_step()
        if self._explorer.has_contrast and self._steps_past_warm_up(self._config.learning_starts) > 0:
            self._explorer.n_steps += self.n_envs
        self._update_exploration_rate()

    def _store(self, buffer: ReplayBuffer, step: Step) -> None:
        super()._store(buffer, step)
        self._explorer.note(step)

    def _update_exploration_rate(self) -> None:
        schedule = self._config.exploration_schedule
        if self._warm_up.is_needless and all(self._config.given[name] is None for name in _EPSILON_FALL):
            rate = self._config.exploration_final_eps
        elif isinstance(schedule, HalfLifeSchedule):
            rate = schedule(self._explorer.n_steps)
        else:
            # At exactly 1, SB3's schedule would divide by an exploration_fraction of 0.
            left = self._annealing.left("epsilon", self._current_progress_remaining)
            rate = schedule(min(left, 1 - 1e-15))
        self.exploration_rate = rate
        self.logger.record("rollout/exploration_rate", rate)

    def _mask_width(self) -> int:
        return sum(option_counts(self.action_space))

    def _choose_actions(
        self, obs: Observation, masks: np.ndarray | None, warming_up: bool, goes_on: Any = True
    ) -> Choice:
        config, explorer = self._config, self._explorer
        memory = explorer.memory_of(self.policy.networks[0], self.n_envs, goes_on) if config.recurrent else None
        if not warming_up and self._predict_is_overridden():
            keywords: Any = {} if masks is None else {"action_masks": masks}
            if memory is not None:
                keywords["state"] = (memory,)
                explorer.see(self.policy, obs, memory)
            return np.asarray(self.predict(obs, deterministic=False, **keywords)[0]), None
        epsilon, rng = 1.0 if warming_up else self.exploration_rate, self._random.generator
        hold = config.exploration_hold
        if self._warm_up.is_needless and config.given["exploration_hold"] is None:
            # A long hold leaves the logged states, and the policy does not yet know the way back.
            hold = min(hold, int(1 / self._offline.caution))
        actions, off_policy = explorer(self._runner, self.policy, config, obs, masks, memory, epsilon, hold, rng)
        return actions, off_policy if config.cut_windows else None

    def _note_unasked(self, obs: Observation, goes_on: np.ndarray) -> None:
        self._explorer.see(self.policy, obs, self._explorer.memory_of(self.policy.networks[0], self.n_envs, goes_on))

    def _predict_is_overridden(self) -> bool:
        own_policy = self.policy_aliases["MlpPolicy"]
        return overrides(self, QLearning, "predict") or overrides(self.policy, own_policy, "predict", "_predict")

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

        :param state: for a recurrent agent, what the last call returned; None at first
        :param episode_start: for a recurrent agent, true for each observation that begins an episode
        :param action_masks: true for the allowed actions, as for sb3-contrib's ``MaskablePPO``
        :param cvar_alpha: act on the mean of this worst share of the returns; by default, the agent's own level
        """
        if self._has_unapplied_change:
            self._change({})
        # A policy whose ``predict`` was overridden with SB3's signature gets only what is in use.
        extras: dict[str, Any] = {"action_masks": action_masks, "cvar_alpha": cvar_alpha}
        keywords = {name: value for name, value in extras.items() if value is not None}
        greedy, state = self.policy.predict(observation, state, episode_start, deterministic, **keywords)
        if deterministic or not self.exploration_rate:
            return greedy, state
        choices, epsilon = self.policy.choices, self.exploration_rate
        actions = greedy.reshape(-1, len(choices.sizes)).copy()
        masks = None if action_masks is None else choices.checked_masks(action_masks, len(actions))
        for row, coin in enumerate(np.random.random(len(actions)).tolist()):
            if coin < epsilon:
                mask = None if masks is None else masks[row]
                overrule(actions, row, choices, random_options(choices, coin, epsilon, mask, np.random))
        return actions.reshape(greedy.shape), state

    # Questions to a trained agent

    def q_values(self, observation: Observation, state: Any = None) -> np.ndarray:
        """Each action's expected return, without noise: (n_actions,), or (batch, n_actions) for a batch.

        Several choices have an entry for each combination, in row-major order, or if ``factored`` for each option.

        :param observation: one observation or a batch
        :param state: for a recurrent agent, the one that ``predict`` would be given with this observation
        """
        return self._ask(observation, state, lambda returns: [returns.mean()])[0]

    def cvar(self, observation: Observation, alpha: float, state: Any = None) -> np.ndarray:
        """Each action's mean over its worst returns. The other arguments and the shape are as in ``q_values``.

        :param alpha: the share of the returns, in (0, 1]
        """
        check_cvar_alpha(alpha, self._config.head)
        return self._ask(observation, state, lambda returns: [returns.cvar(alpha)])[0]

    def return_distribution(self, observation: Observation, state: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Each action's returns, in ascending order, and their probabilities: both ([batch,] n_actions, n)."""
        network = self.policy.acting_network
        if not network.head.is_distributional:
            raise ValueError(
                f"return_distribution needs a distributional head, not head={network.head_name!r}; use q_values"
            )
        values, masses = self._ask(observation, state, lambda returns: [returns.ascending().values, returns.masses()])
        return values.copy(), masses

    def _ask(self, observation: Observation, state: Any, question: Callable[[Distribution], list]) -> list[np.ndarray]:
        obs, vectorized = self.policy.prepare(observation)
        network = self.policy.acting_network
        with no_autograd(network.stateless):
            answers = [part.cpu().numpy() for part in question(network.distribution(self.policy.recall(obs, state)))]
        return answers if vectorized else [part[0] for part in answers]

    def dump_logs(self) -> None:
        for name, value in self.policy.networks[0].head.statistics().items():
            self.logger.record(f"train/{name}", value)
        super().dump_logs()
