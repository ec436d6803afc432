"""Tasks small enough to solve on paper."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

ONE = np.ones(1, dtype=np.float32)
#: The textbook's estimator, in the env's own units.
RAW = {"normalize_observations": False, "normalize_returns": False}


class Bandit(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, rewards=(1.0, 0.0)):
        self.rewards = rewards
        self.action_space = spaces.Discrete(len(rewards))

    def reset(self, *, seed=None, options=None):
        return ONE, {}

    def step(self, action):
        return ONE, self.rewards[action], True, False, {}


class Fork(gym.Env):
    """Action 0 ends the episode for 1. Action 1 pays 0.5 and leads to a last choice between 0 and 4."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state == 1:
            return 1, 4.0 * action, True, False, {}
        self.state = 1
        return 1, (1.0, 0.5)[action], bool(action == 0), False, {}


class ShortCorridor(gym.Env):
    """Sutton and Barto's example 13.1: three cells that look alike, and the middle one swaps left and right."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return ONE, {}

    def step(self, action):
        self.cell = max(self.cell + (1 if (action == 1) != (self.cell == 1) else -1), 0)
        return ONE, -1.0, self.cell == 3, False, {}


class LinearQuadratic(gym.Env):
    """x′ = x + a for a reward of −x² − a², over 8 steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-10, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.normal(), 0
        return ONE * self.x, {}

    def step(self, action):
        a = float(action[0])
        reward, self.x, self.t = -(self.x**2) - a**2, self.x + a, self.t + 1
        return ONE * self.x, reward, self.t == 8, False, {}


class Loop(gym.Env):
    """It never ends. Staying home pays 1 a step; a tour of four steps pays 8 at its end, which is 2 a step."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state == 0 and action == 0:
            return 0, 1.0, False, False, {}
        self.state = (self.state + 1) % 4
        return self.state, 8.0 * (self.state == 0), False, False, {}


class Counter(gym.Env):
    """Shows the step's number t and pays t + 1, until ``length``."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminated=True, truncated=False):
        self.length, self.ending = length, (terminated, truncated)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return ONE * 0, {}

    def step(self, action):
        self.t += 1
        return ONE * self.t, float(self.t), *(self.ending if self.t == self.length else (False, False)), {}


class AnySpaces(gym.Env):
    """Random observations, rewards and endings. It keeps the actions, and refuses any outside the space."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = observation_space or spaces.Box(-1, 1, (3,))
        self.action_space = action_space or spaces.Discrete(3)
        self.observation_space.seed(0)
        self.np_random = np.random.default_rng(0)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.t += 1
        reward, ending = self.np_random.random(2)
        return self.observation_space.sample(), reward, bool(ending < 0.15), self.t == 6, {}


class Masked(AnySpaces):
    """One of three actions is forbidden, another at each step."""

    def action_masks(self):
        return np.arange(3) != self.t % 3

    def step(self, action):
        assert self.action_masks()[action - self.action_space.start], "a forbidden action"
        return super().step(action)


class Calls(BaseCallback):
    """Calls plain functions of itself."""

    def __init__(self, step=None, rollout_end=None):
        super().__init__()
        self.step, self.rollout_end = step, rollout_end

    def _on_step(self):
        return self.step is None or self.step(self) is not False

    def _on_rollout_end(self):
        if self.rollout_end:
            self.rollout_end(self)


def stop_at(step):
    return Calls(step=lambda callback: callback.num_timesteps < step)


def arms(n):
    """φ(s,·) is the identity, so θ holds the logits."""
    return lambda obs: th.eye(n).expand(len(obs), n, n)


def weights(model):
    return model.policy.parameters_to_vector()
