"""Each example's claim, on its first seeds and a smaller budget."""

import cvar_routes
import dueling
import gymnasium as gym
import n_step
import noisy_exploration
import numpy as np
import overestimation
import prioritized_replay
import pytest
import qrtd_gridworld
from monte_carlo import relative_distance, sample_returns
from stable_baselines3 import PPO
from toy_envs import WindyGrid

from sb3_ext.evaluation import QRTD


def test_dqn_overestimates_and_double_dqn_does_far_less():
    plain, double = (overestimation.estimated_value(double_q, 0, steps=30_000).final() for double_q in (False, True))
    assert plain > 2.2
    assert abs(double - 1) < (plain - 1) / 2


def test_prioritized_replay_saves_more_updates_on_a_longer_chain():
    def updates(replay, length):
        return sum(prioritized_replay.updates_to_learn(replay, length, seed) for seed in range(2))

    uniform, prioritized = ({n: updates(replay, n) for n in (4, 10)} for replay in ("uniform", "prioritized"))
    assert uniform[10] > 2 * prioritized[10]
    assert uniform[10] - prioritized[10] > 3 * (uniform[4] - prioritized[4])


def test_dueling_gains_more_with_more_redundant_actions():
    def ratio(n_actions):
        single, split = (dueling.mean_error("conveyor", n_actions, on, 0, steps=2000) for on in (False, True))
        return split / single

    assert ratio(80) < min(0.75, ratio(5) - 0.1)


def test_longer_windows_bring_a_delayed_reward_sooner():
    curves = [n_step.value_of_first_action(n, 0.0, 0, steps=6000) for n in (1, 3, 10)]
    one, three, ten = map(n_step.steps_to_arrive, curves)
    assert np.inf > one > 2 * three > 2 * ten
    assert curves[-1].final() == pytest.approx(0.99**20, abs=0.03)


def test_costly_exploration_biases_long_windows_only():
    one, ten = (n_step.value_of_first_action(n, 0.1, 0).final() for n in (1, 10))
    assert one == pytest.approx(0.99**20, abs=0.03)
    assert ten < 0.99**20 - 0.1


def test_noisy_layers_find_the_far_reward_more_often_than_epsilon_greedy():
    def n_found(explorer):
        return sum(noisy_exploration.has_found_far_reward(explorer, seed, steps=2500)[-1] for seed in range(8))

    assert n_found("noisy layers") >= n_found("ε-greedy") + 3


def test_qrtd_matches_monte_carlo_on_the_gridworld():
    model, returns = qrtd_gridworld.evaluate_walker(0, steps=8000)
    assert relative_distance(model.quantiles(WindyGrid.origin), returns) < 0.05
    # The mean alone would not pass.
    assert relative_distance(np.array([returns.mean()]), returns) > 0.1


def test_qrtd_matches_monte_carlo_for_stock_ppo():
    agent = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn(4096)
    model = QRTD("MlpPolicy", "CartPole-v1", agent, seed=0, device="cpu").learn(12_000)
    returns = sample_returns(lambda: gym.make("CartPole-v1"), agent, 0.99, n_episodes=500, seed=1000)
    assert relative_distance(model.quantiles(gym.make("CartPole-v1").reset(seed=1000)[0]), returns) < 0.05
    assert relative_distance(np.array([returns.mean()]), returns) > 0.1


def test_the_cvar_agent_goes_round_where_the_mean_seeking_one_takes_the_wind():
    bold, careful = (cvar_routes.train(level, 0, steps=20_000) for level in (1.0, 0.25))
    assert [cvar_routes.name_route(cvar_routes.greedy_route(model)) for model in (bold, careful)] == ["short", "long"]
    (bold_mean, bold_worst), (mean, worst) = (cvar_routes.mean_and_worst_quarter(model, 0) for model in (bold, careful))
    assert bold_mean > mean
    assert bold_worst < worst
