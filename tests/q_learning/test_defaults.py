import pytest
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext import DoubleDuelingPERDQN, PrioritizedQRDQN, PrioritizedReplayBuffer, RainbowDQN
from tests.agents import At, every_agent


def cartpole(agent=DoubleDuelingPERDQN, policy="MlpPolicy", **kwargs):
    return agent(policy, "CartPole-v1", seed=0, device="cpu", **kwargs)


@pytest.mark.parametrize(("budget", "capacity"), [(50_000, 20_000), (10**6, 200_000), (10**8, 10**6)])
def test_the_default_capacity_is_a_fifth_of_the_run_within_bounds(budget, capacity, tmp_path):
    model = cartpole(accelerate="never").learn(budget, At(3))
    assert (model.buffer_size, model.replay_buffer.buffer_size, model.replay_buffer.size()) == (capacity, capacity, 3)
    model.save(tmp_path / "model")
    assert DoubleDuelingPERDQN.load(tmp_path / "model").replay_buffer.buffer_size == capacity


def test_rainbows_least_capacity_is_larger():
    assert cartpole(RainbowDQN).learn(50_000, At(3)).replay_buffer.buffer_size == 50_000


def test_quantiles_start_with_a_larger_learning_rate_on_numbered_states():
    rates = [PrioritizedQRDQN("MlpPolicy", env).lr_schedule(1.0) for env in ("FrozenLake-v1", "CartPole-v1")]
    assert rates == pytest.approx([6e-3, 2e-3])


def test_a_model_that_only_acts_allocates_no_replay():
    model = cartpole(buffer_size=10**6, per_mode="rank")
    model.predict(model.observation_space.sample())
    assert "storage" not in vars(model.replay_buffer)
    assert model.replay_buffer.rewards.shape == (10**6, 1)


def test_a_given_capacity_stays_and_so_does_a_buffer_in_use():
    assert cartpole(buffer_size=20_000).learn(10**6, At(3)).replay_buffer.buffer_size == 20_000
    model = cartpole().learn(5000, At(3)).learn(10**6, At(6), reset_num_timesteps=False)
    assert (model.replay_buffer.buffer_size, model.replay_buffer.size()) == (20_000, 6)


def test_sb3s_buffers_get_sb3s_capacity():
    assert cartpole(replay_buffer_class=ReplayBuffer).replay_buffer.buffer_size == 10**6


@every_agent
def test_an_exploration_schedule_written_for_sb3_starts_at_1(agent):
    assert cartpole(agent).exploration_initial_eps < 1
    assert cartpole(agent, exploration_fraction=0.1, exploration_final_eps=0.05).exploration_initial_eps == 1


def test_a_users_policy_class_chooses_its_own_network():
    class Narrow(DQNPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, net_arch=[7], **kwargs)

    assert cartpole(policy=Narrow).q_net.net_arch == [7]
    assert cartpole().q_net.net_arch == [128, 128]


def test_the_default_network_has_32_quantiles_and_a_given_one_sb3_contribs_200():
    assert cartpole(PrioritizedQRDQN, policy_kwargs={"net_arch": [8]}).n_quantiles == 200
    for model in (cartpole(PrioritizedQRDQN), cartpole(RainbowDQN, head="quantile")):
        assert model.return_distribution(model.env.reset())[0].shape == (1, 2, 32)


def test_a_buffer_put_in_by_hand_keeps_its_capacity():
    model = cartpole(accelerate="never")
    model.replay_buffer = PrioritizedReplayBuffer(500_000, model.observation_space, model.action_space, "cpu")
    assert model.learn(200_000, At(3)).replay_buffer.buffer_size == 500_000


def test_a_part_of_an_exploration_schedule_never_adds_exploration():
    assert cartpole(exploration_initial_eps=0).exploration_final_eps == 0
    assert cartpole(exploration_final_eps=0).exploration_fraction == 0.1


@pytest.mark.parametrize("agent", [RainbowDQN, PrioritizedQRDQN])
def test_numbered_states_get_one_step_targets(agent):
    assert (cartpole(agent).n_steps, agent("MlpPolicy", "FrozenLake-v1", device="cpu").n_steps) == (3, 1)
