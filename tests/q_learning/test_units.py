"""The units of the observations and the rewards do not matter."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_ext import DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from sb3_ext.distributions.reward_statistics import discounted_returns, reward_statistics
from sb3_ext.nn.normalizer import BoxNormalizer, centre_and_spread
from tests.agents import STEADY, At, assert_same_weights, every_agent, small
from tests.envs import Noise, image_space

OBS = np.ones(1, np.float32)
STATES = np.random.default_rng(0).normal(0, 0.05, (20, 4)).astype(np.float32)


def cartpole(gain=1.0, offset=0.0, reward=1.0):
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda paid: reward * paid)
    space = spaces.Box(-np.inf, np.inf, (4,))
    return gym.wrappers.TransformObservation(env, lambda obs: (obs * gain + offset).astype(np.float32), space)


@pytest.mark.parametrize(
    ("agent", "arguments"),
    [
        (DoubleDuelingPERDQN, {"learning_rate": 1e-3}),
        (DoubleDuelingPERDQN, {"munchausen": True}),
        (RainbowDQN, {}),
        (RainbowDQN, {"head": "implicit"}),
        (PrioritizedQRDQN, {}),
    ],
)
def test_other_units_give_the_same_run(agent, arguments):
    def run(gain=1.0, offset=0.0, reward=1.0):
        model = small(agent, cartpole(gain, offset, reward), policy_kwargs=STEADY, **arguments).learn(160)
        return model.replay_buffer.actions.copy(), model.q_values(STATES * gain + offset) / reward

    actions, values = run()
    for units in (
        {"reward": 1e-6},
        {"reward": 1e6, "gain": np.array([1e3, 1e3, 57.3, 1e-4]), "offset": [2400, 0, 90, 0]},
    ):
        other_actions, other_values = run(**units)
        np.testing.assert_array_equal(other_actions, actions)
        np.testing.assert_allclose(other_values, values, atol=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_high", [1, 50, 70])
def test_the_two_ends_of_float32s_range_stay_finite_and_distinct(n_high):
    samples = th.where(th.arange(100) < n_high, 3.4e38, -3.4e38).unsqueeze(1)
    normalizer = BoxNormalizer(spaces.Box(-np.inf, np.inf, (1,)))
    normalizer.fit(samples, share=1)
    inputs = normalizer(samples)
    assert inputs.isfinite().all() and inputs[0] > inputs[-1]


def test_centre_and_spread_are_safe_for_constant_rare_and_wild_features():
    samples = th.randn(2000, 4, generator=th.Generator().manual_seed(0))
    samples[:, 0], samples[:, 1], samples[0, 1], samples[0, 2] = 7, 0, 1, 1e9
    centre, spread = centre_and_spread(samples)
    assert centre.tolist() == pytest.approx([7, 0, 0, 0], abs=0.06)
    assert spread.tolist() == pytest.approx([0, 1, 1, 1], abs=0.07)

    normalizer = BoxNormalizer(spaces.Box(-np.inf, np.inf, (4,)))
    normalizer.fit(samples, share=1)
    inputs = normalizer(th.tensor([[8.0, 1, 1e30, 0]]))[0]
    assert inputs.tolist() == pytest.approx([0, 1, 13.8, 0], abs=0.06)
    far = normalizer(th.tensor([[7, 0, size, 0.0] for size in (-300, -100, 100, 300)]))[:, 2]
    assert far.tolist() == pytest.approx([-8, -6.9, 6.9, 8], abs=0.1)


def test_small_codes_in_a_byte_image_reach_the_network_at_full_size():
    env = gym.wrappers.TransformObservation(Noise(image_space(7, 7, 3)), lambda obs: obs % 11, None)
    network = small(DoubleDuelingPERDQN, env, "CnnPolicy").learn(60).q_net
    inputs = network.normalizer(network.preprocess(th.randint(11, (100, 3, 7, 7))))
    assert inputs.std().item() == pytest.approx(1, abs=0.2)


def test_an_encoder_of_the_users_gets_the_values_as_they_are_unless_it_asks():
    class Lookup(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.table = th.nn.Embedding(10, 4)

        def forward(self, obs):
            return self.table(obs[:, 0].long())

    env, own = Noise(spaces.Box(0, 9, (1,), np.int64)), {"features_extractor_class": Lookup}
    assert len(np.unique(small(RainbowDQN, env, policy_kwargs=own).learn(60).q_values(np.arange(10)[:, None]))) == 30
    assert small(RainbowDQN, env, policy_kwargs=own, normalize_observations=True).q_net.normalizer is not None


def test_reward_statistics_of_worked_values():
    assert discounted_returns(np.array([1.0, 2, 3]), np.full(3, 0.5)).tolist() == [2.75, 3.5, 3]
    rewards, ends = np.array([1.0, -1, 1, 1e6]), np.array([False, True, False, True])
    assert reward_statistics(0 * rewards, ends, 0.5) is None
    found = reward_statistics(rewards, ends, 0.5)
    assert (found.limit, found.lowest_return, found.highest_return) == (10, -1, 10)


class Bandit(gym.Env):
    """One step, whose reward is ``pay(action, step number, rng)``."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, pay):
        self.pay, self.n_steps = pay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return OBS, {}

    def step(self, action):
        self.n_steps += 1
        return OBS, self.pay(action, self.n_steps, self.np_random), True, False, {}


