"""Trains one agent on one task, and keeps the results in a file with a line of JSON for each run."""

import json
import time
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ext
from benchmarks.suite.evaluation import evaluate
from benchmarks.suite.tasks import TASKS

OUR_CLASSES = {
    "per_dqn": "DoubleDuelingPERDQN",
    "rainbow": "RainbowDQN",
    "per_qrdqn": "PrioritizedQRDQN",
    "reinforce": "REINFORCE",
}
AGENTS = [*OUR_CLASSES, "ppo"]


@dataclass(frozen=True)
class Run:
    """Everything that decides a result."""

    agent: str
    task: str
    seed: int
    steps: int
    kwargs: dict[str, Any] = field(default_factory=dict)

    def is_among(self, results: list[dict[str, Any]]) -> bool:
        wanted = asdict(self).items()
        return any(wanted <= result.items() for result in results)

    def build(self, env: gym.Env) -> BaseAlgorithm:
        task, kwargs = TASKS[self.task], {"seed": self.seed, "device": "cpu", **self.kwargs}
        if self.agent in OUR_CLASSES:
            return getattr(sb3_ext, OUR_CLASSES[self.agent])(task.policy, env, **kwargs)
        normalized = VecNormalize(make_vec_env(lambda: env), norm_obs=isinstance(env.observation_space, spaces.Box))
        # SB3's CNN needs a larger image than any task has.
        return (MaskablePPO if task.masked else PPO)("MlpPolicy", normalized, **kwargs)

    def execute(self) -> dict[str, Any]:
        """The run's own fields and its results. ``cpu_seconds`` is for building and training."""
        th.set_num_threads(1)
        task = TASKS[self.task]
        with task.make() as env, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            # Those of torch's own modules, which Python does not show to users.
            warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
            start = time.process_time()
            model = self.build(env).learn(self.steps)
            seconds = time.process_time() - start
            score = evaluate(model, task)
        return {
            **asdict(self),
            "score": score,
            "scaled": task.scale(score),
            # On-policy agents finish their last rollout, and so go a little over the budget.
            "steps_taken": model.num_timesteps,
            "cpu_seconds": round(seconds, 1),
            "warnings": sorted({f"{warning.category.__name__}: {warning.message}" for warning in caught}),
        }


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append_result(path: Path, result: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")
