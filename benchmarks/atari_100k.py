"""Data-efficient Rainbow after 100k steps, beside the scores of van Hasselt et al. 2019.

python benchmarks/atari_100k.py

Each run takes about ten minutes on one core. Results are saved as they finish, and a rerun skips them.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import RainbowDQN
from sb3_ext.atari import make_atari_vec_env
from sb3_ext.nn import DataEfficientCNN

# A random agent's score, and the paper's.
PUBLISHED = {
    "Alien": (228, 740),
    "Amidar": (5.8, 189),
    "Assault": (222, 431),
    "Jamesbond": (29, 302),
    "Krull": (1598, 2852),
    "MsPacman": (307, 1204),
    "RoadRunner": (11.5, 9600),
}
N_STEPS, N_GAMES = 100_000, 30


def train_and_evaluate(game: str, seed: int, mixed_precision: bool) -> dict[str, float]:
    model = RainbowDQN(
        "CnnPolicy",
        make_atari_vec_env(game, seed=seed),
        learning_rate=1e-4,
        buffer_size=N_STEPS,
        learning_starts=1600,
        batch_size=32,
        train_freq=1,
        n_steps=20,
        target_update_interval=2000,
        max_grad_norm=10,
        noisy_std=0.1,
        per_alpha=0.5,
        v_min=-10,
        v_max=10,
        mixed_precision=mixed_precision,
        policy_kwargs={"features_extractor_class": DataEfficientCNN, "optimizer_kwargs": {"eps": 1.5e-4}},
        seed=seed,
    )
    start = time.process_time()
    model.learn(N_STEPS)
    seconds = time.process_time() - start
    score, _ = evaluate_policy(model, make_atari_vec_env(game, seed=seed + 1000, training=False), N_GAMES)
    return {"score": float(score), "cpu_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["Alien", "Assault", "MsPacman"], choices=PUBLISHED)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--float32", action="store_true", help="for a CPU without bfloat16 instructions")
    parser.add_argument("--folder", type=Path, default=Path("runs/atari_100k"))
    arguments = parser.parse_args()
    th.set_num_threads(1)
    folder = arguments.folder / ("float32" if arguments.float32 else "bfloat16")
    folder.mkdir(parents=True, exist_ok=True)

    scores: dict[str, list[float]] = {game: [] for game in arguments.games}
    for seed in arguments.seeds:
        for game in arguments.games:
            path = folder / f"{game}-{seed}.json"
            if not path.exists():
                path.write_text(json.dumps(train_and_evaluate(game, seed, not arguments.float32)))
            result = json.loads(path.read_text())
            print(game, seed, result, flush=True)
            scores[game].append(result["score"])

    print("\n| game | random | paper | ours, by seed | share of the paper's gain |\n|---|---|---|---|---|")
    shares = []
    for game, ours in scores.items():
        random, paper = PUBLISHED[game]
        shares.append((np.mean(ours) - random) / (paper - random))
        print(f"| {game} | {random} | {paper} | {', '.join(f'{score:.0f}' for score in ours)} | {shares[-1]:.0%} |")
    print(f"| mean | | | | {np.mean(shares):.0%} |")


if __name__ == "__main__":
    main()
