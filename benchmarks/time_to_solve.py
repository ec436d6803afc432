"""The clock until a classic task is solved: our defaults against rl_zoo3's tuned PPO, DQN and QR-DQN.

python benchmarks/time_to_solve.py --seeds 1 2 3 --jobs 2

Each run has a new process, one thread and an empty compile cache. Its clock is CPU time from building the model on, and
stands still during evaluations. A task is solved when two evaluations in a row, on different episodes, reach its
threshold. Results are saved as they finish, and a rerun skips them.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch as th
from rl_zoo3.exp_manager import ExperimentManager
from speed import PAIRS, in_fresh_process
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

THRESHOLDS = {"CartPole-v1": 490, "Acrobot-v1": -80, "MountainCar-v0": -115, "LunarLander-v3": 200}
PEERS = ("ppo", "dqn", "qrdqn")
# Our budget is that of the zoo's default entry. The peers have their entries' own.
OUR_STEPS, N_EPISODES = 200_000, 10
# Evaluations are a share of the steps so far apart, but no closer than this.
SHORTEST_INTERVAL, INTERVAL_SHARE = 2500, 0.05


class Clock(BaseCallback):
    """Stops the run when the task is solved, or after so many seconds."""

    def __init__(self, env_id: str, most_seconds: float) -> None:
        super().__init__()
        self.env_id, self.most_seconds = env_id, most_seconds
        self.start, self.next_evaluation, self.n_in_a_row = time.process_time(), float(SHORTEST_INTERVAL), 0

    def _score(self) -> float:
        env: VecEnv = make_vec_env(self.env_id, N_EPISODES, seed=10**6 + self.num_timesteps)
        if self.model.get_vec_normalize_env():
            sync_envs_normalization(self.training_env, env := VecNormalize(env, training=False))
        return float(evaluate_policy(self.model, env, N_EPISODES)[0])

    def _on_step(self) -> bool:
        if self.num_timesteps < self.next_evaluation:
            return True
        seconds = time.process_time() - self.start
        self.n_in_a_row = self.n_in_a_row + 1 if self._score() >= THRESHOLDS[self.env_id] else 0
        self.next_evaluation += max(SHORTEST_INTERVAL, INTERVAL_SHARE * self.num_timesteps)
        self.start = time.process_time() - seconds
        return self.n_in_a_row < 2 and seconds < self.most_seconds


def run(agent: str, env_id: str, seed: int, most_seconds: float) -> dict[str, Any]:
    th.set_num_threads(1)
    clock = Clock(env_id, most_seconds)
    with tempfile.TemporaryDirectory() as folder:
        if agent in PEERS:
            options = {"seed": seed, "eval_freq": -1, "verbose": 0, "device": "cpu"}
            manager = ExperimentManager(argparse.Namespace(), agent, env_id, folder, **options)
            model, n_steps = manager.setup_experiment()[0], manager.n_timesteps
        else:
            # Given an id, SB3 would make an env that can render, which the zoo's do not.
            model, n_steps = PAIRS[agent][0]("MlpPolicy", gym.make(env_id), seed=seed, device="cpu"), OUR_STEPS
        model.learn(n_steps, clock)
    return {"seconds": time.process_time() - clock.start, "steps": model.num_timesteps, "solved": clock.n_in_a_row > 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", default=["per_dqn", *PEERS], choices=[*PAIRS, *PEERS], help="ours first")
    parser.add_argument("--envs", nargs="+", default=list(THRESHOLDS), choices=THRESHOLDS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--patience", type=float, default=10, help="stop a peer at so many times the first's median")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("runs/time_to_solve"))
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps(run(*json.loads(arguments.worker))))
        return
    arguments.folder.mkdir(parents=True, exist_ok=True)
    first, envs, seeds = arguments.agents[0], arguments.envs, arguments.seeds

    def result(agent: str, env_id: str, seed: int) -> dict[str, Any]:
        path = arguments.folder / f"{agent}-{env_id}-{seed}.json"
        if not path.exists():
            most_seconds = math.inf if agent == first else arguments.patience * median(first, env_id)
            found = in_fresh_process(__file__, "--worker", json.dumps([agent, env_id, seed, most_seconds]))
            path.write_text(json.dumps(found))
        return json.loads(path.read_text())

    def median(agent: str, env_id: str) -> float:
        """An unsolved run counts as infinite for us, and with the time that it was given for a peer."""
        runs = [result(agent, env_id, seed) for seed in seeds]
        return statistics.median(each["seconds"] if each["solved"] or agent in PEERS else math.inf for each in runs)

    def cell(agent: str, env_id: str) -> str:
        runs = (result(agent, env_id, seed) for seed in seeds)
        return ", ".join(f"{'' if each['solved'] else 'over '}{each['seconds']:.1f}" for each in runs)

    print(f"| seconds, by seed | {' | '.join(envs)} | its time over {first}'s |\n{'|---' * (len(envs) + 2)}|")
    for agent in arguments.agents:
        with ThreadPoolExecutor(arguments.jobs) as pool:
            list(pool.map(lambda job: result(*job), product([agent], envs, seeds)))
        ratio = math.prod(median(agent, env_id) / median(first, env_id) for env_id in envs) ** (1 / len(envs))
        print(f"| {agent} | {' | '.join(cell(agent, env_id) for env_id in envs)} | {ratio:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
