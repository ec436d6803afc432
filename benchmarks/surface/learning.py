"""The ``learn()`` cases, in the steady state of a run with ``accelerate="auto"``. A time is for one env step.

A long run is compiled. A short one, of 10,000 steps, is recorded.

Both sides have the same 64×64 network, a batch of 32 and one update for every 4 steps, unless a case says otherwise.
Ours has its default features on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from benchmarks.surface.case import PAIRS, SWITCHES_OFF, Case, fill, with_stock_sizes
from sb3_ext import QRTD

SHARED = {"learning_starts": 100, "buffer_size": 100_000, "target_update_interval": 1000, "learning_rate": 1e-4}
SHARED |= {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05, "seed": 0, "batch_size": 32}
STEPS = 1024


def acrobot(**kwargs: Any) -> gym.Env:
    return gym.make("Acrobot-v1", **kwargs)


def in_a_dict() -> gym.Env:
    space = spaces.Dict(angles=spaces.Box(-1, 1, (4,)), speeds=spaces.Box(-30, 30, (2,)))
    return TransformObservation(acrobot(), lambda obs: {"angles": obs[:4], "speeds": obs[4:]}, space)


def many_actions() -> gym.Env:
    return TransformAction(acrobot(), lambda action: action % 3, spaces.Discrete(500))


def masked_taxi() -> gym.Env:
    return ActionMasker(gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))


class Residual(BaseFeaturesExtractor):
    """An extractor as users write them."""

    def __init__(self, observation_space: spaces.Box, dropout: bool = False) -> None:
        super().__init__(observation_space, features_dim=48)
        self.first = nn.Linear(observation_space.shape[0], 48)
        self.block = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 48), nn.Dropout(0.1) if dropout else nn.Identity())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        features = self.first(observations)
        return th.tanh(features + self.block(features))


def steady(model: Any, callback: Any = None, full: bool = False, budget: int = 10**7) -> Callable[[], object]:
    """Begin a run, so that ``"auto"`` decides as it would for that budget, and return what carries it on."""
    model.learn(budget, ConvertCallback(lambda *_: model.num_timesteps < 256))
    if full:
        fill(model.replay_buffer)
    return partial(model.learn, STEPS, callback, reset_num_timesteps=False)


def q_learning(
    ours: bool,
    pair: str = "per_dqn",
    env: Callable[[], gym.Env] = acrobot,
    n_envs: int = 1,
    normalize: bool = False,
    evaluate: bool = False,
    full: bool = False,
    budget: int = 10**7,
    own: dict[str, Any] | None = None,
    **settings: Any,
) -> Callable[[], object]:
    envs: Any = make_vec_env(env, n_envs, seed=0)
    envs = VecNormalize(envs) if normalize else envs
    policy = "MultiInputPolicy" if isinstance(envs.observation_space, spaces.Dict) else "MlpPolicy"
    ratio = {"train_freq": max(4 // n_envs, 1), "gradient_steps": max(n_envs // 4, 1)}
    model = PAIRS[pair][not ours](
        policy, envs, **with_stock_sizes(pair, ours, SHARED | ratio | settings) | (own or {} if ours else {})
    )
    callback = None
    if evaluate:
        # No episode can end sooner, so both sides evaluate for a fifth as many steps as they train.
        callback = EvalCallback(make_vec_env(partial(acrobot, max_episode_steps=40)), eval_freq=STEPS, verbose=0)
    return steady(model, callback, full, budget)


def row(name: str, against: str | None = None, **arguments: Any) -> Case:
    against = against or PAIRS[arguments.get("pair", "per_dqn")][2]
    return Case(f"learn, {name}", against, partial(q_learning, **arguments), STEPS)


def capacities(mode: str, large: bool) -> Callable[[], object]:
    return q_learning(True, buffer_size=10**7 if large else 10**5, full=True, own={"per_mode": mode})


class Swing:
    """A scripted agent for Acrobot."""

    def predict(self, obs: np.ndarray, *_: Any, **__: Any) -> tuple[np.ndarray, None]:
        return np.where(obs[:, 5] > 0, 2, 0), None


def qrtd(ours: bool) -> Callable[[], object]:
    quantiles = {"policy_kwargs": {"n_quantiles": 32}}
    if not ours:
        return q_learning(False, "per_qrdqn", **quantiles)
    settings = {name: value for name, value in SHARED.items() if not name.startswith("exploration")}
    envs = make_vec_env(acrobot, seed=0)
    return steady(QRTD("MlpPolicy", envs, agent=Swing(), train_freq=4, gradient_steps=1, **settings, **quantiles))


def reinforce(n_envs: int, ours: bool) -> Callable[[], object]:
    # One update for every 1024 steps on both sides; an untrained Acrobot takes longer than these episodes.
    envs = make_vec_env(partial(acrobot, max_episode_steps=16), n_envs, seed=0)
    size = {"n_episodes": STEPS // 16} if ours else {"n_steps": STEPS // n_envs}
    return steady(PAIRS["reinforce"][not ours]("MlpPolicy", envs, seed=0, **size))


def quantiles(n: int) -> dict[str, Any]:
    return {"policy_kwargs": {"n_quantiles": n}}


def extractor(**kwargs: Any) -> dict[str, Any]:
    return {"policy_kwargs": {"features_extractor_class": Residual, "features_extractor_kwargs": kwargs}}


CASES = [
    row("scalar head"),
    row("categorical head", pair="rainbow"),
    row("quantile head, 25", pair="per_qrdqn", **quantiles(25)),
    Case(
        "learn, implicit head, 32",
        "QRDQN*",
        lambda ours: q_learning(ours, "rainbow" if ours else "per_qrdqn", own={"head": "implicit"}, **quantiles(32)),
        STEPS,
    ),
    row("rank mode", own={"per_mode": "rank"}),
    row("n_steps=20", n_steps=20),
    row("Dict observations", env=in_a_dict),
    row("VecNormalize", normalize=True),
    row("masks, Taxi", "DQN*", env=masked_taxi),
    row("HER", env=partial(BitFlippingEnv, 12), replay_buffer_class=HerReplayBuffer),
    row("custom extractor", **extractor()),
    row("custom extractor with dropout", **extractor(dropout=True)),
    row("EvalCallback", evaluate=True),
    *(row(f"{n} envs", n_envs=n) for n in (8, 64)),
    *(row(f"batch {n}", batch_size=n) for n in (256, 1024)),
    row("500 actions", env=many_actions),
    *(row(f"full buffer of {name}", buffer_size=n, full=True) for name, n in (("10k", 10**4), ("10M", 10**7))),
    *(row(f"short run, {pair}", pair=pair, budget=10**4) for pair in ("per_dqn", "rainbow")),
    row("short run, per_qrdqn, 25", pair="per_qrdqn", budget=10**4, **quantiles(25)),
    row("short run, Dict observations", env=in_a_dict, budget=10**4),
    row("short run, HER", env=partial(BitFlippingEnv, 12), replay_buffer_class=HerReplayBuffer, budget=10**4),
    row("short run, custom extractor", budget=10**4, **extractor()),
    row("short run, batch 1024", batch_size=1024, budget=10**4),
    row("short run, batch 1024, switches off", batch_size=1024, budget=10**4, own=SWITCHES_OFF),
    *(
        Case(f"learn, full buffer of 10M, {mode}", "ours at 100k", partial(capacities, mode), STEPS)
        for mode in ("proportional", "rank")
    ),
    Case("learn, QRTD", "QRDQN", qrtd, STEPS),
    *(Case(f"learn, REINFORCE, {n} env{'s' * (n > 1)}", "A2C", partial(reinforce, n), STEPS) for n in (1, 64)),
]
