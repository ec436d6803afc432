import pickle
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_ext import PrioritizedReplayBuffer, RainbowDQN
from sb3_ext.replay import memory
from tests.envs import Noise, image_space

SIDE = 24


class Screens:
    """Stacks of random frames for one env. Some frames repeat, and some steps break the stacking."""

    def __init__(self, rng, depth, shift, end_rate, glitch_rate=0.0):
        self.rng, self.depth, self.shift, self.end_rate, self.glitch_rate = rng, depth, shift, end_rate, glitch_rate
        self.reset()

    def frames(self, n):
        return self.rng.integers(256, size=(n, SIDE, SIDE), dtype=np.uint8)

    def reset(self):
        self.obs = np.concatenate([np.zeros((self.depth - self.shift, SIDE, SIDE), np.uint8), self.frames(self.shift)])

    def step(self):
        obs = self.obs
        new = obs[-self.shift :] if self.rng.random() < self.glitch_rate else self.frames(self.shift)
        self.obs = following = np.concatenate([obs[self.shift :], new])
        if self.rng.random() < self.glitch_rate:
            following[0, 3, 5] ^= 1
        done = self.rng.random() < self.end_rate
        if done:
            self.reset()
        return obs, following, done, done and self.rng.random() < 0.5


def add_step(buffer, envs):
    obs, following, done, timeout = map(np.array, zip(*(env.step() for env in envs), strict=True))
    n = len(envs)
    buffer.add(obs, following, np.zeros(n), np.ones(n), done, [{"TimeLimit.truncated": t} for t in timeout])
    return [[*step] for step in zip(obs, following, done, timeout, strict=True)]


def make(size, depth=4, device="cpu", **kwargs):
    return PrioritizedReplayBuffer(size, image_space(depth, SIDE, SIDE), spaces.Discrete(2), device, gamma=1, **kwargs)


@pytest.mark.parametrize("seed", range(24))
def test_no_interleaving_gives_a_transition_that_the_env_did_not_produce(seed, device):
    rng = np.random.default_rng(seed)
    depth, shift = [(4, 1), (6, 3), (3, 3), (1, 1)][seed % 4]
    n_envs, n_rows, n_steps = int(rng.integers(1, 4)), int(rng.choice([1, 2, 9, 30])), int(rng.choice([1, 3, 7]))
    mode = ["proportional", "rank", "uniform"][seed % 3]
    envs = [Screens(rng, depth, shift, rng.choice([0.02, 0.5, 1.0]), glitch_rate=0.1) for _ in range(n_envs)]
    buffer = make(n_rows * n_envs, depth, device, n_envs=n_envs, n_steps=n_steps, mode=mode)
    history = []
    for operation in rng.choice(
        ["add", "sample", "reset env", "reload", "clear"], 200, p=[0.66, 0.2, 0.07, 0.06, 0.01]
    ):
        if operation == "add":
            history.append(add_step(buffer, envs))
        elif operation == "reset env":
            buffer.truncate_last_trajectory()
            for env, step in zip(envs, history[-1] if history else [[0, 0, True]] * n_envs, strict=True):
                env.reset()
                step[2:] = step[2:] if step[2] else [True, True]
        elif operation == "reload":
            buffer = pickle.loads(pickle.dumps(buffer, pickle.HIGHEST_PROTOCOL))
        elif operation == "clear":
            buffer.reset()
            history = []
        elif history:
            batch = buffer.sample(16, rng=rng)
            buffer.update_priorities(batch.indices, rng.exponential(size=16))
            for sample, index in enumerate(batch.indices.tolist()):
                row, env = divmod(index, n_envs)
                first = last = len(history) - 1 - (len(history) - 1 - row) % n_rows
                while last - first + 1 < n_steps and last + 1 < len(history) and not history[last][env][2]:
                    last += 1
                _, following, done, timeout = history[last][env]
                np.testing.assert_array_equal(batch.observations[sample].cpu(), history[first][env][0])
                np.testing.assert_array_equal(batch.next_observations[sample].cpu(), following)
                assert (batch.rewards[sample], batch.dones[sample]) == (last - first + 1, done and not timeout)


@pytest.mark.parametrize(("depth", "shift"), [(4, 1), (6, 3), (3, 3)])
def test_each_frame_is_stored_once_however_often_the_buffer_wraps(depth, shift):
    rng = np.random.default_rng(0)
    buffer, envs = make(400, depth, n_envs=2), [Screens(rng, depth, shift, 0.01) for _ in range(2)]
    for _ in range(1000):
        add_step(buffer, envs)
    assert len(pickle.dumps(buffer, 5)) < 1.25 * 400 * shift * SIDE**2


def test_sb3s_frame_stack_is_stored_once_and_comes_back_bit_for_bit():
    env = VecFrameStack(make_vec_env(Noise, 2, env_kwargs={"observation_space": image_space(SIDE, SIDE, 1)}), 4)
    given = []

    def note(variables, _):
        following = [
            i.get("terminal_observation", o) for i, o in zip(variables["infos"], variables["new_obs"], strict=True)
        ]
        given.extend(zip(variables["self"]._last_obs.copy(), np.array(following), strict=True))
        return True

    buffer = RainbowDQN("CnnPolicy", env, n_steps=1, learning_starts=1000, seed=0).learn(400, note).replay_buffer
    batch = buffer.sample(300)
    for sample, index in enumerate(batch.indices.tolist()):
        np.testing.assert_array_equal(batch.observations[sample].cpu(), given[index][0])
        np.testing.assert_array_equal(batch.next_observations[sample].cpu(), given[index][1])
    assert len(pickle.dumps(buffer, 5)) < 1.6 * 400 * SIDE**2


def test_a_run_that_cannot_fit_is_refused_at_its_start_with_a_size_that_would(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**30)
    model = RainbowDQN("CnnPolicy", Noise(image_space(3, 84, 84)), buffer_size=10_000_000, device="cpu")
    with pytest.raises(MemoryError, match=r"fill 19\.8 GiB .* buffer_size=45\d\d\d would fit"):
        model.learn(1_000_000)
    assert model.num_timesteps == 1
    assert model.learn(20).replay_buffer.size() == 20


PEAK = """
import pickle, resource, sys
import numpy as np
from gymnasium import spaces
from sb3_ext import PrioritizedReplayBuffer
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
buffer = PrioritizedReplayBuffer(1_000_000, spaces.Box(0, 255, (1, 512, 512), np.uint8), spaces.Discrete(2), "cpu")
start = peak()
screen = lambda step: np.full((1, 1, 512, 512), step % 256, np.uint8)
for step in range(1200):
    buffer.add(screen(step), screen(step + 1), np.zeros(1), np.zeros(1), np.zeros(1), [{}])
with open(sys.argv[1], "wb") as file:
    pickle.dump(buffer, file, 5)
del buffer
with open(sys.argv[1], "rb") as file:
    assert pickle.load(file).size() == 1200
print(peak() - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_saving_and_loading_cost_what_is_filled_and_make_no_second_copy(tmp_path):
    path = tmp_path / "buffer.pkl"
    peak = float(subprocess.run([sys.executable, "-c", PEAK, path], capture_output=True, check=True).stdout)
    assert path.stat().st_size / 2**20 == pytest.approx(300, rel=0.01)
    assert peak < 400


def test_a_containers_memory_limit_counts(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr(memory, "CONTAINER_LIMIT", tmp_path / "memory.max")
    assert memory.free_bytes(memory.HOST) == 0
