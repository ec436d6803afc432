"""Scores a policy on a task's evaluation episodes.

Every policy meets the same seeded episodes, the scripts that define 0 and 1 among them. Their luck is therefore shared,
and few episodes are enough.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks.suite.task import Script, Task

# Far from any seed that is used for training.
FIRST_SEED = 1_000_000
N_ENVS = 25


def mean_return(task: Task, act: Callable[[list[gym.Env], list[Any]], Any]) -> float:
    """Play the episodes side by side. ``act`` takes the unwrapped envs and their observations, and gives actions."""
    seeds = list(range(FIRST_SEED, FIRST_SEED + task.episodes))
    envs = [task.make() for _ in seeds[:N_ENVS]]
    playing = {env: env.reset(seed=seeds.pop())[0] for env in envs}
    total = 0.0
    while playing:
        actions = act([env.unwrapped for env in playing], list(playing.values()))
        for env, action in zip(list(playing), actions, strict=True):
            playing[env], reward, terminated, truncated, _ = env.step(int(action))
            total += float(reward)
            if (terminated or truncated) and seeds:
                playing[env], _ = env.reset(seed=seeds.pop())
            elif terminated or truncated:
                del playing[env]
                env.close()
    return total / task.episodes


def evaluate(model: BaseAlgorithm, task: Task) -> float:
    """The model's raw score when it acts deterministically. It is given masks only if ``task.masked``."""
    normalizer = model.get_vec_normalize_env()

    def act(envs: list[Any], observations: list[Any]) -> np.ndarray:
        batch = np.array(observations) if normalizer is None else normalizer.normalize_obs(np.array(observations))
        masks = {"action_masks": np.array([env.action_masks() for env in envs])} if task.masked else {}
        return model.predict(batch, deterministic=True, **masks)[0]

    return mean_return(task, act)


def evaluate_script(script: Script, task: Task) -> float:
    return mean_return(task, lambda envs, observations: list(map(script, envs, observations)))


def evaluate_random(task: Task) -> float:
    rng = np.random.default_rng(0)

    def script(env: Any, observation: Any) -> int:
        return rng.choice(np.flatnonzero(env.action_masks())) if task.masked else rng.integers(env.action_space.n)

    return evaluate_script(script, task)


def measure_no_skill(task: Task) -> float:
    return evaluate_random(task) if task.idle_action is None else evaluate_script(lambda *_: task.idle_action, task)
