"""The examples' environments, small enough for their true values to be known."""

import math
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class ToyEnv(gym.Env):
    """Numbered states. A subclass says where an episode starts and what an action does."""

    time_limit: int | None = None

    def __init__(self, n_states: int, n_actions: int) -> None:
        self.n_states, self.n_actions = n_states, n_actions
        self.observation_space: spaces.Space = spaces.Discrete(n_states)
        self.action_space = spaces.Discrete(n_actions)

    def start(self) -> int:
        return 0

    def move(self, state: int, action: int) -> tuple[int, float, bool]:
        """The next state, the reward, and whether the episode terminates."""
        raise NotImplementedError

    def observe(self, state: int) -> Any:
        return state

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, self.steps = self.start(), 0
        return self.observe(self.state), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.state, reward, terminated = self.move(self.state, int(action))
        self.steps += 1
        return self.observe(self.state), reward, terminated, self.steps == self.time_limit, {}


def optimal_q(env: ToyEnv, gamma: float) -> np.ndarray:
    """Q*, (states, actions), of a deterministic env whose best paths visit no state twice."""
    moves = [[env.move(state, action) for action in range(env.n_actions)] for state in range(env.n_states)]
    following, rewards, terminated = np.moveaxis(np.array(moves, dtype=float), 2, 0)
    q = np.zeros_like(rewards)
    for _ in range(env.n_states + 1):
        q = rewards + gamma * (1 - terminated) * q.max(axis=1)[following.astype(int)]
    return q


class SlotMachines(ToyEnv):
    """One state and no end. Every action pays 0.1 plus standard normal noise, so all policies are equally good."""

    mean_reward = 0.1

    def __init__(self, n_actions: int) -> None:
        super().__init__(1, n_actions)

    def move(self, state: int, action: int) -> tuple[int, float, bool]:
        return 0, self.np_random.normal(self.mean_reward), False


class BlindCliffwalk(ToyEnv):
    """In each state one action leads on and the other ends the episode. Only the last step pays."""

    def __init__(self, length: int) -> None:
        super().__init__(length, 2)

    def move(self, state: int, action: int) -> tuple[int, float, bool]:
        if action != state % 2:
            return 0, 0.0, True
        return (0, 1.0, True) if state == self.n_states - 1 else (state + 1, 0.0, False)


class Corridor(ToyEnv):
    """Action 0 goes back, action 1 goes on, and the rest do nothing. The far end pays 1. Episodes start anywhere."""

    time_limit = 5

    def __init__(self, n_actions: int) -> None:
        super().__init__(10, n_actions)

    def start(self) -> int:
        return int(self.np_random.integers(self.n_states))

    def move(self, state: int, action: int) -> tuple[int, float, bool]:
        following = max(state + (action == 1) - (action == 0), 0)
        return (0, 1.0, True) if following == self.n_states else (following, 0.0, False)


class Conveyor(ToyEnv):
    """A belt carries the agent past 20 cells, each with its own reward. Action 0 costs 0.2, and the rest do nothing."""

    def __init__(self, n_actions: int) -> None:
        super().__init__(20, n_actions)

    def move(self, state: int, action: int) -> tuple[int, float, bool]:
        following = (state + 1) % self.n_states
        return following, math.sin(2 * state) - 0.2 * (action == 0), following == 0


class DelayedReward(ToyEnv):
    """The first action picks one of two lanes. Lane 1 pays 1 at its end, ``delay`` steps later, and lane 0 nothing.

    :param toll: what action 0 costs at each step within a lane
    """

    def __init__(self, delay: int, toll: float = 0.0) -> None:
        super().__init__(1 + 2 * delay, 2)
        self.delay, self.toll = delay, toll

    def move(self, state: int, action: int) -> tuple[int, float, bool]:
        if state == 0:
            return 1 + action * self.delay, 0.0, False
        reward = float(state == 2 * self.delay) - self.toll * (action == 0)
        return (0, reward, True) if state % self.delay == 0 else (state + 1, reward, False)


class DeepChain(ToyEnv):
    """Pushing left at the near end pays 0.001, and right at the far end 1 (after Osband et al. 2016).

    An episode starts in the second state and is nine steps longer than the chain. State k is seen as k + 1 ones.
    """

    def __init__(self, length: int) -> None:
        super().__init__(length, 2)
        self.observation_space = spaces.Box(0, 1, (length,), np.float32)
        self.time_limit = length + 9

    def start(self) -> int:
        return 1

    def observe(self, state: int) -> np.ndarray:
        return (np.arange(self.n_states) <= state).astype(np.float32)

    def move(self, state: int, action: int) -> tuple[int, float, bool]:
        if action == 0:
            return max(state - 1, 0), 0.001 * (state == 0), False
        return min(state + 1, self.n_states - 1), float(state == self.n_states - 1), False


class WindyGrid(ToyEnv):
    """Two routes from S to G, which pays 1: a short one through the wind (w), and a long one round the rock (#).

    After each step that ends in the wind, a gust may blow the walker into the water (~), which costs 0.5 and ends the
    episode. Any move fails one time in ten.

    :param anywhere: start episodes in any cell, not only at S
    :param scale: multiplies the rewards
    """

    layout = (
        "......",
        ".####.",
        ".####.",
        "SwwwwG",
        "#~~~~#",
    )
    moves: ClassVar[dict[str, tuple[int, int]]] = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
    cells, width = "".join(layout), len(layout[0])
    origin = cells.index("S")
    gust_probability, slip_probability = 0.04, 0.1
    time_limit = 40

    def __init__(self, anywhere: bool = False, scale: float = 1.0) -> None:
        super().__init__(len(self.cells), len(self.moves))
        self.starts = [state for state, cell in enumerate(self.cells) if cell in ("S.w" if anywhere else "S")]
        self.scale = scale

    def start(self) -> int:
        return self.starts[self.np_random.integers(len(self.starts))]

    def neighbour(self, state: int, action: int) -> int:
        """Where a move leads if all goes well."""
        down, right = list(self.moves.values())[action]
        row, column = state // self.width + down, state % self.width + right
        inside = 0 <= row < len(self.layout) and 0 <= column < self.width
        return row * self.width + column if inside and self.layout[row][column] != "#" else state

    def move(self, state: int, action: int) -> tuple[int, float, bool]:
        if self.np_random.random() >= self.slip_probability:
            state = self.neighbour(state, action)
        if self.cells[state] == "w" and self.np_random.random() < self.gust_probability:
            state += self.width
        cell = self.cells[state]
        return state, self.scale * {"G": 1.0, "~": -0.5}.get(cell, 0.0), cell in "G~"
