import csv

import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, get_monitor_files
from stable_baselines3.common.vec_env import VecMonitor

pytestmark = pytest.mark.filterwarnings("error")


class Idle:
    def predict(self, observations, **kwargs):
        return np.zeros(len(observations), dtype=int), None


def test_evaluation_and_monitor_files_report_raw_whole_games_from_a_training_env(make, tmp_path):
    raw = make("MsPacman", training=False)
    raw.reset()
    rewards, done = [], [False]
    while not done[0]:
        _, reward, done, _ = raw.step(np.array([0]))
        rewards.append(reward[0])
    assert max(rewards) > 1

    env = make("MsPacman", monitor_dir=tmp_path / "new" / "folder")
    assert evaluate_policy(Idle(), env, 1, return_episode_rewards=True) == ([sum(rewards)], [len(rewards)])
    (path,) = get_monitor_files(str(tmp_path / "new" / "folder"))
    with open(path) as file:
        assert '"env_id": "MsPacman"' in file.readline()
        assert [(float(game["r"]), int(game["l"])) for game in csv.DictReader(file)] == [(sum(rewards), len(rewards))]


def test_a_second_monitor_warns(make):
    env = make("Pong")
    assert (env.env_is_wrapped(Monitor), env.env_is_wrapped(TimeLimit)) == ([True], [False])
    with pytest.warns(UserWarning, match="already wrapped"):
        VecMonitor(env)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(DQN, {"buffer_size": 100, "learning_starts": 56}), (PPO, {"n_steps": 32, "n_epochs": 1})],
)
def test_stock_algorithms_learn_log_and_evaluate_without_warnings(make, algorithm, settings):
    game = {"noop_max": 0, "max_episode_frames": 120, "screen_size": 36}
    env = make("Breakout", 2, **game)
    evaluation = EvalCallback(make("Breakout", training=False, **game), n_eval_episodes=1, eval_freq=32, verbose=0)
    model = algorithm("CnnPolicy", env, seed=0, device="cpu", **settings).learn(64, callback=evaluation)
    assert model.get_env() is env
    assert model._n_updates > 0
    assert [episode["l"] for episode in model.ep_info_buffer] == [30, 30]
    assert evaluation.last_mean_reward >= 0
