"""What the defaults promise on a task that they were not tuned for."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.policy_gradient import REINFORCE, LinearSoftmaxPolicy, SoftmaxPolicy
from sb3_ext.policy_gradient.units import ReturnScale
from tests.policy_gradient.envs import AnySpaces, Bandit, Calls, Counter, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STATES = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32) / 10


def probabilities(model, obs, *masks):
    return model.policy.get_distribution(th.as_tensor(obs), *masks).distribution.probs.detach().numpy()


def cartpole_policy(scale=1.0, shift=0.0, unit=1.0, **settings):
    def convert(obs):
        return (obs * np.array(scale) + shift).astype(np.float32)

    env = TransformObservation(gym.make("CartPole-v1"), convert, spaces.Box(-np.inf, np.inf, (4,)))
    model = REINFORCE("MlpPolicy", TransformReward(env, lambda r: r * unit), n_episodes=2, seed=0, **settings)
    return probabilities(model.learn(200), convert(STATES))


@pytest.mark.parametrize(
    "settings", [{}, {"learning_rate": 1e-2, "ent_coef": 0.1}, {"normalize_advantage": True}], ids=str
)
def test_any_units_give_the_same_policy(settings):
    plain = cartpole_policy(**settings)
    assert plain[:, 0].std() > 0.02
    for units in ({"scale": [1000, 1e-4, 57.3, 57.3], "shift": [2400, 0, 90, 0], "unit": 1e6}, {"unit": 1e-6}):
        np.testing.assert_allclose(cartpole_policy(**units, **settings), plain, atol=2e-3)


def test_the_gradient_is_that_of_the_policy_that_acted_from_the_first_rollout_on():
    model, acted, errors = REINFORCE("MlpPolicy", Counter(5), n_episodes=1, baseline="none", seed=0), [], []

    def compare(*_):
        errors.append(np.abs(probabilities(model, model.rollout_buffer.observations) - acted[-5:]).max())

    model.policy.optimizer.register_step_pre_hook(compare)
    model.learn(20, Calls(lambda _: acted.append(probabilities(model, model._last_obs)[0])))
    assert len(errors) == 4 and max(errors) < 1e-6 < np.ptp(np.array(acted[5:10])[:, 0])


def test_a_feature_that_varies_only_between_rollouts_is_read():
    env = TransformObservation(Bandit(), lambda obs: obs * 1000 * np.random.rand(), spaces.Box(0, 1000, (1,)))
    normalizer = REINFORCE("MlpPolicy", env, n_episodes=1, baseline="none", seed=0).learn(60).policy.normalizer
    assert normalizer(th.tensor([[211.0], [789.0]])).ravel().tolist() == pytest.approx([-1, 1], abs=0.3)


def test_the_statistics_go_with_the_weights_to_and_from_a_stock_algorithm():
    model, stock = REINFORCE("MlpPolicy", "CartPole-v1", seed=0).learn(100), A2C(SoftmaxPolicy, "CartPole-v1")
    raw = stock.policy.state_dict()
    raw, expected = {name: tensor.clone() for name, tensor in raw.items()}, probabilities(stock, STATES)
    stock.set_parameters(model.get_parameters())
    np.testing.assert_array_equal(probabilities(stock, STATES), probabilities(model, STATES))
    model.policy.load_state_dict(raw)
    model.learning_rate = 0.0
    np.testing.assert_array_equal(probabilities(model.learn(1), STATES), expected)


def test_weights_that_were_set_for_raw_observations_keep_their_meaning():
    def make(**settings):
        model = REINFORCE("MlpPolicy", "CartPole-v1", 0.0, policy_kwargs={"net_arch": []}, seed=0, **settings)
        model.policy.action_net.weight.data[1] = 1.0
        return model

    np.testing.assert_allclose(probabilities(make().learn(50), STATES)[:, 1], 1 / (1 + np.exp(-STATES.sum(1))), 1e-5)
    with pytest.raises(ValueError, match="set for raw observations"):
        make(normalize_observations=True).learn(1)
    with pytest.raises(ValueError, match=r"normalize_observations .* ActorCriticPolicy"):
        REINFORCE(ActorCriticPolicy, Bandit(), normalize_observations=True)


def test_a_rollout_does_not_set_its_own_scale():
    def scale_for(last):
        scale = ReturnScale()
        scale.next(np.array([2.0, -2, 2, -2]), 2)
        return scale.next(np.array(last), 2)

    assert scale_for([0.0, 1]) == scale_for([15.0, 1, 1, 1, 1, 1]) == (2, 2)


class Lottery(Bandit):
    """The first arm pays 1. The second pays 400 once in 100, which is less than once in a rollout."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 400.0 * (action == 1 and self.np_random.random() < 0.01), *rest


