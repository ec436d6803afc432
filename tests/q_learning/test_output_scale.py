import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from tests.agents import STEADY, At, assert_same_weights, small

OBS = np.ones(1, np.float32)


class Prizes(gym.Env):
    """One step, which pays ``unit`` times 1, 3 or 2."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, unit=1e6):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        return OBS, {}

    def step(self, action):
        return OBS, self.unit * (1, 3, 2)[action], True, False, {}


@pytest.mark.parametrize("agent", [DoubleDuelingPERDQN, PrioritizedQRDQN])
def test_the_default_learning_rate_reaches_returns_of_millions(agent):
    model = agent("MlpPolicy", Prizes(), seed=0, device="cpu", learning_starts=50, train_freq=1, batch_size=16)
    np.testing.assert_allclose(model.learn(700).q_values(OBS), [1e6, 3e6, 2e6], rtol=0.03)


def test_rewards_that_grow_late_raise_the_scale_without_changing_any_value():
    env = Prizes(unit=1)
    model = small(RainbowDQN, env, head="scalar").learn(100, At(60, lambda _: setattr(env, "unit", 1e5)))
    assert model.q_net.head.scale == model.q_net_target.head.scale > 100
    before = model.q_values(OBS)
    model.q_net.grow_scale(1e7)
    np.testing.assert_allclose(model.q_values(OBS), before, rtol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: small(DoubleDuelingPERDQN, Prizes(unit=500)),
        lambda: small(DoubleDuelingPERDQN, Prizes(), learning_rate=1e-3),
        lambda: small(DoubleDuelingPERDQN, VecNormalize(make_vec_env(Prizes))),
        lambda: small(RainbowDQN, Prizes()),
    ],
    ids=["ordinary rewards", "a given learning rate", "normalised rewards", "a support that moves"],
)
def test_otherwise_the_weights_keep_sb3s_meaning(build):
    assert not [name for name in build().learn(60).policy.state_dict() if "scale" in name]


def test_the_scale_goes_wherever_the_weights_go(tmp_path):
    scaled, plain = (small(DoubleDuelingPERDQN, Prizes(unit)).learn(60) for unit in (1e6, 1))
    scaled.save(tmp_path / "model")
    scaled.policy.save(tmp_path / "policy")
    expected = scaled.q_values(OBS)
    np.testing.assert_array_equal(DoubleDuelingPERDQN.load(tmp_path / "model", device="cpu").q_values(OBS), expected)
    policy = type(scaled.policy).load(tmp_path / "policy", "cpu")
    np.testing.assert_array_equal(policy.q_net(policy.obs_to_tensor(OBS)[0]).detach()[0], expected)
    scaled.set_parameters(plain.get_parameters())
    np.testing.assert_array_equal(scaled.q_values(OBS), plain.q_values(OBS))


def test_a_run_whose_scale_grows_resumes_exactly_and_agrees_across_paths(tmp_path, traced_not_compiled):
    def start(accelerate, stop=None):
        env = Prizes(unit=1)
        callbacks = [At(40, lambda _: setattr(env, "unit", 1e4)), At(stop)]
        return small(DoubleDuelingPERDQN, env, accelerate=accelerate, policy_kwargs=STEADY).learn(100, callbacks)

    whole, cut = start("never"), start("never", stop=42)
    cut.save(tmp_path / "model")
    cut.save_replay_buffer(tmp_path / "buffer")
    resumed = DoubleDuelingPERDQN.load(tmp_path / "model", cut.env, "cpu", force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert whole.q_net.head.is_scaled
    assert_same_weights(resumed.resume(), whole)
    assert_same_weights(start("always"), whole, atol=1e-4)


def test_the_target_network_follows_a_scale_that_was_loaded_into_the_online_one_alone():
    model = small(DoubleDuelingPERDQN, Prizes(unit=1), learning_starts=100)
    model.q_net.load_state_dict(small(DoubleDuelingPERDQN, Prizes()).learn(60).q_net.state_dict())
    obs = model.learn(40).policy.obs_to_tensor(OBS)[0]
    assert model.q_net_target(obs).tolist() == model.q_net(obs).tolist()
