"""Train Rainbow on CartPole until it balances, then save the model and its learning curve.

python examples/demo.py
"""

import argparse
from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import RainbowDQN
from sb3_ext.plots import plot_learning_curves

ENV = "CartPole-v1"
BUDGET, LONGEST_EPISODE = 50_000, 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("runs/demo"))
    arguments = parser.parse_args()

    model = RainbowDQN("MlpPolicy", ENV, seed=arguments.seed).learn(BUDGET, progress_bar=True)
    score, _ = evaluate_policy(model, make_vec_env(ENV, n_envs=10, seed=arguments.seed + 1), 20)
    print(f"It balances for {score:.0f} of {LONGEST_EPISODE} steps, on average over 20 new episodes.")

    model.save(arguments.folder / "model")
    axes = plot_learning_curves(model.get_env(), window=5)
    axes.set_title(f"RainbowDQN on {ENV}, while exploring")
    axes.figure.savefig(arguments.folder / "learning_curve.png", dpi=120)
    print(f"Saved {arguments.folder / 'model.zip'} and {arguments.folder / 'learning_curve.png'}")


if __name__ == "__main__":
    main()
