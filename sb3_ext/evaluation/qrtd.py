"""Quantile regression temporal-difference learning (Dabney et al. 2018)."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, PolicyPredictor, Schedule
from stable_baselines3.common.utils import polyak_update
from torch import Tensor

from sb3_ext.arguments import require_integer, require_number
from sb3_ext.distributions.discrete import Distribution
from sb3_ext.evaluation.following import AgentFollower
from sb3_ext.evaluation.policies import QRTD_POLICIES, MlpPolicy
from sb3_ext.evaluation.scale import ReturnSize
from sb3_ext.nn.channels import shortest_end
from sb3_ext.nn.encoders import with_channel_axis
from sb3_ext.observations import Observation, has_images, space_parts
from sb3_ext.off_policy.schedule import PerCallSchedule
from sb3_ext.off_policy.update import Objective
from sb3_ext.persistence.files import File
from sb3_ext.q_learning.loss import QLearningLoss
from sb3_ext.q_learning.policy_choice import policy_defaults
from sb3_ext.replay import PrioritizedReplayBufferSamples

# A table moves one weight for a quantile where a network moves many, so it takes larger steps.
_LEARNING_RATES = {"table": 1e-2, "network": 2e-3, "images": 2.5e-4}
_STEPS_PER_UPDATE = 4
_ACTION_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)
_CONTROL_SWITCHES = ("head", "head_kwargs", "dueling", "noisy_std", "cvar_alpha")


@lru_cache(maxsize=64)
def _cvar_weights(n: int, alpha: float) -> np.ndarray:
    """(n,): the CVaR is linear in ascending quantiles, so each one's weight is the CVaR of a unit vector."""
    return Distribution(th.eye(n), th.full((n,), 1 / n)).cvar(alpha).numpy()


