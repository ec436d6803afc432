"""Rainbow, and IQN with Munchausen targets, on MinAtar after 1M steps: the final model's mean over 48 games.

python benchmarks/minatar_scores.py

Each run takes a few minutes on one core. Results are saved as they finish, and a rerun skips them.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

import minatar.gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext import AS_PUBLISHED, RainbowDQN

# DQN after 5M steps, read off the curves of Young and Tian 2019.
PUBLISHED = {"Breakout": 10, "SpaceInvaders": 44}
SHARED: dict[str, Any] = AS_PUBLISHED | {
    "learning_starts": 5000,
    "per_alpha": 0.6,
    "per_beta": 0.4,
    "per_eps": 1e-6,
    "max_grad_norm": 10,
    "learning_rate": LinearSchedule(1e-3, 5e-5, end_fraction=1.0),
    "buffer_size": 100_000,
    "batch_size": 64,
    "train_freq": 1,
    "gradient_steps": 1,
    "target_update_interval": 4000,
}
AGENTS: dict[str, dict[str, Any]] = {
    "rainbow": {"noisy_std": 0.5, "exploration_initial_eps": 0},
    "munchausen-iqn": {
        "head": "implicit",
        "munchausen": True,
        "double_q": False,
        "noisy": False,
        "exploration_fraction": 0.1,
        "policy_kwargs": {"n_quantiles": 8, "net_arch": [128, 64]},
    },
}
N_ENVS, N_STEPS, N_GAMES = 24, 1_000_000, 48


def make_env(game: str, seed: int) -> VecEnv:
    """All six actions, sticky actions and rising difficulty, as in the paper. No game lasts past 10,000 steps."""
    return make_vec_env(f"MinAtar/{game}-v0", N_ENVS, seed, env_kwargs={"max_episode_steps": 10_000})


def train_and_evaluate(agent: str, game: str, seed: int) -> dict[str, float]:
    start = time.process_time()
    model = RainbowDQN("CnnPolicy", make_env(game, 100 * seed), seed=100 * seed, **SHARED, **AGENTS[agent]).learn(
        N_STEPS
    )
    seconds = time.process_time() - start
    return {"score": float(evaluate_policy(model, make_env(game, 100 * seed + 50), N_GAMES)[0]), "cpu_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", default=list(AGENTS), choices=AGENTS)
    parser.add_argument("--games", nargs="+", default=list(PUBLISHED), choices=PUBLISHED)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--folder", type=Path, default=Path("runs/minatar"))
    arguments = parser.parse_args()
    th.set_num_threads(1)
    minatar.gym.register_envs()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    results: dict[tuple[str, str], list[dict[str, float]]] = {}
    for seed, agent, game in itertools.product(arguments.seeds, arguments.agents, arguments.games):
        path = arguments.folder / f"{agent}-{game}-{seed}.json"
        if not path.exists():
            path.write_text(json.dumps(train_and_evaluate(agent, game, seed)))
        results.setdefault((agent, game), []).append(json.loads(path.read_text()))
        print(path.stem, results[agent, game][-1], flush=True)

    print("\n| agent | game | published DQN, 5M | ours by seed, 1M | mean | CPU time a run |\n" + "|---" * 6 + "|")
    for (agent, game), runs in results.items():
        scores = [run["score"] for run in runs]
        by_seed, seconds = ", ".join(f"{score:.1f}" for score in scores), np.mean([run["cpu_seconds"] for run in runs])
        print(f"| {agent} | {game} | {PUBLISHED[game]} | {by_seed} | {np.mean(scores):.1f} | {seconds:.0f} s |")


if __name__ == "__main__":
    main()
