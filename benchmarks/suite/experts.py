"""Scripts that play other people's envs well. They may read the env's state."""

from collections import deque
from copy import deepcopy
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np


def cartpole(env: Any, observation: Any) -> int:
    return int(np.dot(env.state, [0.1, 0.5, 10, 2]) > 0)


def lunar_lander(env: Any, observation: np.ndarray) -> int:
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return heuristic(env, observation)


@cache
def value_iteration(env_id: str, gamma: float = 0.99) -> np.ndarray:
    """The best action in each state of a toy-text env, from its table of transitions."""
    table = gym.make(env_id).unwrapped.P
    rows = [(state, action, *outcome) for state in table for action in table[state] for outcome in table[state][action]]
    state, action, chance, following, reward, terminated = map(np.array, zip(*rows, strict=True))
    q = np.zeros((len(table), len(table[0])))
    for _ in range(1000):
        values, q = q.max(axis=1), np.zeros_like(q)
        np.add.at(q, (state, action), chance * (reward + gamma * ~terminated * values[following]))
    return q.argmax(axis=1)


def toy_text(env: Any, observation: int) -> int:
    return value_iteration(env.spec.id)[observation]


def blackjack(env: Any, observation: np.ndarray) -> int:
    """The optimal policy in Sutton and Barto (2018), figure 5.2. Action 1 hits."""
    total, dealer, usable_ace = observation
    if usable_ace:
        return int(total < (18 if 2 <= dealer <= 8 else 19))
    return int(total < {2: 13, 3: 13, 4: 12, 5: 12, 6: 12}.get(dealer, 17))


def catch(env: Any, observation: np.ndarray) -> int:
    return 1 + np.sign(observation[:-1].sum(axis=0).argmax() - observation[-1].argmax())


def umbrella(env: Any, observation: np.ndarray) -> int:
    return int(observation[0, 0])


def minigrid(env: Any, observation: np.ndarray) -> int:
    """The first action of a shortest path over empty cells. While obstacles bar every path, it turns on the spot."""
    left, right, forward = range(3)
    queue, seen = deque([(*env.agent_pos, env.agent_dir, ())]), set()
    while queue:
        x, y, heading, path = queue.popleft()
        if (x, y, heading) in seen:
            continue
        seen.add((x, y, heading))
        dx, dy = ((1, 0), (0, 1), (-1, 0), (0, -1))[heading]
        ahead = env.grid.get(x + dx, y + dy)
        if ahead is None:
            queue.append((x + dx, y + dy, heading, (*path, forward)))
        elif ahead.type == "goal":
            return (*path, forward)[0]
        queue.extend([(x, y, (heading + 1) % 4, (*path, right)), (x, y, (heading - 1) % 4, (*path, left))])
    return right


def breakout(env: Any, observation: np.ndarray) -> int:
    """Move to where the ball will next come down, which a copy of the game shows."""
    game = env.game.env
    future = deepcopy(game, {id(game.random): game.random})
    while not (future.ball_y == 8 and future.ball_dir in (2, 3)):
        future.act(0)
    return 0 if future.ball_x == game.pos else 1 if future.ball_x < game.pos else 2
