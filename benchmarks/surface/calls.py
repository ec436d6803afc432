"""The cases other than ``learn()``. A time is for one call."""

import io
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ale_py  # noqa: F401  (registers the games)
import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.surface.case import PAIRS, SWITCHES_OFF, Case, fill, with_stock_sizes
from sb3_ext import QRTD, DoubleDuelingPERDQN

Timed = Callable[[], object]
SCRATCH = tempfile.TemporaryDirectory()
PATH = Path(SCRATCH.name) / "file"


def python(*arguments: str) -> Timed:
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def importing(ours: bool) -> Timed:
    return python("-c", "from sb3_ext import *" if ours else "from sb3_contrib import *")


def command(ours: bool) -> Timed:
    program = ["sb3_ext", "train", "--algo", "per_dqn"] if ours else ["rl_zoo3.train", "--algo", "dqn"]
    return python("-m", *program, "--env", "Acrobot-v1", "-n", "1", "-f", SCRATCH.name)


def agent(pair: str, ours: bool, images: bool = False, **settings: Any) -> Any:
    cls = PAIRS[pair][not ours]
    if ours and pair == "switches off":
        settings |= SWITCHES_OFF
    if images:
        env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), 4)
        return cls("CnnPolicy", env, seed=0, **{"buffer_size": 1000} | settings)
    return cls("MlpPolicy", gym.make("Acrobot-v1"), seed=0, **with_stock_sizes(pair, ours, settings))


def constructing(pair: str, ours: bool) -> Timed:
    return partial(agent, pair, ours)


def observations(model: Any, n: int) -> np.ndarray:
    model.observation_space.seed(0)
    batch = np.array([model.observation_space.sample() for _ in range(n)])
    return batch if n > 1 else batch[0]


def predicting(pair: str, n: int, images: bool, ours: bool) -> Timed:
    model = agent(pair, ours, images)
    return partial(model.predict, observations(model, n), deterministic=True)


def stock_outputs(model: Any, obs: np.ndarray) -> np.ndarray:
    """What SB3's documentation tells users to do for Q-values."""
    with th.no_grad():
        tensor = model.policy.obs_to_tensor(obs)[0]
        return (model.quantile_net(tensor).mean(dim=1) if isinstance(model, QRDQN) else model.q_net(tensor)).numpy()


def valuing(pair: str, n: int, ours: bool) -> Timed:
    model = agent(pair, ours)
    return partial(model.q_values if ours else partial(stock_outputs, model), observations(model, n))


def qrtd_valuing(n: int, ours: bool) -> Timed:
    model = agent("per_qrdqn", ours=False, policy_kwargs={"n_quantiles": 32})
    obs = observations(model, n)
    if ours:
        return partial(QRTD("MlpPolicy", "Acrobot-v1", agent=model, policy_kwargs={"n_quantiles": 32}).value, obs)
    return partial(stock_outputs, model, obs)


def evaluating(pair: str, ours: bool) -> Timed:
    # No episode can end sooner, so both sides take the same number of steps.
    env = make_vec_env(lambda: gym.make("Acrobot-v1", max_episode_steps=40), seed=0)
    return partial(evaluate_policy, agent(pair, ours), env, 5)


def trained(pair: str, ours: bool, images: bool) -> Any:
    settings = {} if pair == "reinforce" else {"learning_starts": 10}
    return agent(pair, ours, images, **settings).learn(20)


def saving(pair: str, images: bool, ours: bool) -> Timed:
    return partial(trained(pair, ours, images).save, f"{PATH}{ours}.zip")


def saving_to_memory(pair: str, ours: bool) -> Timed:
    """Ours waits until a file is on the disk, and stock does not. Here neither waits."""
    model = trained(pair, ours, images=False)
    return lambda: model.save(io.BytesIO())


def loading(pair: str, images: bool, ours: bool) -> Timed:
    saving(pair, images, ours)()
    return partial(PAIRS[pair][not ours].load, f"{PATH}{ours}.zip")


def with_buffer(size: int, kind: str, ours: bool) -> DQN | DoubleDuelingPERDQN:
    n_steps = 1000 if kind == "Atari" else 10
    model = agent("per_dqn", ours, kind == "Atari", buffer_size=size, learning_starts=n_steps).learn(n_steps)
    if kind == "full":
        fill(model.replay_buffer)
        model.replay_buffer.sample(1)
    return model


def saving_buffer(size: int, kind: str, ours: bool) -> Timed:
    return partial(with_buffer(size, kind, ours).save_replay_buffer, f"{PATH}{ours}.pkl")


def loading_buffer(size: int, kind: str, ours: bool) -> Timed:
    model = with_buffer(size, kind, ours)
    model.save_replay_buffer(f"{PATH}{ours}.pkl")
    return partial(model.load_replay_buffer, f"{PATH}{ours}.pkl")


def for_pairs(name: str, build: Callable[..., Timed], *arguments: Any, pairs: Any = PAIRS) -> list[Case]:
    return [Case(f"{name}, {pair}", PAIRS[pair][2], partial(build, pair, *arguments)) for pair in pairs]


Q_LEARNING = ("switches off", "per_dqn", "rainbow", "per_qrdqn")
BUFFERS = {"10k, full": (10_000, "full"), "1M, full": (10**6, "full"), "1M, almost empty": (10**6, "almost empty")}
BUFFERS["1k Atari steps"] = (1000, "Atari")
CASES = [
    Case("import", "sb3_contrib", importing, warm_ups=1),
    Case("`train` for one step", "rl_zoo3's DQN", command, warm_ups=1),
    *for_pairs("construction", constructing),
    *for_pairs("predict 1", predicting, 1, False),
    *for_pairs("predict 1024", predicting, 1024, False),
    *for_pairs("predict 1 image", predicting, 1, True, pairs=["per_dqn"]),
    *for_pairs("predict 64 images", predicting, 64, True, pairs=["per_dqn"]),
    *for_pairs("q_values 1", valuing, 1, pairs=Q_LEARNING),
    *for_pairs("q_values 1024", valuing, 1024, pairs=Q_LEARNING),
    *(Case(f"value {n}, QRTD", "QRDQN", partial(qrtd_valuing, n)) for n in (1, 1024)),
    *for_pairs("evaluate_policy", evaluating),
    *for_pairs("save", saving, False),
    *for_pairs("save to memory", saving_to_memory, pairs=["switches off"]),
    *for_pairs("save CNN", saving, True, pairs=["per_dqn"]),
    *for_pairs("load", loading, False),
    *for_pairs("load CNN", loading, True, pairs=["per_dqn"]),
    *(Case(f"save buffer {name}", "DQN", partial(saving_buffer, *kind)) for name, kind in BUFFERS.items()),
    *(Case(f"load buffer {name}", "DQN", partial(loading_buffer, *kind)) for name, kind in BUFFERS.items()),
]
