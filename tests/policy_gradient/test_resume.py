import copy
import io
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.acceleration.compiled import has_compiler
from sb3_ext.persistence.files import read_attributes
from sb3_ext.policy_gradient import REINFORCE, sampler
from tests.policy_gradient.envs import RAW, Bandit, Calls, Counter, LinearQuadratic, Masked, stop_at, weights

needs_compiler = pytest.mark.skipif(not has_compiler(), reason="no C++ compiler")


class StockPolicy(ActorCriticPolicy):
    """Draws from torch's global generator."""


def cartpole(n_envs=2, policy="MlpPolicy", **settings):
    env = make_vec_env(lambda: gym.make("CartPole-v1", max_episode_steps=15), n_envs)
    return REINFORCE(policy, env, seed=0, policy_kwargs={"net_arch": [8]}, device="cpu", **settings)


def reloaded(model, env, **kwargs):
    model.save(file := io.BytesIO())
    return REINFORCE.load(file, env, device="cpu", **kwargs)


RUNS = {
    "default quota": lambda: cartpole(1),
    "minibatches": lambda: cartpole(n_episodes=40),
    "optimal constant": lambda: cartpole(
        n_episodes=4, returns="trajectory", baseline="constant", optimal_baseline=True
    ),
    "optimal value": lambda: cartpole(n_episodes=2, optimal_baseline=True),
    "average reward": lambda: cartpole(n_steps=10, returns="average_reward"),
    "stock policy": lambda: cartpole(policy=StockPolicy, n_episodes=2),
    "masks": lambda: REINFORCE("MlpPolicy", make_vec_env(Masked, 2), n_episodes=4, seed=0, device="cpu"),
    "normalized": lambda: REINFORCE(
        "MlpPolicy", VecNormalize(make_vec_env(LinearQuadratic, 2)), n_episodes=2, seed=0, device="cpu"
    ),
    "compiled": lambda: cartpole(n_episodes=4, accelerate="always"),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=needs_compiler if n == "compiled" else ()) for n in RUNS])
def test_a_run_that_is_stopped_and_reloaded_again_and_again_ends_bit_for_bit_the_same(name):
    whole = RUNS[name]().learn(100)
    model = RUNS[name]().learn(100, stop_at(0))
    stride = {"minibatches": 200, "compiled": 14}.get(name, 4)
    while model._n_updates < whole._n_updates:
        model = reloaded(model, model.env, force_reset=False)
        th.manual_seed(model.num_timesteps)
        model.resume(stop_at(model.num_timesteps + stride))
    assert model.num_timesteps == whole.num_timesteps
    np.testing.assert_array_equal(weights(model), weights(whole))


def test_every_checkpoint_and_a_save_at_a_rollouts_end_resume_exactly(tmp_path):
    envs = {}

    def keep_env(callback):
        envs[f"rl_model_{callback.num_timesteps}_steps"] = copy.deepcopy(callback.training_env)

    def save(callback):
        envs[name := f"end_{callback.num_timesteps}"] = copy.deepcopy(callback.training_env)
        callback.model.save(tmp_path / name)

    saving = cartpole(n_episodes=2).learn(50, [CheckpointCallback(1, tmp_path), Calls(keep_env, save)])
    expected = weights(cartpole(n_episodes=2).learn(50))
    np.testing.assert_array_equal(weights(saving), expected)
    assert len(envs) > 25
    for name, env in envs.items():
        resumed = REINFORCE.load(tmp_path / name, env, device="cpu", force_reset=False).resume()
        np.testing.assert_array_equal(weights(resumed), expected)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_a_new_env_cuts_the_open_episode_as_a_time_limit(through_a_file):
    model = REINFORCE("MlpPolicy", Counter(3), n_episodes=3, gamma=0.5, policy_kwargs={"net_arch": []})
    model.policy.value_net.weight.data.fill_(4.0)
    model.learn(6, stop_at(5))
    if through_a_file:
        model = reloaded(model, Counter(3))
    else:
        model.set_env(Counter(3))
    buffer = model.resume().rollout_buffer
    assert buffer.observations.ravel().tolist() == [0, 1, 2, 0, 1, 0, 1, 2]
    assert buffer.returns.tolist() == [2.75, 3.5, 3, 4, 6, 2.75, 3.5, 3]


def test_another_number_of_envs_starts_a_new_rollout():
    model = REINFORCE("MlpPolicy", Counter(3), n_episodes=2).learn(6, stop_at(2))
    buffer = reloaded(model, make_vec_env(Counter, 2)).resume().rollout_buffer
    assert buffer.observations.ravel().tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("how", ["new run", "new weights"])
def test_an_open_rollout_is_dropped_when_it_no_longer_belongs(how):
    model = REINFORCE("MlpPolicy", Counter(3), n_episodes=2).learn(6, stop_at(4))
    if how == "new weights":
        model.set_parameters(REINFORCE("MlpPolicy", Counter(3)).get_parameters())
    model.learn(1, reset_num_timesteps=how == "new run")
    assert model.num_timesteps == (6 if how == "new run" else 10)
    assert model.rollout_buffer.observations.ravel().tolist() == [0, 1, 2, 0, 1, 2]


def test_an_exception_in_a_callback_loses_nothing():
    def fail(callback):
        if callback.num_timesteps == 14:
            raise RuntimeError("from the callback")

    model = cartpole(n_episodes=2)
    with pytest.raises(RuntimeError, match="from the callback"):
        model.learn(80, Calls(fail))
    np.testing.assert_array_equal(weights(model.resume()), weights(cartpole(n_episodes=2).learn(80)))