def trained(agent, pay, n_steps, **arguments):
    model = agent("MlpPolicy", Bandit(pay), seed=0, device="cpu", policy_kwargs={"net_arch": [16]}, **arguments)
    return model.learn(n_steps)


@every_agent
def test_one_wild_reward_does_not_swamp_the_others(agent):
    model = trained(agent, lambda action, step, _: 1e6 if step == 300 else float(action), 1800)
    assert model.q_values(OBS).tolist() == pytest.approx([0, 1], abs=0.15)


@pytest.mark.parametrize(
    ("agent", "head"),
    [(DoubleDuelingPERDQN, {}), (RainbowDQN, {}), (PrioritizedQRDQN, {}), (RainbowDQN, {"head": "implicit"})],
)
def test_a_rare_large_loss_counts_in_every_head(agent, head):
    def pay(action, step, rng):
        pulls.append(action)
        return 0.0 if action == 0 else -500.0 if sum(pulls) % 100 == 50 else 1.0

    pulls = []
    model = trained(agent, pay, 3000, exploration_final_eps=1, exploration_hold=1, **head)
    assert model.predict(OBS, deterministic=True)[0] == 0
    assert model.q_values(OBS)[1] == pytest.approx(-4, abs=2.5)


def test_the_units_go_wherever_the_weights_go(tmp_path):
    large, plain = (small(DoubleDuelingPERDQN, cartpole(100, 5, reward)).learn(60) for reward in (1e6, 1))
    large.save(tmp_path / "model")
    large.policy.save(tmp_path / "policy")
    expected = large.q_values(STATES)
    np.testing.assert_array_equal(DoubleDuelingPERDQN.load(tmp_path / "model", device="cpu").q_values(STATES), expected)
    policy = type(large.policy).load(tmp_path / "policy", "cpu")
    np.testing.assert_array_equal(policy.acting_network(th.tensor(STATES)).detach(), expected)
    large.set_parameters(plain.get_parameters())
    np.testing.assert_array_equal(large.q_values(STATES), plain.q_values(STATES))


def test_weights_loaded_into_the_online_network_alone_give_the_answers_and_reach_the_target():
    model, source = small(DoubleDuelingPERDQN, learning_starts=100), small(DoubleDuelingPERDQN, cartpole(reward=1e6))
    model.q_net.load_state_dict(source.learn(60).q_net.state_dict())
    expected = source.q_net(th.tensor(STATES)).detach()
    np.testing.assert_allclose(model.q_values(STATES), expected, rtol=1e-5)
    th.testing.assert_close(model.learn(40).q_net_target(th.tensor(STATES)), expected)


@pytest.mark.parametrize("agent", [DoubleDuelingPERDQN, RainbowDQN])
def test_a_run_whose_units_change_resumes_exactly_and_agrees_across_paths(agent, tmp_path, traced_not_compiled):
    def start(accelerate, stop=None):
        env = Bandit(lambda action, step, _: (1 + action) * (1 if step < 40 else 30))
        return small(agent, env, accelerate=accelerate, train_freq=1, policy_kwargs=STEADY).learn(100, At(stop))

    whole, cut = start("never"), start("never", stop=42)
    assert whole.q_net.head.scale > 10 * cut.q_net.head.scale
    cut.save(tmp_path / "model")
    cut.save_replay_buffer(tmp_path / "buffer")
    resumed = agent.load(tmp_path / "model", cut.env, "cpu", force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert_same_weights(resumed.resume(), whole)
    assert_same_weights(start("always"), whole, atol=1e-4)


def test_a_loaded_model_takes_on_the_larger_rewards_of_a_new_env(tmp_path):
    trained(DoubleDuelingPERDQN, lambda action, *_: 1 + action, 3000).save(tmp_path / "model")
    model = DoubleDuelingPERDQN.load(tmp_path / "model", Bandit(lambda action, *_: 100 + 100 * action), device="cpu")
    assert model.learn(2500).q_values(OBS)[1] == pytest.approx(200, rel=0.05)


def test_the_default_noise_starts_at_noisy_std_and_stays_small():
    def noise_size(model):
        layer, ones = model.q_net.q_net[0], th.ones(16)
        return (layer(th.zeros(4), ones[:4], ones) - layer(th.zeros(4))).abs().mean().item()

    slow, fast = (small(RainbowDQN, train_freq=1, slow_noise=slow) for slow in (None, False))
    assert [noise_size(slow), noise_size(fast)] == pytest.approx([0.01 / 2] * 2, rel=1e-3)
    moved = [abs(noise_size(model.learn(300)) - 0.01 / 2) for model in (slow, fast)]
    assert moved[0] < moved[1] / 5
