"""QR-DQN with prioritized replay and n-step returns."""

from typing import Any, ClassVar

import torch as th
from sb3_contrib import QRDQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ext.config import given_arguments
from sb3_ext.q_learning.core import QLearning
from sb3_ext.q_learning.policies import QRDQN_POLICIES


class PrioritizedQRDQN(QLearning, QRDQN):  # type: ignore[misc]
    """sb3-contrib's QR-DQN with prioritized replay and n-step returns.

    Every argument of ``QRDQN`` keeps its meaning. An argument left at None gets a default that suits the
    env, which ``model.config`` shows. An argument that cannot apply beside the others raises ``ValueError``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class
    :param env: an env, a vector env or an id, with Discrete, MultiDiscrete, MultiBinary or Box actions
    :param policy_kwargs: SB3's, such as ``net_arch``, and ``n_quantiles``
    :param n_steps: the most rewards that a target sums before it bootstraps
    :param double_q: the online network chooses the next action, and the target network values it
    :param dueling: learn Q as a state's value plus each action's advantage
    :param noisy: explore with noisy layers
    :param noisy_std: σ₀, the first size of their noise
    :param slow_noise: the size of that noise learns 50 times more slowly than the weights, so it stays small
    :param target_rule: how a target values the next state: ``"greedy"``, ``"munchausen"`` or a rule of your own
    :param munchausen: add the scaled log-policy to the reward, and bootstrap from the soft policy
    :param munchausen_alpha: the scale of that bonus; 0.9 by default
    :param munchausen_tau: the soft policy's temperature; 0.03 by default
    :param munchausen_clip: the lower bound of τ ln π in the bonus; −1 by default
    :param per_mode: how errors become priorities: ``"proportional"`` (the default), ``"rank"`` or ``"uniform"``
    :param per_alpha: the priority exponent
    :param per_beta: the importance exponent at the start
    :param per_final_beta: the importance exponent at the end; 1 by default
    :param per_eps: added to each error in proportional mode
    :param kappa: the Huber threshold; 1 by default, and 0 is plain quantile regression
    :param cvar_alpha: to avoid risk, rank actions by the mean of this worst share of their returns
    :param match_mean: also fit the quantiles' mean to the target's, so that rare large outcomes count
    :param normalize_observations: standardise the inputs inside the network, with statistics that are saved with it
    :param normalize_returns: learn in units of the rewards' size, so that their scale does not matter
    :param layer_norm: normalise the hidden layers
    :param weight_averaging: ``predict`` uses the mean of the weights over about this many updates; 0 turns it off
    :param cut_windows: end an n-step return before an exploratory action, which would bias it
    :param exploration_half_life: the env steps in which ε falls halfway; use it or ``exploration_fraction``
    :param exploration_hold: the most steps for which a random action is repeated; 1 is plain ε-greedy
    :param cql_alpha: in learning from logs, how much to distrust actions that they lack; 1 by default
    :param recurrent: give the network a memory. ``batch_size`` then counts sequences, and is 8 by default.
    :param sequence_length: the steps in each replayed sequence; 64 by default
    :param action_bins: for Box actions, the number of evenly spaced values of each entry, bounds included
    :param factored: for an action with several entries, learn a value for each entry's options, and not for each
        combination. It is on by default above 128 combinations.
    :param augment: shift each replayed image by a few pixels at random
    :param accelerate: whether to use a fast path: ``"auto"``, ``"always"`` (raises when it cannot) or ``"never"``
    :param mixed_precision: run the encoder in bfloat16
    :param part_arguments: the arguments of a head or a target rule of your own
    """

    algorithm_name = "PrioritizedQRDQN"
    policy_aliases = QRDQN_POLICIES
    _papers_defaults: ClassVar[dict[str, Any]] = {
        "n_steps": 3,
        "double_q": False,
        "dueling": False,
        "adam_eps": 0.01 / 32,
    }

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool | None = None,
        dueling: bool | None = None,
        noisy: bool = False,
        noisy_std: float | None = None,
        slow_noise: bool | None = None,
        target_rule: str | None = None,
        munchausen: bool = False,
        munchausen_alpha: float | None = None,
        munchausen_tau: float | None = None,
        munchausen_clip: float | None = None,
        per_mode: str | None = None,
        per_alpha: float | None = None,
        per_beta: float | None = None,
        per_final_beta: float | None = None,
        per_eps: float | None = None,
        kappa: float | None = None,
        match_mean: bool | None = None,
        cvar_alpha: float = 1.0,
        normalize_observations: bool | None = None,
        normalize_returns: bool | None = None,
        layer_norm: bool | None = None,
        weight_averaging: int | None = None,
        cut_windows: bool | None = None,
        exploration_half_life: float | None = None,
        exploration_hold: int | None = None,
        cql_alpha: float | None = None,
        recurrent: bool = False,
        sequence_length: int | None = None,
        action_bins: int | None = None,
        factored: bool | None = None,
        augment: bool = False,
        accelerate: str = "auto",
        mixed_precision: bool = False,
        **part_arguments: Any,
    ) -> None:
        super().__init__(head="quantile", **given_arguments(locals()))
