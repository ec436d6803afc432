"""Long and rough runs.

python benchmarks/endurance.py steady   # 2M steps: speed and memory along the way
python benchmarks/endurance.py kill     # kill -9 a checkpointed run 20 times, and finish it from each wreck
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import psutil
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import DoubleDuelingPERDQN, RainbowDQN

KILLED_RUN_STEPS = 3000


def steady(n_steps: int = 2_000_000, n_parts: int = 8) -> None:
    model = DoubleDuelingPERDQN(
        "MlpPolicy",
        "CartPole-v1",
        5e-4,
        250_000,
        batch_size=32,
        train_freq=4,
        accelerate="always",
        device="cpu",
        seed=0,
    )
    marks: list[tuple[float, float]] = []

    def mark(*_: object) -> bool:
        if model.num_timesteps % (n_steps // n_parts) == 0:
            marks.append((time.process_time(), psutil.Process().memory_info().rss / 2**20))
            if len(marks) > 1:
                speed = n_steps / n_parts / (marks[-1][0] - marks[-2][0])
                print(f"| {model.num_timesteps:,} | {speed:,.0f} | {marks[-1][1]:.1f} |", flush=True)
        return True

    print("| steps | steps a CPU second | resident MiB |\n|---|---|---|")
    model.learn(n_steps, mark)


def checkpointed_run(folder: Path) -> None:
    """Saves so often that most of its time goes to writing files."""
    model = RainbowDQN("MlpPolicy", "CartPole-v1", learning_starts=50, train_freq=16, device="cpu", seed=0)
    model.learn(KILLED_RUN_STEPS, CheckpointCallback(10, str(folder), save_replay_buffer=True))


def kill(n_kills: int = 20) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sb3_ext", "torch._dynamo"])
    rng = random.Random(0)
    n_in_a_save = 0
    for _ in range(n_kills):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            process = context.Process(target=checkpointed_run, args=(folder,))
            process.start()
            while process.is_alive() and not any(folder.glob("*.pkl")):
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 1))
            process.kill()
            process.join()
            n_in_a_save += any(folder.glob("*.partial"))

            step = max(int(path.stem.split("_")[-2]) for path in folder.glob("*.pkl"))
            RainbowDQN.load(max(folder.glob("*.zip"), key=lambda path: path.stat().st_mtime_ns))
            model = RainbowDQN.load(folder / f"rl_model_{step}_steps", make_vec_env("CartPole-v1"), device="cpu")
            model.load_replay_buffer(folder / f"rl_model_replay_buffer_{step}_steps")
            if process.exitcode != -9 or model.resume().replay_buffer.size() < KILLED_RUN_STEPS:
                raise RuntimeError(f"exit code {process.exitcode}; resumed from {step} to {model.num_timesteps}")
    print(f"{n_kills} kills, {n_in_a_save} of them in the middle of a save: every last checkpoint loaded and finished")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["steady", "kill"])
    th.set_num_threads(1)
    {"steady": steady, "kill": kill}[parser.parse_args().trial]()