def test_it_finds_the_arm_that_rarely_pays_a_lot():
    def share(**settings):
        envs = make_vec_env(Lottery, 20)
        for index, env in enumerate(envs.envs):
            env.unwrapped.np_random = np.random.default_rng(100 + index)
        model = REINFORCE("MlpPolicy", envs, n_episodes=40, baseline="none", seed=1, **settings).learn(12_000)
        return probabilities(model, np.ones((1, 1), np.float32))[0, 1]

    assert share(max_grad_norm=0.5, normalize_returns=False) < 0.3 < 0.7 < share()


def test_short_calls_with_a_reload_between_them_make_the_run_of_one_long_call():
    def make():
        return REINFORCE("MlpPolicy", AnySpaces(), n_episodes=3, seed=0)

    model = make()
    for _ in range(4):
        model.learn(20, reset_num_timesteps=False).save(file := io.BytesIO())
        model = REINFORCE.load(file, model.env, force_reset=False)
    np.testing.assert_array_equal(weights(model), weights(make().learn(model.num_timesteps)))


def test_the_default_rate_falls_with_the_updates_even_across_resets():
    model = REINFORCE("MlpPolicy", Bandit(), n_episodes=1, baseline="none")
    for _ in range(4):
        model.learn(19)
    assert model.logger.name_to_value["train/learning_rate"] == pytest.approx(3e-3 / 2)


def test_a_linear_policy_takes_larger_steps_than_its_baseline():
    policy_kwargs = {"features": lambda obs: th.stack([-obs, obs], dim=1)}
    model = REINFORCE(LinearSoftmaxPolicy, "CartPole-v1", vf_steps=1, policy_kwargs=policy_kwargs, seed=0).learn(1)
    # Adam's first step is the rate itself.
    assert model.policy.theta.abs().tolist() == pytest.approx([0.2] * 4, rel=0.01)
    assert model.policy.value_net.bias.abs().item() == pytest.approx(3e-3, rel=0.01)


@pytest.mark.parametrize(
    "given",
    [
        {"learning_rate": 1e-3},
        {"normalize_returns": False},
        {"normalize_observations": False},
        {"max_grad_norm": 0.5},
        {"policy_kwargs": {"net_arch": [64, 64]}},
    ],
    ids=str,
)
def test_one_argument_moves_no_other(given):
    plain, changed = (REINFORCE("MlpPolicy", AnySpaces(), **settings).config for settings in ({}, given))
    assert changed.differences(plain) == list(given)


class Doors(gym.Env):
    """Of six doors, the one with the room's number pays and the next is open too. The rest are forbidden."""

    observation_space = action_space = spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = int(self.np_random.integers(6))
        return self.room, {"action_mask": np.roll(np.array([1, 1, 0, 0, 0, 0], np.int8), self.room)}

    def step(self, action):
        assert (action - self.room) % 6 < 2, "a forbidden action"
        return self.room, float(action == self.room), True, False, {}


def test_masks_in_info_are_obeyed_and_learned_without_changing_the_masked_policy(monkeypatch):
    def run():
        return REINFORCE("MlpPolicy", Doors(), n_episodes=30, seed=0).learn(450)

    model, rooms = run(), np.arange(6).repeat(20)
    model.save(file := io.BytesIO())
    model = REINFORCE.load(file)
    assert ((model.predict(rooms)[0] - rooms) % 6 < 2).all()
    np.testing.assert_array_equal(model.predict(rooms, deterministic=True)[0], rooms)
    monkeypatch.setattr(SoftmaxPolicy, "add_mask_model", lambda _: None)
    np.testing.assert_array_equal(weights(run()), weights(model))


def test_the_predicted_return_is_logged_against_the_realised_one():
    model = REINFORCE("MlpPolicy", Counter(2), n_episodes=4, gamma=0.5, seed=0).learn(300)
    figures = model._diagnostics.report(range(2))
    assert figures["diagnostics/realised_return"] == 2
    assert figures["diagnostics/predicted_return"] == pytest.approx(2, rel=0.05)