@pytest.mark.parametrize("place", ["env", "update"])
def test_ctrl_c_leaves_a_model_that_saves_and_resumes_without_a_false_transition(place):
    class Interrupted(Counter):
        calls = 0

        def step(self, action):
            result = super().step(action)
            Interrupted.calls += 1
            if place == "env" and Interrupted.calls == 4:
                # As when the interrupt lands in no_grad's exit.
                th.set_grad_enabled(False)
                signal.default_int_handler(signal.SIGINT, None)
            return result

    def check(callback):
        buffer = callback.model.rollout_buffer
        for episode in np.split(buffer.observations.ravel(), np.flatnonzero(buffer.ends)[:-1] + 1):
            assert episode.tolist() == list(range(len(episode)))

    model = REINFORCE("MlpPolicy", make_vec_env(lambda: Interrupted(5), 2), n_episodes=4, seed=0)
    if place == "update":
        model.policy.optimizer.register_step_post_hook(lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        model.learn(60)
    model = reloaded(model, model.env, force_reset=False).resume(Calls(rollout_end=check))
    assert model.num_timesteps >= 60 and np.isfinite(weights(model)).all()


def test_a_deep_copy_acts_with_its_own_weights():
    model = cartpole(n_episodes=2).learn(100, stop_at(4))
    twin = copy.deepcopy(model)
    np.testing.assert_array_equal(weights(twin.resume()), weights(model.resume()))


def test_a_finished_run_saves_no_rollout_and_has_nothing_to_resume(tmp_path):
    model = cartpole(n_episodes=2).learn(40)
    model.save(tmp_path / "model")
    assert "rollout_buffer" not in read_attributes(tmp_path / "model")
    np.testing.assert_array_equal(weights(reloaded(model, model.env).resume()), weights(model))


def test_load_checks_and_applies_new_settings():
    model = REINFORCE("MlpPolicy", Counter(3))
    assert reloaded(model, Counter(3), gamma=0.5).learn(1).rollout_buffer.returns.tolist() == [2.75, 3.5, 3]
    with pytest.raises(ValueError, match="baseline"):
        reloaded(model, None, baseline="critic")


def test_a_default_gamma_follows_the_returns_and_a_given_one_stays():
    continuing = reloaded(cartpole(), None, returns="average_reward")
    assert continuing.gamma == 1
    assert reloaded(continuing, None, returns="trajectory").gamma == 0.99
    assert reloaded(cartpole(gamma=0.99), None, returns="average_reward").gamma == 0.99
    assert reloaded(reloaded(cartpole(), None, gamma=0.99), None, returns="average_reward").gamma == 0.99
    model = cartpole()
    model.returns = "average_reward"
    assert model.learn(1).gamma == 1


@pytest.mark.parametrize("through_a_file", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"baseline": "constant", "n_episodes": 2},
        {"optimal_baseline": True, "n_episodes": 2},
        {"returns": "average_reward", "n_steps": 6},
    ],
    ids=str,
)
def test_the_parameters_include_the_running_means(settings, through_a_file):
    source, other = (REINFORCE("MlpPolicy", Counter(3), 0.01, **settings, **RAW) for _ in range(2))
    source.learn(12).save(file := io.BytesIO())
    other.set_parameters(file if through_a_file else source.get_parameters())
    assert other.get_parameters()["running_means"] == source.get_parameters()["running_means"]
    for model in (source, other):
        model.set_random_seed(1)
        model.learn(12)
    np.testing.assert_array_equal(weights(other), weights(source))


def test_running_means_survive_a_partial_or_failed_set_parameters_but_not_a_whole_one():
    model = REINFORCE("MlpPolicy", Bandit((2.0, 2.0)), baseline="constant")
    untrained = model.get_parameters()
    model.learn(1).set_parameters({"policy": untrained["policy"]}, exact_match=False)
    with pytest.raises(ValueError, match="do not match"):
        model.set_parameters({"running_means": {"constant_baseline": {"total": 7.0, "weight": 1.0}}})
    assert model.constant_baseline == 2
    model.set_parameters(untrained)
    assert model.constant_baseline == 0


def test_another_algorithms_file_is_refused(tmp_path):
    A2C("MlpPolicy", Bandit()).save(tmp_path / "a2c")
    with pytest.raises(ValueError, match="another algorithm"):
        REINFORCE.load(tmp_path / "a2c")


@needs_compiler
def test_the_compiled_path_takes_the_same_actions_as_the_eager_one():
    eager, compiled = (cartpole(n_episodes=4, accelerate=mode).learn(300) for mode in ("never", "always"))
    np.testing.assert_array_equal(weights(compiled), weights(eager))


@needs_compiler
def test_auto_decides_from_counts_and_keeps_its_decision_on_resume(monkeypatch, capsys):
    monkeypatch.setitem(sampler.CALLS_TO_REPAY, "compiled", 100)
    model = cartpole(n_episodes=4, verbose=1).learn(150, log_interval=None)
    assert "Running eagerly: the run is too short" in capsys.readouterr().out
    model.learn(180, stop_at(10), log_interval=None)
    assert "Running compiled" in capsys.readouterr().out
    reloaded(model, model.env).resume(log_interval=None)
    assert "Running compiled" in capsys.readouterr().out
    reloaded(model, model.env).learn(180, log_interval=None)
    assert "Running eagerly" in capsys.readouterr().out


def test_always_raises_when_it_cannot_accelerate():
    with pytest.raises(ValueError, match="draws its actions itself"):
        cartpole(policy=StockPolicy, accelerate="always").learn(1)
    model = cartpole(accelerate="always")
    model.policy.action_net.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="has hooks"):
        model.learn(1)
