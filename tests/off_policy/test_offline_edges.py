"""Logs with a rare catastrophe, callbacks that count episodes, and logs that are only handed over."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import LogEveryNTimesteps, StopTrainingOnMaxEpisodes

from sb3_ext import QRTD, DoubleDuelingPERDQN, Transitions
from tests.agents import small

SPACES = spaces.Box(0, 1, (1,)), spaces.Discrete(2)


def bandit_logs(n_catastrophes=0, n_rows=400):
    actions, obs = np.arange(n_rows) % 2, np.ones((n_rows, 1))
    rewards = 1.0 + actions
    rewards[1 : 2 * n_catastrophes : 2] = -1e3
    return Transitions(obs, actions, rewards, obs, np.ones(n_rows))


def test_qrtd_counts_a_catastrophe_that_the_logs_hold_twice():
    model = QRTD.from_spaces("MlpPolicy", *SPACES, agent=lambda obs: 1, seed=0, device="cpu")
    assert model.learn_offline(bandit_logs(2), 2000).value([1]) == pytest.approx(2 - 2 * 1002 / 200, abs=3)


def test_an_agent_names_the_rows_that_it_takes_for_glitches():
    with pytest.warns(UserWarning, match=r"rows \[1, 3\]"):
        DoubleDuelingPERDQN.from_spaces("MlpPolicy", *SPACES).learn_offline(bandit_logs(2), 0)


def test_callbacks_that_log_or_count_episodes_run():
    callbacks = [LogEveryNTimesteps(2), StopTrainingOnMaxEpisodes(1)]
    assert (
        DoubleDuelingPERDQN.from_spaces("MlpPolicy", *SPACES).learn_offline(bandit_logs(), 5, callbacks)._n_updates == 5
    )


def test_logs_that_were_not_learned_from_leave_a_new_model_its_exploration():
    obs = np.zeros((4, 4))
    logs = Transitions(obs, np.zeros(4, int), np.ones(4), obs, np.ones(4))
    assert small(DoubleDuelingPERDQN).learn_offline(logs, 0).learn(40).exploration_rate > 0.9
