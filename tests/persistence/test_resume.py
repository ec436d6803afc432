import copy
import os
import signal

import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import DoubleDuelingPERDQN, RainbowDQN
from tests.agents import STEADY, At, assert_same_weights, every_agent, every_path, has_changed, small, weights
from tests.envs import Counter, assert_only_true_counter_windows
from tests.off_policy.test_collection import Overlapping
from tests.off_policy.test_masks import Forbidding
from tests.off_policy.test_mixing import Regularised


def save_both(model, folder):
    model.save(folder / "model")
    model.save_replay_buffer(folder / "buffer")


def load_both(agent, folder, env, force_reset=False):
    model = agent.load(folder / "model", env, device="cpu", force_reset=force_reset)
    model.load_replay_buffer(folder / "buffer")
    return model


def assert_resumes_exactly(make, stops, total, folder):
    whole = make().learn(total)
    for stop in stops:
        stopped = make().learn(total, At(stop))
        save_both(stopped, folder)
        np.random.seed(stop)
        resumed = load_both(type(whole), folder, stopped.env).resume()
        assert_same_weights(resumed, whole)
        assert (resumed.num_timesteps, resumed._n_updates) == (whole.num_timesteps, whole._n_updates)


@every_agent
@every_path
def test_a_run_stopped_at_any_step_resumes_bit_for_bit(agent, accelerate, tmp_path):
    def make():
        return small(agent, accelerate=accelerate, policy_kwargs=STEADY)

    stops = [1, 20, 30, 101, 212, 597, 598, 600] if accelerate == "never" else [212, 453]
    assert_resumes_exactly(make, stops, 598, tmp_path)


SETUPS = {
    "ranks": lambda: small(RainbowDQN, per_mode="rank"),
    "many envs": lambda: small(RainbowDQN, make_vec_env("CartPole-v1", 2), gradient_steps=-1),
    "episodes": lambda: small(RainbowDQN, train_freq=(2, "episode"), gradient_steps=3),
    "normalised": lambda: small(RainbowDQN, VecNormalize(make_vec_env("CartPole-v1"))),
    "dropout": lambda: small(RainbowDQN, policy_kwargs={"features_extractor_class": Regularised}),
    "masks": lambda: small(DoubleDuelingPERDQN, Forbidding()),
    "overlap": lambda: small(Overlapping),
    "her": lambda: small(RainbowDQN, BitFlippingEnv(4), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_other_setups_resume_bit_for_bit(setup, tmp_path):
    assert_resumes_exactly(SETUPS[setup], [50, 104], 160, tmp_path)


def test_a_checkpoint_includes_the_step_in_hand_and_does_not_disturb_the_run(tmp_path):
    envs = []
    checkpoint = CheckpointCallback(61, tmp_path, save_replay_buffer=True)
    whole = small(RainbowDQN).learn(100, [checkpoint, At(61, lambda model: envs.append(copy.deepcopy(model.env)))])
    assert_same_weights(whole, small(RainbowDQN).learn(100))
    model = RainbowDQN.load(tmp_path / "rl_model_61_steps", envs[0], device="cpu", force_reset=False)
    model.load_replay_buffer(tmp_path / "rl_model_replay_buffer_61_steps.pkl")
    assert model.replay_buffer.size() == 61
    assert_same_weights(model.resume(), whole)


def test_with_a_new_env_open_episodes_are_cut_and_the_schedules_carry_on(tmp_path):
    save_both(
        small(DoubleDuelingPERDQN, Counter(), gamma=1, n_steps=3, exploration_fraction=1.0).learn(100, At(45)), tmp_path
    )
    model = load_both(DoubleDuelingPERDQN, tmp_path, Counter(1000), force_reset=True).resume(At(50))
    assert model.exploration_rate == pytest.approx((1 + model.exploration_final_eps) / 2)
    assert model.resume().num_timesteps == 100
    assert_only_true_counter_windows(model.replay_buffer)


def test_resume_refuses_a_buffer_from_another_step_or_run(tmp_path):
    model = small(RainbowDQN).learn(100, [At(40, lambda model: model.save_replay_buffer(tmp_path / "early")), At(60)])
    small(RainbowDQN, seed=1).learn(60).save_replay_buffer(tmp_path / "other")
    for name, message in (("early", "saved at step 40, but the model is at step 60"), ("other", "another run")):
        model.load_replay_buffer(tmp_path / name)
        with pytest.raises(ValueError, match=message):
            model.resume()


def test_without_a_buffer_resume_says_so_and_refills_one_first(tmp_path):
    small(RainbowDQN).learn(200, At(100)).save(tmp_path / "model")
    model = RainbowDQN.load(tmp_path / "model", make_vec_env("CartPole-v1"), device="cpu")
    before = model.q_net.parameters_to_vector()
    with pytest.warns(UserWarning, match="No replay buffer was loaded"):
        model.resume(At(121))
    np.testing.assert_array_equal(model.q_net.parameters_to_vector(), before)
    assert model.resume()._n_updates == 19 + 20


def test_resume_needs_a_run_and_leaves_a_finished_one_alone():
    model = small(RainbowDQN)
    with pytest.raises(ValueError, match="no run to resume"):
        model.resume()
    before = weights(model.learn(50))
    assert not has_changed(model.resume(), before)


@pytest.mark.skipif(os.name != "posix", reason="needs interval timers")
@pytest.mark.parametrize("seed", range(3))
def test_ctrl_c_at_random_moments_leaves_a_model_that_saves_and_resumes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    model = small(
        RainbowDQN, Counter(), gamma=1, buffer_size=50, optimize_memory_usage=bool(seed % 2), accelerate="never"
    ).learn(10**6, At(30))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(15):
            timer = At(model.num_timesteps + 1, lambda _: signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 4e-3)))
            with pytest.raises(KeyboardInterrupt):
                model.resume(timer)
            save_both(model, tmp_path)
            model = load_both(RainbowDQN, tmp_path, model.env)
            assert_only_true_counter_windows(model.replay_buffer)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert np.isfinite(model.q_values(np.ones(2))).all()
