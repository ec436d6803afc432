"""Action masks on Taxi, and hindsight replay on SB3's BitFlippingEnv with 8 bits.

python benchmarks/masks_and_her.py
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor

from sb3_ext import DoubleDuelingPERDQN

TAXI_STEPS = 60_000


def taxi() -> Monitor:
    def allowed(env: Any) -> np.ndarray:
        return env.unwrapped.action_mask(env.unwrapped.s)

    return Monitor(ActionMasker(gym.make("Taxi-v4"), allowed))


def learn_taxi(seed: int, masked: bool) -> str:
    """When the last 100 training episodes first average above 0, and the final model's score."""
    env = taxi()
    model = DoubleDuelingPERDQN("MlpPolicy", env, seed=seed).learn(TAXI_STEPS, use_masking=masked)
    above = np.flatnonzero(np.convolve(env.get_episode_rewards(), np.ones(100), "valid") > 0)
    step = f"{np.cumsum(env.get_episode_lengths())[above[0] + 99] / 1000:.0f}k" if len(above) else "never"
    return f"{step} ({evaluate_policy(model, env, 100, use_masking=masked)[0]:.1f})"


def learn_bits(seed: int) -> str:
    env = Monitor(BitFlippingEnv(8, max_steps=8))
    model = DoubleDuelingPERDQN(
        "MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, buffer_size=20_000, seed=seed
    )
    successes: list[bool] = []

    def note(variables: dict[str, Any], _: Any) -> None:
        if variables["done"]:
            successes.append(variables["info"]["is_success"])

    evaluate_policy(model.learn(10_000), env, 200, callback=note, use_masking=False)
    return f"{np.mean(successes):.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    seeds = parser.parse_args().seeds
    th.set_num_threads(1)
    print("HER, 10k steps, success:", *(learn_bits(seed) for seed in seeds), flush=True)
    for masked in (True, False):
        print(
            f"Taxi, masked={masked}, solved at (final score):",
            *(learn_taxi(seed, masked) for seed in seeds),
            flush=True,
        )
