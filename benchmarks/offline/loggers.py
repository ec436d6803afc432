"""Three tasks, the controllers that have been running them, and their logs."""

from dataclasses import replace
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np

from benchmarks import suite
from benchmarks.suite.business import Battery
from benchmarks.suite.evaluation import evaluate_random, evaluate_script
from benchmarks.suite.task import Script

N_ROWS = 20_000
COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations", "action_masks")
#: The controllers that take turns, an episode each.
KINDS = {"expert": ["expert"], "mediocre": ["mediocre"], "mixed": ["expert", "mediocre", "random"]}


class GuardedBattery(Battery):
    """It may not buy when it is full, nor sell when it is empty."""

    def action_masks(self) -> np.ndarray:
        return np.array([True, self.charge < self.CAPACITY, self.charge > 0])

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.action_masks()[action]:
            raise ValueError(f"Action {action} is forbidden at a charge of {self.charge}")
        return super().step(action)


TASKS = {
    "cartpole": suite.TASKS["cartpole"],
    "taxi": suite.TASKS["taxi"],
    "battery": replace(suite.TASKS["battery"], make=GuardedBattery, masked=True),
}


def _watch_the_pole(env: Any, observation: np.ndarray) -> int:
    """It ignores the cart, and takes the pole to be upright when it leans a little."""
    return int(observation[2] + 0.2 * observation[3] > 0.02)


def _trade_on_price(env: GuardedBattery, observation: np.ndarray) -> int:
    """It ignores the hour, and so sells long before the peak."""
    action = 1 if env.price < 70 else 2 if env.price > 90 else 0
    return action if env.action_masks()[action] else 0


#: A mediocre controller's rule, and the share of its actions that are random.
MEDIOCRE = {"cartpole": (_watch_the_pole, 0.1), "taxi": (TASKS["taxi"].expert, 0.6), "battery": (_trade_on_price, 0.1)}


def allowed(env: Any) -> np.ndarray:
    return env.action_masks() if hasattr(env, "action_masks") else np.ones(env.action_space.n, bool)


def controller(name: str, skill: str, rng: np.random.Generator) -> Script:
    expert: Any = TASKS[name].expert
    rule, epsilon = {"expert": (expert, 0), "mediocre": MEDIOCRE[name], "random": (expert, 1)}[skill]

    def act(env: Any, observation: Any) -> int:
        if rng.random() >= epsilon:
            return rule(env, observation)
        options = np.flatnonzero(allowed(env))
        return options[rng.integers(len(options))]

    return act


def make_logs(name: str, kind: str, seed: int, n_rows: int = N_ROWS) -> dict[str, np.ndarray]:
    """The arguments of ``Transitions``: whole episodes, until there are ``n_rows``."""
    task, rng, rows = TASKS[name], np.random.default_rng(seed), []
    controllers = cycle([controller(name, skill, rng) for skill in KINDS[kind]])
    with task.make() as env:
        env.reset(seed=seed)
        while len(rows) < n_rows:
            act, (obs, _), done = next(controllers), env.reset(), False
            while not done:
                mask, action = allowed(env.unwrapped), int(act(env.unwrapped, obs))
                next_obs, reward, terminated, truncated, _ = env.step(action)
                rows.append((obs, action, reward, next_obs, terminated, truncated, mask))
                obs, done = next_obs, terminated or truncated
    columns = dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))
    return {column: values for column, values in columns.items() if task.masked or column != "action_masks"}


@cache
def _score(name: str, skill: str) -> float:
    if skill == "random":
        return evaluate_random(TASKS[name])
    return evaluate_script(controller(name, skill, np.random.default_rng(0)), TASKS[name])


def random_and_logger(name: str, kind: str) -> tuple[float, float]:
    """The scores that stand for 0 and 1, on the task's evaluation episodes."""
    return _score(name, "random"), float(np.mean([_score(name, skill) for skill in KINDS[kind]]))