class QRTD(AgentFollower):
    """Learns the distribution of a fixed agent's discounted return from each state, as equally likely quantiles.

    A time limit does not end a return: it is bootstrapped over, as in SB3.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``
    :param env: wrapped as the agent expects it
    :param agent: anything with SB3's ``predict``. It is left unchanged and is not saved; ``load`` takes it too.
    :param deterministic: passed to the agent's ``predict``
    :param learning_rate: for outputs in units of the largest return; by default it falls linearly to almost 0
    :param buffer_size: the number of transitions kept
    :param learning_starts: env steps before the first update. The agent acts in these too.
    :param batch_size: transitions in an update, drawn uniformly
    :param tau: the share of the online network in each update of the target network
    :param gamma: the discount of the return, whatever the agent was trained with
    :param train_freq: vector steps, or ``(n, "episode")``, between rounds of updates. By default there is one
        update for every 4 env steps, with any number of envs.
    :param gradient_steps: updates in a round; -1 means one for each env step collected
    :param n_steps: the longest window of rewards in a target. The agent is fixed, so a window adds no bias.
    :param target_update_interval: env steps between updates of the target network
    :param kappa: the Huber threshold, in units of reward. Only 0 converges to the true quantiles.
    :param max_grad_norm: the bound on the gradient's norm, or None for none
    :param stats_window_size: the number of episodes that logged means are taken over
    :param tensorboard_log: where to write TensorBoard logs, or None
    :param policy_kwargs: ``n_quantiles`` (32 by default) and SB3's. ``net_arch=[]`` on Discrete states is a table.
    :param verbose: 0 for no output, 1 for information, 2 for debug messages
    :param seed: for the pseudo random generators
    :param device: the device to run on; ``"auto"`` takes a GPU if there is one
    :param accelerate: ``"auto"``, ``"always"`` (raises when it cannot) or ``"never"`` (eager PyTorch)
    :param _init_setup_model: whether to build the network at once
    """

    algorithm_name = "QRTD"
    policy_aliases = QRTD_POLICIES
    policy: MlpPolicy

    # The size of returns that the networks were last told of, so that train() need not ask the device.
    _scale_in_use = 0.0

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        agent: PolicyPredictor | None = None,
        *,
        deterministic: bool = False,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 64,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        n_steps: int = 10,
        target_update_interval: int = 100,
        kappa: float = 0.0,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        accelerate: str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.agent, self.deterministic = agent, deterministic
        self.target_update_interval, self.kappa = target_update_interval, kappa
        self.max_grad_norm, self.accelerate = max_grad_norm, accelerate
        self._defaults_used = {}
        self._policy_defaults: dict[str, Any] | None = None
        self._return_size = ReturnSize(0)
        self._n_calls = 0
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,  # type: ignore[arg-type]
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,  # type: ignore[arg-type]
            gradient_steps=gradient_steps,  # type: ignore[arg-type]
            n_steps=n_steps,
            policy_kwargs=dict(policy_kwargs or {}),
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            support_multi_env=True,
            sde_support=False,
        )
        if _init_setup_model:
            if self.env is None:
                raise ValueError("QRTD needs an env; to open a saved model, use load()")
            self._required_agent()
            self._setup_model()

    def _check_arguments(self) -> None:
        if not isinstance(self.action_space, _ACTION_SPACES):
            raise ValueError(f"QRTD cannot store actions from {self.action_space}; flatten them with a wrapper")
        if not issubclass(self.policy_class, MlpPolicy):
            raise ValueError(f"policy ({self.policy_class.__name__}) must subclass {MlpPolicy.__module__}.MlpPolicy")
        for name in _CONTROL_SWITCHES:
            if name in self.policy_kwargs:
                raise ValueError(f"{name} in policy_kwargs cannot apply to QRTD, which does not act; leave it unset")
        require_integer("n_steps", self.n_steps)
        require_number("kappa", self.kappa, 0)
        require_number("target_update_interval", self.target_update_interval, 1)
        if self.agent is not None and self.env is not None:
            self._check_agent()

    def _default_learning_rate(self) -> Schedule:
        """At κ = 0 the loss pulls as hard near its minimum as far from it, so only a falling rate lets it settle."""
        if has_images(self.observation_space):
            kind = "images"
        else:
            parts = space_parts(self.observation_space)
            one_hot = all(isinstance(part, spaces.Discrete | spaces.MultiDiscrete) for part in parts)
            kind = "table" if one_hot and self.policy_kwargs.get("net_arch") in ([], ()) else "network"
        return PerCallSchedule(_LEARNING_RATES[kind], _LEARNING_RATES[kind] / 1000)

    def _setup_model(self) -> None:
        self._check_arguments()
        self._settle("learning_rate", self._default_learning_rate())
        self._settle_replay_ratio(_STEPS_PER_UPDATE)
        self._settle_replay(self.n_steps, "uniform")
        if self._policy_defaults is None:
            self._policy_defaults = policy_defaults(self.observation_space, self.policy_class, self.policy_kwargs)
        self._policy_defaults = with_channel_axis(
            self._policy_defaults, self.observation_space, self.policy_kwargs, shortest_end
        )
        with self._temporarily(policy_kwargs=self.policy_kwargs | self._policy_defaults):
            super()._setup_model()

    # Learning

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._setup_learn(*args, **kwargs)
        if len(self._return_size.sums) != self.n_envs:
            self._return_size = ReturnSize(self.n_envs, self._return_size.largest)
        self._scale_in_use = 0.0
        return result

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        terminated = [i for i, done in enumerate(dones.tolist()) if done and not infos[i].get("TimeLimit.truncated")]
        self._return_size.add(reward, terminated, self.gamma)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool | None = None) -> None:
        """As for the Q-learning agents. A model that has seen no reward takes the size of returns from the buffer.

        :param path: a file from ``save_replay_buffer``, collected with the same agent
        :param truncate_last_traj: as for the Q-learning agents
        """
        super().load_replay_buffer(path, truncate_last_traj)
        buffer = self.replay_buffer
        assert buffer is not None
        if self._return_size.largest == 0:
            size, n_rows = ReturnSize(self.n_envs), buffer.size()
            terminated = np.asarray(buffer.dones[:n_rows]) > np.asarray(buffer.timeouts[:n_rows])
            for rewards, ends in zip(np.asarray(buffer.rewards[:n_rows]), terminated, strict=True):
                size.add(rewards, np.flatnonzero(ends).tolist(), self.gamma)
            self._return_size.largest = size.largest

    def _objective(self, batch_size: int) -> Objective:
        require_number("kappa", self.kappa, 0)
        with_one_action = QLearningLoss(*self.policy.networks, double_q=False, head_arguments={"kappa": self.kappa})

        def loss(batch: PrioritizedReplayBufferSamples, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
            return with_one_action(batch._replace(actions=th.zeros_like(batch.dones), next_action_masks=None), *others)

        return Objective(loss)

    def _objective_constants(self) -> tuple:
        return (self.kappa,)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps on the quantile regression loss.

        :param gradient_steps: how many
        :param batch_size: transitions in each
        """
        if self._return_size.largest > self._scale_in_use:
            self._scale_in_use = self._return_size.largest
            self.policy.grow_scale(self._scale_in_use)
            self.logger.record("train/return_scale", self._scale_in_use)
        super().train(gradient_steps, batch_size)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            online, target = self.policy.networks
            polyak_update(online.parameters(), target.parameters(), self.tau)
            for source, copy in zip(online.buffers(), target.buffers(), strict=True):
                copy.copy_(source)

    # Questions to a trained model

    def _unsorted_quantiles(self, observation: Observation) -> np.ndarray:
        obs, vectorized = self.policy.prepare(observation)
        with th.no_grad():
            quantiles = self.policy.returns(obs).values.cpu().numpy()
        return quantiles if vectorized else quantiles[0]

    def quantiles(self, observation: Observation) -> np.ndarray:
        """The return's quantiles at the levels (i + ½) / n.

        :param observation: one observation or a batch
        :return: ([batch,] n), in ascending order
        """
        # NumPy sorts short rows several times faster than torch, which also tracks the indices.
        return np.sort(self._unsorted_quantiles(observation))

    def value(self, observation: Observation) -> np.ndarray:
        """The expected return, as the mean of the quantiles.

        :param observation: one observation or a batch
        :return: a scalar, or (batch,)
        """
        quantiles = self._unsorted_quantiles(observation)
        return quantiles @ _cvar_weights(quantiles.shape[-1], 1.0)

    def cvar(self, observation: Observation, alpha: float) -> np.ndarray:
        """The mean of the worst returns.

        :param observation: one observation or a batch
        :param alpha: their share, in (0, 1]
        :return: a scalar, or (batch,)
        """
        require_number("alpha", alpha, 0, 1, above_low=True)
        quantiles = self.quantiles(observation)
        return quantiles @ _cvar_weights(quantiles.shape[-1], alpha)

    def return_distribution(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """The return's distribution, as the Q-learning agents give it for each action.

        :param observation: one observation or a batch
        :return: the quantiles and their probabilities, both ([batch,] n)
        """
        values = self.quantiles(observation)
        return values, np.full_like(values, 1 / values.shape[-1])

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_scale_in_use"]
