"""The defaults depend on neither the budget nor each other."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext import AS_PUBLISHED, DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from tests.agents import At, assert_same_weights, every_agent, small
from tests.envs import Counter, Noise, image_space
from tests.off_policy.test_own_loop import drive


def cartpole(agent=DoubleDuelingPERDQN, policy="MlpPolicy", **kwargs):
    return agent(policy, "CartPole-v1", seed=0, device="cpu", **kwargs)


@every_agent
def test_one_call_many_calls_and_a_users_loop_give_the_same_weights(agent):
    whole, pieces = cartpole(agent, accelerate="never").learn(600), cartpole(agent, accelerate="never")
    for _ in range(6):
        pieces.learn(100, reset_num_timesteps=False)
    env = gym.make("CartPole-v1")
    looped = agent.from_spaces("MlpPolicy", env.observation_space, env.action_space, seed=0, accelerate="never")
    drive(looped, env, 600)
    assert whole._n_updates > 0
    assert_same_weights(pieces, whole)
    assert_same_weights(looped, whole)


@pytest.mark.filterwarnings("ignore:learn.100. will make no update")
def test_calls_that_reset_the_step_count_warm_up_and_explore_as_one_call_does():
    whole, pieces = cartpole().learn(700), cartpole()
    for _ in range(7):
        pieces.learn(100)
    assert (pieces._n_updates, pieces.exploration_rate) == (whole._n_updates, whole.exploration_rate)


def test_the_default_warm_up_lasts_until_there_is_a_reward():
    env = Counter()
    env.reward = 0.0
    model = DoubleDuelingPERDQN("MlpPolicy", env, seed=0).learn(800)
    assert (model._n_updates, model.exploration_rate) == (0, 1)
    env.reward = 1.0
    assert model.learn(20)._n_updates > 0


def test_a_model_loaded_without_its_buffer_fills_a_new_one_before_it_changes(tmp_path):
    model = cartpole().learn(600)
    model.save(tmp_path / "model")
    loaded = DoubleDuelingPERDQN.load(tmp_path / "model", model.env, "cpu")
    assert loaded.learn(400, reset_num_timesteps=False)._n_updates == model._n_updates
    assert loaded.learn(200)._n_updates > model._n_updates


def plain(config):
    return {name: repr(value) for name, value in config.values.items()}


@every_agent
def test_giving_a_default_its_own_value_changes_nothing(agent):
    default = cartpole(agent)
    # SB3 configs leave out gradient_steps=1, which is also the default here for one env.
    for name in inspect.signature(agent.__init__).parameters.keys() & default.config.values.keys() - {"seed"}:
        assert plain(cartpole(agent, **{name: getattr(default, name)}).config) == plain(default.config), name
    same = cartpole(agent, policy_kwargs={"net_arch": default.policy.net_arch})
    assert_same_weights(same, default)


@every_agent
@pytest.mark.parametrize("name", ["batch_size", "learning_rate", "n_steps", "exploration_final_eps", "gamma"])
def test_one_argument_moves_no_other(agent, name):
    default = cartpole(agent)
    changed = cartpole(agent, **{name: type(value := getattr(default, name))(value / 2)})
    assert set(changed.config.differences(default.config)) - {"exploration_schedule"} == {name}
    assert changed.policy.optimizer.defaults["eps"] == default.policy.optimizer.defaults["eps"]


def test_a_schedule_written_for_sb3_explores_as_sb3_does():
    model = cartpole(exploration_fraction=0.5, exploration_final_eps=0.1, learning_starts=1000).learn(200, At(50))
    assert (model.exploration_rate, model.exploration_hold) == (pytest.approx(0.55), 1)
    with pytest.raises(ValueError, match=r"exploration_half_life .* cannot apply"):
        cartpole(exploration_fraction=0.5, exploration_half_life=10)


def test_a_part_of_an_exploration_schedule_never_adds_exploration():
    assert cartpole(exploration_initial_eps=0).exploration_final_eps == 0


@pytest.mark.parametrize(
    ("policy", "space", "own"),
    [
        ("MlpPolicy", spaces.Box(0, 1, (3, 3, 2)), {}),
        ("CnnPolicy", image_space(7, 7, 3), {"learning_rate": 3e-4, "train_freq": 2}),
        ("MlpPolicy", spaces.Discrete(9), {"n_steps": 1}),
    ],
)
def test_grids_boards_and_numbered_states_get_the_one_recipe(policy, space, own):
    assert plain(RainbowDQN(policy, Noise(space), seed=0).config) == plain(cartpole(RainbowDQN, **own).config)


def test_large_images_get_the_papers_agent():
    model = RainbowDQN("CnnPolicy", Noise(image_space(4, 84, 84)))
    assert {name for name, value in AS_PUBLISHED.items() if (getattr(model, name) or 0) != value} == set()


def test_a_model_that_only_acts_allocates_no_replay():
    model = cartpole(buffer_size=10**6, per_mode="rank")
    model.predict(model.observation_space.sample())
    assert "storage" not in vars(model.replay_buffer)
    assert model.replay_buffer.rewards.shape == (10**6, 1)


def test_a_users_policy_class_chooses_its_own_network():
    class Narrow(DQNPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, net_arch=[7], **kwargs)

    assert cartpole(policy=Narrow).q_net.net_arch == [7]


def test_the_answers_come_from_the_running_mean_of_the_weights():
    model, history = small(PrioritizedQRDQN, weight_averaging=2, normalize_returns=False).learn(200), []
    expected = model.policy.averaged_net.parameters_to_vector()
    for _ in range(3):
        model.train(1, 8)
        history.append(model.quantile_net.parameters_to_vector())
        expected = (expected + history[-1]) / 2
    np.testing.assert_allclose(model.policy.acting_network.parameters_to_vector(), expected, atol=1e-6)


def test_hindsight_replay_explores_briefly():
    model = RainbowDQN("MultiInputPolicy", BitFlippingEnv(4), replay_buffer_class=HerReplayBuffer, buffer_size=100)
    assert (model.exploration_half_life, model.exploration_hold) == (100, 1)
