"""Features that SB3's DQN lacks, with default arguments in a run that is too short to compile.

Each is timed on a small and a large input. The reference is stock DQN with its defaults, on the nearest task that it
can take: the same observations and five actions.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.surface.case import Case
from benchmarks.surface.learning import STEPS, steady
from sb3_ext import DoubleDuelingPERDQN, Transitions

Timed = Callable[[], object]
FIVE = spaces.Discrete(5)
SIZES = {"small": 8, "large": 512}


class Idle(gym.Env):
    """Random observations and rewards, which take next to no time."""

    def __init__(self, shape: tuple[int, ...], actions: spaces.Space = FIVE, masked: bool = False) -> None:
        self.observation_space, self.action_space = spaces.Box(-1, 1, shape), actions
        self.observations = np.random.default_rng(0).uniform(-1, 1, (97, *shape)).astype(np.float32)
        self.masked, self.n_steps = masked, 0

    def reset(self, **_: Any) -> tuple:  # type: ignore[override]
        return self.observations[self.n_steps % 97], self._info()

    def _info(self) -> dict[str, Any]:
        return {"action_mask": np.arange(5) != self.n_steps % 5} if self.masked else {}

    def step(self, action: Any) -> tuple:
        self.n_steps += 1
        obs = self.observations[self.n_steps % 97]
        return obs, float(obs.flat[0]), self.n_steps % 100 == 0, False, self._info()


#: The env's arguments and the agent's.
FEATURES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "plain": ({}, {}),
    "masks": ({"masked": True}, {}),
    "memory": ({}, {"recurrent": True}),
    "3 joint choices": ({"actions": spaces.MultiDiscrete([4, 4, 4])}, {}),
    "12 factored choices": ({"actions": spaces.MultiDiscrete([5] * 12)}, {}),
    "2 binned actions": ({"actions": spaces.Box(-1, 1, (2,))}, {"action_bins": 7}),
}


def agent(feature: str, size: int, ours: bool) -> Any:
    task, arguments = FEATURES[feature]
    if not ours:
        return DQN("MlpPolicy", Idle((size,)), buffer_size=50_000, seed=0)
    return DoubleDuelingPERDQN("MlpPolicy", Idle((size,), **task), learning_starts=100, seed=0, **arguments)


def learning(feature: str, size: int, ours: bool) -> Timed:
    return steady(agent(feature, size, ours), budget=20_000)


def predicting(feature: str, size: int, ours: bool) -> Timed:
    model = agent(feature, size, ours).learn(140)
    obs = np.zeros(size, np.float32)
    return partial(model.predict, obs, model.predict(obs)[1], deterministic=True)


def own_loop(size: int, ours: bool) -> Timed:
    if not ours:
        return learning("plain", size, False)
    env = Idle((size,))
    model = DoubleDuelingPERDQN.from_spaces("MlpPolicy", env.observation_space, FIVE, learning_starts=100, seed=0)

    def run() -> None:
        obs, _ = env.reset()
        for _ in range(STEPS):
            next_obs, reward, terminated, truncated, _ = env.step(action := model.act(obs))
            model.observe(obs, action, reward, next_obs, terminated, truncated)
            obs = next_obs

    return run


def from_logs(size: int, ours: bool) -> Timed:
    if not ours:
        return partial(agent("plain", size, False).learn(200).train, STEPS, 128)
    rng, model = np.random.default_rng(0), agent("plain", size, True)
    obs = rng.uniform(-1, 1, (20_001, size)).astype(np.float32)
    logs = Transitions(obs[:-1], rng.integers(5, size=20_000), obs[1:, 0], obs[1:], np.arange(20_000) % 100 == 99)
    return partial(model.learn_offline, logs, STEPS)


def vector_env(n_envs: int, ours: bool) -> Timed:
    if not ours:
        updates = {"train_freq": 1, "gradient_steps": n_envs // 4}
        return steady(DQN("MlpPolicy", make_vec_env("CartPole-v1", n_envs), seed=0, **updates))
    envs = gym.make_vec("CartPole-v1", n_envs)
    return steady(DoubleDuelingPERDQN("MlpPolicy", envs, learning_starts=100, seed=0), budget=20_000)


def grid(side: int, augment: bool) -> Timed:
    env = Idle((3, side, side))
    settings = {"augment": augment, "learning_starts": 100, "buffer_size": 20_000, "seed": 0}
    return steady(DoubleDuelingPERDQN("CnnPolicy", env, **settings), budget=20_000)


def for_sizes(name: str, against: str, build: Callable[..., Timed], units: int, sizes: Any = SIZES) -> list[Case]:
    return [Case(f"defaults, {name}, {word}", against, partial(build, size), units) for word, size in sizes.items()]


CASES = [
    *(case for name in FEATURES for case in for_sizes(f"learn, {name}", "DQN*", partial(learning, name), STEPS)),
    *(case for name in FEATURES for case in for_sizes(f"predict, {name}", "DQN*", partial(predicting, name), 1)),
    *for_sizes("act and observe", "DQN*'s learn", own_loop, STEPS),
    *for_sizes("learn_offline", "DQN*'s train", from_logs, STEPS),
    *for_sizes("vector env", "DQN*", vector_env, STEPS, {"small": 4, "large": 128}),
    *for_sizes("augment", "ours without", grid, STEPS, {"small": 6, "large": 14}),
]
