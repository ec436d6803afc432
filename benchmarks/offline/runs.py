"""One measurement each: ours on logs and afterwards, ours from nothing, d3rlpy, and loading."""

import json
import subprocess
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

import sb3_ext
from benchmarks.offline.loggers import TASKS, allowed, make_logs
from benchmarks.suite.evaluation import evaluate, mean_return
from sb3_ext.q_learning.defaults import RECIPE

AGENTS = {"per_dqn": "DoubleDuelingPERDQN", "rainbow": "RainbowDQN", "per_qrdqn": "PrioritizedQRDQN"}
PEERS = ("cql", "bc")
#: A good policy is this far from no skill to the best known score.
GOOD = 0.9
#: The env steps at which a policy is scored. One that is never good counts as good at the last.
CHECKS = (250, 500, 1000, 1500, 2000, 3000, 4000, 5000, 6000, 8000, 10_000, 12_000, 15_000, 20_000)

logs_of = cache(make_logs)


class UntilGood(BaseCallback):
    """Scores the policy at each check, and stops at the first good one."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.task, self.scores = TASKS[name], []

    def _on_step(self) -> bool:
        if self.num_timesteps not in CHECKS:
            return True
        self.scores.append(evaluate(self.model, self.task))
        return self.task.scale(self.scores[-1]) < GOOD


def _model(agent: str, name: str, seed: int, **arguments: Any) -> Any:
    return getattr(sb3_ext, AGENTS[agent])("MlpPolicy", TASKS[name].make(), seed=seed, device="cpu", **arguments)


def run_ours(agent: str, name: str, kind: str | None, seed: int, n_updates: int) -> dict[str, Any]:
    """Learn from that kind of logs, if any, and then from the env until the policy is good."""
    task, model, result = TASKS[name], _model(agent, name, seed), {}
    if kind is not None:
        model.learn_offline(sb3_ext.Transitions(**logs_of(name, kind, seed)), n_updates)
        result = {"score": evaluate(model, task)}
        if task.scale(result["score"]) >= GOOD:
            return result | {"steps": 0, "online_scores": []}
    model.learn(CHECKS[-1], callback := UntilGood(name))
    return result | {"steps": model.num_timesteps, "online_scores": callback.scores}


def updates_per_second(agent: str, name: str, kind: str, seed: int, n_updates: int) -> float:
    """By CPU time, which includes taking in the logs and recording the update. d3rlpy's leaves out its start."""
    model = _model(agent, name, seed, batch_size=RECIPE["batch_size"])
    logs = sb3_ext.Transitions(**logs_of(name, kind, seed))
    start = time.process_time()
    model.learn_offline(logs, n_updates)
    return n_updates / (time.process_time() - start)


def _flat(space: spaces.Space, observations: Any) -> np.ndarray:
    """One-hot for a Discrete space, as SB3 gives it to our networks."""
    observations = np.asarray(observations)
    return observations[:, None] == np.arange(space.n) if isinstance(space, spaces.Discrete) else observations


def run_peers(python: str, runs: list[tuple[str, str, str, int]], n_updates: int) -> list[dict[str, Any]]:
    """:param runs: the agent, the task, the kind of logs and the seed of each"""
    settings = {name: RECIPE[name] for name in ("batch_size", "learning_rate", "net_arch", "n_quantiles")}
    settings["updates_per_target"] = RECIPE["target_update_interval"] // RECIPE["steps_per_update"]
    with TemporaryDirectory() as folder:
        jobs = []
        for index, (agent, name, kind, seed) in enumerate(runs):
            env, logs = TASKS[name].make(), logs_of(name, kind, seed)
            files = {"logs": f"{folder}/{name}-{kind}-{seed}.npz", "out": f"{folder}/{index}.pt"}
            flat = {"observations": _flat(env.observation_space, logs["observations"])}
            np.savez(files["logs"], **logs | flat, n_actions=env.action_space.n)
            jobs.append({"agent": agent, "seed": seed, "n_updates": n_updates, "settings": settings, **files})
        script = Path(__file__).with_name("peer.py")
        subprocess.run([python, script], input=json.dumps(jobs), text=True, stdout=subprocess.DEVNULL, check=True)
        return [_score_peer(job["out"], name) for job, (_, name, _, _) in zip(jobs, runs, strict=True)]


def _score_peer(path: str, name: str) -> dict[str, Any]:
    extras = {"rate": ""}
    network = th.jit.load(path, _extra_files=extras)

    def act(envs: list[Any], observations: list[Any]) -> np.ndarray:
        scores = network(th.tensor(_flat(envs[0].observation_space, observations), dtype=th.float32))
        return np.where([allowed(env) for env in envs], scores.numpy(), -np.inf).argmax(axis=1)

    return {"score": mean_return(TASKS[name], act), "rate": float(extras["rate"])}


def seconds_to_load(n_rows: int = 1_000_000) -> float:
    """The CPU time from arrays to the end of the first update."""
    logs = logs_of("battery", "mixed", 0)
    columns = {name: np.resize(values, (n_rows, *values.shape[1:])) for name, values in logs.items()}
    model = _model("per_dqn", "battery", 0)
    start = time.process_time()
    model.learn_offline(sb3_ext.Transitions(**columns), 1)
    return time.process_time() - start
