"""Whatever stock DQN or A2C trains on, ours train on, and store what really happened."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_ext import QRTD, REINFORCE, DoubleDuelingPERDQN, RainbowDQN
from tests.agents import AGENTS, At, has_changed, small, weights
from tests.envs import Counter, Noise, assert_only_true_counter_windows


def build(algorithm, env, policy="MlpPolicy"):
    if algorithm is QRTD:
        return QRTD(policy, env, lambda obs: int(env.action_space.start), learning_starts=20, device="cpu")
    if algorithm in (REINFORCE, A2C):
        return algorithm(policy, env, device="cpu", **{"n_episodes": 2} if algorithm is REINFORCE else {})
    return small(algorithm, env, policy)


def assert_trains(algorithm, env, **kwargs):
    model = build(algorithm, env)
    before = weights(model)
    assert has_changed(model.learn(60, **kwargs).learn(30, reset_num_timesteps=False, **kwargs), before)


every_algorithm = pytest.mark.parametrize("algorithm", [*AGENTS, QRTD, REINFORCE])


class Least(VecEnv):
    """Two ``Counter``s that write to the same arrays at every step, and answer no questions."""

    def __init__(self, stub):
        # As in SuperSuit, ``VecEnv.__init__`` is not called.
        self.num_envs, self.observation_space, self.action_space = 2, Counter.observation_space, spaces.Discrete(3)
        self.render_mode, self.stub = None, stub
        self.obs, self.rewards, self.dones = np.zeros((2, 2), np.float32), np.ones(2), np.zeros(2, np.uint8)

    def reset(self):
        self.obs[:] = [[self.obs.max() + 2, 0], [self.obs.max() + 1002, 0]]
        return self.obs

    def step_async(self, actions):
        actions[:] = 0

    def step_wait(self):
        self.obs[:, 1] += 1
        self.dones[:] = self.obs[:, 1] == 7
        infos = [{}, {}]
        if self.dones.any():
            infos = [{"terminal_observation": obs.copy(), "TimeLimit.truncated": obs[0] % 2 == 1} for obs in self.obs]
            self.obs[:] = self.obs * [1, 0] + [1, 0]
        return self.obs, self.rewards, self.dones, infos

    def get_attr(self, *args, **kwargs):
        return self.stub()

    def seed(self, seed=None):
        pass

    def close(self):
        pass

    set_attr = env_method = env_is_wrapped = get_attr


def unimplemented():
    raise NotImplementedError


@pytest.mark.parametrize("algorithm", [DQN, A2C, *AGENTS, QRTD, REINFORCE])
@pytest.mark.parametrize("stub", [unimplemented, lambda: None, list, lambda: [None, None]])
def test_the_least_vec_env(algorithm, stub):
    assert_trains(algorithm, Least(stub))


def test_a_vec_env_that_reuses_its_arrays_has_its_true_steps_stored():
    buffer = small(RainbowDQN, Least(list), gamma=1).learn(100).replay_buffer
    assert_only_true_counter_windows(buffer)
    assert buffer.actions.any()
    stored = REINFORCE("MlpPolicy", Least(list), n_episodes=2).learn(1).rollout_buffer.observations
    assert stored[:, 1].tolist() == [*range(7)] * 2


@pytest.mark.parametrize("use_masking", [None, False])
@every_algorithm
def test_pettingzoo_through_supersuit(algorithm, use_masking):
    import supersuit
    from pettingzoo.classic import rps_v2

    games = supersuit.pettingzoo_env_to_vec_env_v1(rps_v2.parallel_env(max_cycles=5))
    env = supersuit.concat_vec_envs_v1(games, 2, base_class="stable_baselines3")
    model = build(algorithm, env) if algorithm in (QRTD, REINFORCE) else small(algorithm, env, seed=None)
    before = weights(model)
    model.learn(80, use_masking=use_masking).learn(40, reset_num_timesteps=False, use_masking=use_masking)
    assert has_changed(model, before)


class Reusing(Counter):
    """Gives the same array and the same ``info`` every time."""

    def __init__(self):
        super().__init__()
        self.array, self.info = np.zeros(2, np.float32), {}

    def reset(self, **kwargs):
        self.array[:] = super().reset(**kwargs)[0]
        self.info.clear()
        return self.array, self.info

    def step(self, action):
        self.array[:], *outcome, _ = super().step(action)
        return self.array, *outcome, self.info


@pytest.mark.parametrize(
    "wrap", [lambda make: make(), lambda make: DummyVecEnv([make] * 2), lambda make: VecNormalize(DummyVecEnv([make]))]
)
def test_an_env_that_reuses_its_array_keeps_its_final_observation(wrap):
    assert_only_true_counter_windows(small(RainbowDQN, wrap(Reusing), gamma=1).learn(100).replay_buffer)
    finals = REINFORCE("MlpPolicy", Reusing(), n_episodes=2).learn(1).rollout_buffer.final_observations()[1]
    assert finals.tolist() == [[1, 7]]


def test_a_callback_finds_the_env_as_the_user_built_it():
    env = VecNormalize(DummyVecEnv([Counter]))

    def step_a_copy(model):
        for twin in (copy.deepcopy(env.venv), pickle.loads(pickle.dumps(env.venv.envs[0]))):
            twin.step(np.array([0]) if isinstance(twin, VecEnv) else 0)
        assert type(env.venv.envs[0]) is Counter and "step_wait" not in vars(env.venv)

    assert_only_true_counter_windows(small(RainbowDQN, env, gamma=1).learn(40, At(10, step_a_copy)).replay_buffer)


@pytest.mark.parametrize("algorithm", [*AGENTS, REINFORCE])
def test_frames_can_be_stacked_over_vec_normalize(algorithm):
    assert_trains(algorithm, VecMonitor(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 2)), 4)))


def test_the_buffer_then_holds_what_the_agent_saw():
    seen = []
    model = small(RainbowDQN, VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2))
    model.learn(20, lambda *_: seen.append(model._last_obs) or True)
    np.testing.assert_array_equal(model.replay_buffer.observations[:20], seen)


@every_algorithm
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32])
def test_spaces_with_narrow_integers(algorithm, dtype):
    class Strict(gym.Wrapper):
        def step(self, action):
            assert algorithm is QRTD or self.action_space.contains(action)
            return super().step(action)

    for space in (spaces.Discrete(100, dtype=dtype), spaces.MultiDiscrete([100, 100, 100], dtype=dtype)):
        env = Noise(space)
        env.action_space = spaces.Discrete(100, start=20, dtype=dtype)
        assert_trains(algorithm, Strict(env))


def test_tau_0_freezes_the_target_network():
    model = small(DoubleDuelingPERDQN, tau=0)
    before = model.q_net_target.parameters_to_vector()
    np.testing.assert_array_equal(model.learn(100).q_net_target.parameters_to_vector(), before)


def test_a_buffer_can_be_dropped_and_then_loaded_or_started_anew(tmp_path):
    model = small(RainbowDQN).learn(40)
    model.save_replay_buffer(tmp_path / "buffer")
    model.replay_buffer = None
    model.save(tmp_path / "model")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 40
    model.replay_buffer = None
    assert model.learn(32).replay_buffer.size() == 32
