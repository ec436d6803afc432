"""Env steps a second under random actions: make_atari_vec_env, bare AtariVectorEnv and SB3's wrappers.

The contenders take turns in short rounds, so that a change in the machine's load reaches all of them.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from sb3_ext.atari import make_atari_vec_env

OURS = "make_atari_vec_env"


def steps_per_second(step: Callable[[np.ndarray], object], actions: np.ndarray) -> float:
    start = time.perf_counter()
    for action in actions:
        step(action)
    return actions.size / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--n-envs", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--steps", type=int, default=1000, help="env steps in a round")
    args = parser.parse_args()

    ours = make_atari_vec_env(args.game, args.n_envs, seed=0)
    make_bare = partial(AtariVectorEnv, ours.get_attr("spec")[0].kwargs["game"], args.n_envs, autoreset_mode="SameStep")
    stock = make_atari_env(f"{args.game}NoFrameskip-v4", args.n_envs, seed=0)
    envs = {
        OURS: ours,
        "bare AtariVectorEnv": make_bare(),
        "bare AtariVectorEnv, pinned": make_bare(thread_affinity_offset=0),
        "SB3's wrappers": VecTransposeImage(VecFrameStack(stock, 4)),
    }
    for env in envs.values():
        env.reset()

    rates: dict[str, list[float]] = {name: [] for name in envs}
    rng = np.random.default_rng(0)
    for _ in range(args.rounds):
        actions = rng.integers(ours.action_space.n, size=(max(args.steps // args.n_envs, 1), args.n_envs))
        for name, env in envs.items():
            rates[name].append(steps_per_second(env.step, actions))

    print(f"{args.game}, {args.n_envs} envs, medians of {args.rounds} rounds")
    for name, env in envs.items():
        ratios = np.divide(rates[OURS], rates[name])
        print(
            f"{name:30} {statistics.median(rates[name]):7.0f} steps/s   "
            f"ours/this {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        )
        env.close()


if __name__ == "__main__":
    main()
