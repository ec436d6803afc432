"""Importing this registers control tasks with a choice of actions, for trying the defaults on."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformReward


def with_choices(env: gym.Env, values: list[float]) -> gym.Env:
    return TransformAction(env, lambda choice: np.array([values[choice]], np.float32), spaces.Discrete(len(values)))


def with_large_rewards(env: gym.Env) -> gym.Env:
    return TransformReward(env, lambda reward: 1000 * float(reward))


def rich_double_pendulum() -> gym.Env:
    return with_large_rewards(with_choices(gym.make("InvertedDoublePendulum-v5"), [-0.6, -0.2, 0, 0.2, 0.6]))


gym.register("CostlyPendulum-v0", lambda: with_large_rewards(with_choices(gym.make("Pendulum-v1"), [-2, -1, 0, 1, 2])))
gym.register("RichDoublePendulum-v0", rich_double_pendulum)
gym.register("PushedPendulum-v0", lambda: with_choices(gym.make("InvertedPendulum-v5"), [-1, 0, 1]))
