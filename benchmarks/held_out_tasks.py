"""Importing this registers two tasks that no default was tuned on: one with large rewards, and one from MuJoCo."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformReward


def with_choices(env: gym.Env, values: list[float]) -> gym.Env:
    return TransformAction(env, lambda choice: np.array([values[choice]], np.float32), spaces.Discrete(len(values)))


def costly_pendulum() -> gym.Env:
    env = with_choices(gym.make("Pendulum-v1"), [-2, -1, 0, 1, 2])
    return TransformReward(env, lambda reward: 1000 * float(reward))


gym.register("CostlyPendulum-v0", costly_pendulum)
gym.register("PushedPendulum-v0", lambda: with_choices(gym.make("InvertedPendulum-v5"), [-1, 0, 1]))
