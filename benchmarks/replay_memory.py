"""The resident memory of a replay of a million Atari steps, filled through ``learn()`` with no updates.

python benchmarks/replay_memory.py

It then saves the buffer and reports the peak. Linux only; it needs 8 GiB of memory and as much disk.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import psutil

from sb3_ext import RainbowDQN
from sb3_ext.atari import make_atari_vec_env


def resident() -> float:
    return psutil.Process().memory_info().rss / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Breakout", help="a random agent's games of Breakout are among the shortest")
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()

    env = make_atari_vec_env(arguments.game, n_envs=16, seed=0)
    model = RainbowDQN("CnnPolicy", env, buffer_size=arguments.steps, learning_starts=arguments.steps, device="cpu")
    before = resident()
    model.learn(arguments.steps)
    model.replay_buffer.sample(32)
    print(f"replay: {resident() - before:.2f} GiB; the whole process: {resident():.2f} GiB")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path = Path(folder, "buffer.pkl")
        model.save_replay_buffer(path)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"file: {path.stat().st_size / 2**30:.2f} GiB; the process's peak, saving included: {peak:.2f} GiB")


if __name__ == "__main__":
    main()
