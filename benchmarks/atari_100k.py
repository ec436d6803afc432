"""The Atari 100k benchmark: our config beside the published scores of DrQ(ε) (Agarwal et al. 2021).

python benchmarks/atari_100k.py --jobs 6

The settings are those of zoo_configs/atari_100k/per_dqn.yml. Results are saved as they finish, and a rerun skips them.
A run makes too little work for a GPU, so --jobs runs several at once, each in a thread with a CUDA stream of its own.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import DoubleDuelingPERDQN
from sb3_ext.atari import make_atari_vec_env
from sb3_ext.nn import NatureConvolutions

# A random agent's score, and DrQ(ε)'s.
PUBLISHED = {"Alien": (228, 865), "Assault": (222, 580), "MsPacman": (307, 1218)}
N_STEPS, N_ENVS, N_GAMES = 100_000, 4, 30
SETTINGS: dict[str, Any] = {
    "learning_rate": 2.5e-4,
    "gamma": 0.98,
    "buffer_size": N_STEPS,
    "learning_starts": 1600,
    "batch_size": 32,
    "train_freq": 1,
    "gradient_steps": 2,
    "n_steps": 10,
    "target_update_interval": 8,
    "double_q": False,
    "exploration_fraction": 0.04,
    "exploration_final_eps": 0.01,
    "per_mode": "uniform",
    "td_loss": "huber",
    "max_grad_norm": 10,
    "augment": True,
    "layer_norm": True,
    "weight_averaging": 2000,
    "policy_kwargs": {
        "features_extractor_class": NatureConvolutions,
        "net_arch": [256],
        "dueling_streams": False,
        "optimizer_kwargs": {"eps": 1.5e-4},
    },
}


def train_and_evaluate(model: DoubleDuelingPERDQN, game: str, n_steps: int) -> dict[str, Any]:
    with th.cuda.stream(th.cuda.Stream()) if model.device.type == "cuda" else nullcontext():
        start = time.perf_counter()
        model.learn(n_steps)
        seconds = time.perf_counter() - start
        env = make_atari_vec_env(game, n_envs=10, seed=model.seed + 1000, training=False)
        score, _ = evaluate_policy(model, env, N_GAMES)
    return {"score": float(score), "seconds": round(seconds), "device": model.device.type}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=list(PUBLISHED), choices=PUBLISHED)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--bfloat16", action="store_true", help="mixed_precision, if the processor has it")
    parser.add_argument("--steps", type=int, default=N_STEPS, help="fewer, to try the script")
    parser.add_argument("--folder", type=Path, default=Path("runs/atari_100k"))
    arguments = parser.parse_args()
    th.set_num_threads(1)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    precision = "bfloat16" if arguments.bfloat16 else "float32"
    paths = {
        (game, seed): arguments.folder / f"{game}-{seed}-{arguments.steps}-{precision}.json"
        for seed in arguments.seeds
        for game in arguments.games
    }

    def run(game: str, model: DoubleDuelingPERDQN) -> None:
        result = train_and_evaluate(model, game, arguments.steps)
        paths[game, model.seed].write_text(json.dumps(result))
        print(game, model.seed, result, flush=True)

    # The first weights come from torch's global generator, so the models are built one after another.
    settings = SETTINGS | {"mixed_precision": arguments.bfloat16}
    models = [
        (game, DoubleDuelingPERDQN("CnnPolicy", make_atari_vec_env(game, N_ENVS, seed=seed), seed=seed, **settings))
        for (game, seed), path in paths.items()
        if not path.exists()
    ]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for future in [pool.submit(run, *models.pop(0)) for _ in range(len(models))]:
            future.result()

    print("\n| game | random | DrQ(ε) | ours, by seed | share of its gain |\n|---|---|---|---|---|")
    shares = []
    for game in arguments.games:
        ours = [json.loads(paths[game, seed].read_text())["score"] for seed in arguments.seeds]
        random, paper = PUBLISHED[game]
        shares.append((np.mean(ours) - random) / (paper - random))
        print(f"| {game} | {random} | {paper} | {', '.join(f'{score:.0f}' for score in ours)} | {shares[-1]:.0%} |")
    print(f"| mean | | | | {np.mean(shares):.0%} |")


if __name__ == "__main__":
    main()
