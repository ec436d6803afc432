"""QRTD, with its defaults, against Monte Carlo returns: the 1-Wasserstein distance in % of the range of returns."""

import argparse
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
from stable_baselines3 import PPO

from sb3_ext import QRTD

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from monte_carlo import relative_distance, sample_returns
from qrtd_gridworld import GAMMA, Walker
from toy_envs import WindyGrid

# Long enough to learn something, and short enough for the returns to vary.
PPO_STEPS = 6144
# The gridworld's rewards are multiplied by these in turn, one for each seed.
SCALES = (1e-6, 1.0, 1e6)
TASKS = {"CartPole-v1": 0.99, "Pendulum-v1": 0.95}


def on_gridworld(net_arch: list[int], scale: float, seed: int, steps: int = 10_000) -> float:
    make_env = partial(WindyGrid, scale=scale)
    policy_kwargs = {"net_arch": net_arch}
    model = QRTD(
        "MlpPolicy", make_env(), Walker(seed), gamma=GAMMA, policy_kwargs=policy_kwargs, seed=seed, device="cpu"
    )
    returns = sample_returns(make_env, Walker(seed + 1000), GAMMA, n_episodes=3000, seed=seed)
    return relative_distance(model.learn(steps).quantiles(WindyGrid.origin), returns)


def of_ppo(env_id: str, seed: int, steps: int, n_starts: int = 3) -> list[float]:
    """The distance in each of a few start states that QRTD has not seen."""
    agent = PPO("MlpPolicy", env_id, seed=seed, device="cpu").learn(PPO_STEPS)
    model = QRTD("MlpPolicy", env_id, agent, gamma=TASKS[env_id], seed=seed, device="cpu").learn(steps)
    distances = []
    for start in range(1000 + seed * n_starts, 1000 + (seed + 1) * n_starts):
        returns = sample_returns(partial(gym.make, env_id), agent, TASKS[env_id], n_episodes=500, seed=start)
        distances.append(relative_distance(model.quantiles(gym.make(env_id).reset(seed=start)[0]), returns))
    return distances


def report(name: str, distances: list[float]) -> None:
    print(f"{name:40}", *(f"{100 * distance:4.1f}" for distance in distances), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=30_000, help="QRTD's budget on a Gymnasium task")
    parser.add_argument("--tasks", nargs="+", choices=["gridworld", *TASKS], default=["gridworld", *TASKS])
    args = parser.parse_args()
    seeds = range(args.seeds)
    for task in args.tasks:
        if task == "gridworld":
            for name, net_arch in (("table", []), ("network", [64, 64])):
                report(f"gridworld, {name}", [on_gridworld(net_arch, SCALES[s % len(SCALES)], s) for s in seeds])
        else:
            for seed in seeds:
                report(f"{task}, PPO of seed {seed}", of_ppo(task, seed, args.steps))


if __name__ == "__main__":
    main()
