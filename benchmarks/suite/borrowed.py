"""Other people's envs, in the form that SB3 accepts. Each package is imported only when its env is made."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation


def raw_cartpole() -> gym.Env:
    """Millimetres from the track's left end, and degrees from the horizontal."""
    scale, shift = np.float32([1000, 1000, 57.3, 57.3]), np.float32([2400, 0, 90, 0])
    space = spaces.Box(-np.inf, np.inf, (4,))
    return TransformObservation(gym.make("CartPole-v1"), lambda observation: observation * scale + shift, space)


def blackjack() -> gym.Env:
    """SB3 has no Tuple spaces."""
    env = gym.make("Blackjack-v1")
    return TransformObservation(env, np.array, spaces.MultiDiscrete([part.n for part in env.observation_space]))


def minigrid(name: str) -> gym.Env:
    """The agent's 7×7×3 view: codes up to 10, in a space that is declared as 0 to 255."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0"))


def short_breakout() -> gym.Env:
    """The first 100 steps of MinAtar's Breakout. The whole game has no ceiling, and takes millions of steps."""
    from minatar.gym import BaseEnv

    return TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 100)


class Bsuite(gym.Env):
    """A bsuite env. Those take their seed when they are built, so a seeded reset builds a new one."""

    def __init__(self, build: Callable[[int], Any]) -> None:
        self.build, self.inner = build, build(0)
        self.observation_space = spaces.Box(-np.inf, np.inf, self.inner.observation_spec().shape)
        self.action_space = spaces.Discrete(self.inner.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self.inner = self.build(seed)
        return self.inner.reset().observation, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        step = self.inner.step(int(action))
        return step.observation, float(step.reward), step.last(), False, {}


def noisy_catch() -> gym.Env:
    """bsuite's catch_noise, with noise of 0.3 on every reward."""
    from bsuite.experiments.catch_noise import catch_noise

    return Bsuite(lambda seed: catch_noise.load(noise_scale=0.3, seed=seed))


def umbrella() -> gym.Env:
    """Only the first of five actions counts. The rewards before the last are noise, and so are five features."""
    from bsuite.environments.umbrella_chain import UmbrellaChain

    return Bsuite(lambda seed: UmbrellaChain(chain_length=5, n_distractor=5, seed=seed))


def scaled_discounting_chain() -> gym.Env:
    """The chain that pays at step 3 pays 1,100, and the other four pay 1,000."""
    from bsuite.environments.discounting_chain import DiscountingChain
    from bsuite.utils.wrappers import RewardScale

    return Bsuite(lambda seed: RewardScale(DiscountingChain(mapping_seed=1), reward_scale=1000))
