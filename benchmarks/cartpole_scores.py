"""Each Q-learning agent with default arguments on CartPole-v1: the final model's mean return after 50k steps.

python benchmarks/cartpole_scores.py
"""

import argparse

import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    seeds = parser.parse_args().seeds
    th.set_num_threads(1)
    print(f"| agent | seeds {', '.join(map(str, seeds))} |\n|---|---|")
    for agent in (DoubleDuelingPERDQN, RainbowDQN, PrioritizedQRDQN):
        models = (agent("MlpPolicy", "CartPole-v1", seed=seed).learn(50_000) for seed in seeds)
        scores = [evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=1000), 20)[0] for model in models]
        print(f"| `{agent.__name__}` | {', '.join(f'{score:.0f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
