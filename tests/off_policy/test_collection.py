from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext import AS_PUBLISHED, DoubleDuelingPERDQN, PrioritizedReplayBuffer, RainbowDQN
from sb3_ext.off_policy.schedule import PerCallSchedule
from tests.agents import At, assert_same_weights, every_agent, small
from tests.envs import Counter, Noise, assert_only_true_counter_windows


class Diary(BaseCallback):
    def __init__(self):
        super().__init__()
        self.events = []

    def note(self, event):
        self.events.append((event, self.model.num_timesteps, self.model.replay_buffer.size(), self.model._n_updates))

    def _on_rollout_start(self):
        self.note("start")

    def _on_rollout_end(self):
        self.note("end")

    def _on_step(self):
        names = ("num_collected_steps", "num_collected_episodes", "new_obs", "rewards", "dones", "total_timesteps")
        self.note(repr([self.model._last_obs, *(self.locals[name] for name in names)]))
        return True


@pytest.mark.parametrize("schedule", [{}, {"train_freq": (2, "episode"), "gradient_steps": -1}])
def test_callbacks_see_what_they_see_in_stock_dqn_at_the_same_moments(schedule):
    stock, ours = Diary(), Diary()
    small(DQN, Counter(), **schedule).learn(50, stock)
    small(RainbowDQN, Counter(), **schedule).learn(50, ours)
    assert ours.events == stock.events
    assert set(stock.locals) - set(ours.locals) <= {"__class__", "idx", "done"}


def test_a_callback_can_change_the_reward_before_it_is_stored():
    def double(variables, _):
        variables["rewards"] *= 2
        return True

    assert set(small(RainbowDQN, Counter()).learn(12, double).replay_buffer.rewards[:12, 0]) == {2}


def stop_and_continue(model, path):
    model.learn(20, At(model.num_timesteps + 10), reset_num_timesteps=False)
    assert model.replay_buffer.size() == model.num_timesteps
    return model.learn(8, reset_num_timesteps=False)


def new_env(model, path):
    model.set_env(Counter(1000))
    return model.learn(12, reset_num_timesteps=False)


def reloaded(model, path):
    model.save(path / "model")
    model.save_replay_buffer(path / "buffer")
    model = type(model).load(path / "model", Counter(1000), device="cpu")
    model.load_replay_buffer(path / "buffer")
    return model.learn(12, reset_num_timesteps=False)


def older_buffer(model, path):
    model.save_replay_buffer(path / "buffer")
    model.learn(12, reset_num_timesteps=False).load_replay_buffer(path / "buffer")
    return model.learn(12, reset_num_timesteps=False)


def evaluated_on_its_own_env(model, path):
    evaluate_policy(model, model.get_env(), 1)
    return model.learn(12, reset_num_timesteps=False)


def crashed(model, path):
    with pytest.raises(ZeroDivisionError):
        model.learn(20, At(model.num_timesteps + 2, lambda model: 1 / 0), reset_num_timesteps=False)
    return model.resume()


@pytest.mark.parametrize("buffer", [{}, {"optimize_memory_usage": True}, {"replay_buffer_class": NStepReplayBuffer}])
@pytest.mark.parametrize(
    "interrupt",
    [
        lambda model, path: model.learn(12),
        stop_and_continue,
        new_env,
        reloaded,
        older_buffer,
        evaluated_on_its_own_env,
        crashed,
    ],
)
def test_no_interruption_joins_two_episodes_or_invents_a_transition(interrupt, buffer, tmp_path):
    model = small(RainbowDQN, Counter(), gamma=1, **buffer).learn(24)
    assert_only_true_counter_windows(interrupt(model, tmp_path).replay_buffer)


def test_a_reset_between_two_calls_is_noticed_if_the_env_reuses_its_info():
    env, info = gym.Wrapper(Counter()), {}
    env.reset = lambda **kwargs: (env.env.reset(**kwargs)[0], info)
    model = small(RainbowDQN, env, gamma=1).learn(24)
    assert_only_true_counter_windows(evaluated_on_its_own_env(model, None).replay_buffer)


@every_agent
def test_a_nan_reward_is_named_and_the_model_stays_usable(agent):
    env = Counter()
    model = small(agent, env, gamma=1)
    with pytest.raises(ValueError, match="reward must be finite"):
        model.learn(100, At(45, lambda model: setattr(env, "reward", np.nan)))
    env.reward = 1.0
    assert np.isfinite(model.resume().q_values(np.ones(2))).all()
    assert model.num_timesteps == 100
    assert_only_true_counter_windows(model.replay_buffer)


def test_a_diverged_update_is_named_and_does_not_poison_the_priorities():
    model = small(DoubleDuelingPERDQN).learn(40)
    model.q_net_target.q_net[0].bias.data.fill_(np.nan)
    with pytest.raises(ValueError, match="TD error is NaN"):
        model.train(1, 8)
    assert np.isfinite(model.replay_buffer.priorities).all()


def test_an_overshooting_rollout_does_not_make_the_learning_rate_negative():
    model = small(RainbowDQN, learning_rate=lambda left: 1e-3 * left, train_freq=16).learn(40)
    assert (model.num_timesteps, model.policy.optimizer.param_groups[0]["lr"]) == (48, 0)


@pytest.mark.parametrize("stop", [40, None])
def test_a_further_learn_does_not_wind_epsilon_and_beta_back(stop):
    rates, betas = [], []

    def note(variables, _):
        rates.append(variables["self"].exploration_rate), betas.append(variables["self"].replay_buffer.beta)
        return variables["self"].num_timesteps != stop

    model = small(DoubleDuelingPERDQN, exploration_fraction=0.9, exploration_final_eps=0.1)
    model.learn(100, note).learn(400, note, reset_num_timesteps=False)
    assert np.all(np.diff(rates) <= 1e-9) and np.all(np.diff(betas) >= -1e-9)
    assert (rates[0], model.exploration_rate, model.replay_buffer.beta) == pytest.approx((1, 0.1, 1))


def test_intervals_count_env_steps_and_train_freq_counts_vector_steps():
    model = small(DoubleDuelingPERDQN, DummyVecEnv([Counter] * 2), target_update_interval=46, learning_starts=16)
    model.learn(100, At(46))
    assert model._n_updates == 3
    np.testing.assert_array_equal(model.q_net.parameters_to_vector(), model.q_net_target.parameters_to_vector())


@every_agent
def test_actions_that_start_above_zero_are_learned_like_any_others(agent):
    envs = Counter(start=5), Counter()
    shifted, plain = (small(agent, env).learn(100) for env in envs)
    assert_same_weights(shifted, plain)
    assert envs[0].actions == [action + 5 for action in envs[1].actions]
    assert shifted.predict(np.ones(2), deterministic=True)[0] == 5 + plain.q_values(np.ones(2)).argmax()


def test_under_vec_normalize_the_buffer_holds_raw_values_even_where_they_were_clipped():
    env = VecNormalize(DummyVecEnv([Counter] * 2), clip_obs=0.5)
    model = small(RainbowDQN, env, gamma=1).learn(100)
    assert_only_true_counter_windows(model.replay_buffer)
    raw, scaled = (model.replay_buffer.sample(50, normalizer, np.random.default_rng(0)) for normalizer in (None, env))
    np.testing.assert_array_equal(scaled.next_observations, env.normalize_obs(raw.next_observations.numpy()))
    np.testing.assert_allclose(scaled.rewards, raw.rewards.numpy() * env.normalize_reward(np.ones(1)), rtol=1e-6)
    assert "step_wait" not in vars(env.venv)


class Overlapping(RainbowDQN):
    """Schedules its work as on a GPU."""

    def _overlaps(self):
        return True


def test_when_training_overlaps_the_env_step_an_action_is_at_most_one_train_old(device):
    events = []

    class Watched(Overlapping):
        def train(self, gradient_steps, batch_size):
            super().train(gradient_steps, batch_size)
            events.append("train")

        def _sample_action(self, *args):
            events.append("act")
            return super()._sample_action(*args)

    def check(variables, _):
        model = variables["self"]
        events.append("callback")
        assert model.logger.name_to_value["train/n_updates"] == model._n_updates
        return True

    env = gym.wrappers.TransformReward(Counter(), lambda reward: events.append("step") or reward)
    model = small(Watched, env, train_freq=1, learning_starts=0, gamma=1, device=device).learn(3, check, None)
    assert " ".join(events) == "act step callback" + " act train step callback" * 2 + " train"
    assert_only_true_counter_windows(model.replay_buffer)


class Sending(DummyVecEnv):
    """Notes how many updates the model had begun at each of its calls."""

    def step_async(self, actions):
        self.calls.append(("send", self.model._n_updates))
        super().step_async(actions)

    def step_wait(self):
        self.calls.append(("wait", self.model._n_updates))
        return super().step_wait()


def sending():
    env = Sending([Counter, lambda: Counter(100)])
    env.calls, env.model = [], small(Overlapping, env, train_freq=1, learning_starts=0)
    return env


def test_without_a_callback_the_env_has_its_actions_before_the_update_begins():
    alone, watched = sending(), sending()
    alone.model.learn(40)
    watched.model.learn(40, lambda *_: True)
    assert alone.calls[2:6] == [("send", 0), ("wait", 1), ("send", 1), ("wait", 2)]
    assert watched.calls[2:6] == [("send", 1), ("wait", 1), ("send", 2), ("wait", 2)]
    assert_same_weights(alone.model, watched.model)
    assert alone.model.logger.name_to_value["train/n_updates"] == 20


def test_an_update_that_fails_leaves_no_step_running_in_the_env():
    env = sending()
    env.model.learning_rate = lambda progress: 1e-3 if progress > 0.5 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        env.model.learn(40)
    assert [name for name, _ in env.calls] == ["send", "wait"] * (len(env.calls) // 2)


def test_an_interrupt_stays_one_if_it_has_also_ended_the_envs_processes():
    env = sending()

    def interrupt(progress):
        if progress <= 0.5:
            env.step_wait = Mock(side_effect=EOFError)
            raise KeyboardInterrupt
        return 1e-3

    env.model.learning_rate = interrupt
    with pytest.raises(KeyboardInterrupt):
        env.model.learn(40)
    env.step_wait.assert_called_once()


def test_a_buffer_that_calls_the_env_finds_no_step_running():
    class Asked(Sending):
        def env_method(self, name, *args, **kwargs):
            self.calls.append((name, None))
            return super().env_method(name, *args, **kwargs)

    env = Asked([lambda: BitFlippingEnv(3, max_steps=3)] * 2)
    settings = {"replay_buffer_class": HerReplayBuffer, "train_freq": 1, "learning_starts": 8}
    env.calls, env.model = [], small(Overlapping, env, "MultiInputPolicy", **settings)
    env.model.learn(20)
    calls = " ".join(name for name, _ in env.calls)
    assert "compute_reward" in calls
    assert calls.count("send") == calls.count("send wait") == 10


@pytest.mark.parametrize("optimize_memory_usage", [False, True])
def test_our_buffer_notices_the_resets_that_a_stock_agent_does_not_mark(optimize_memory_usage):
    arguments = {"n_steps": 3, "gamma": 1, "mode": "uniform"}
    model = small(
        DQN,
        DummyVecEnv([Counter, lambda: Counter(100)]),
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs=arguments,
    )
    model.replay_buffer.optimize_memory_usage = optimize_memory_usage
    model.replay_buffer.reset()
    assert_only_true_counter_windows(model.learn(24).learn(16).learn(40).replay_buffer)


def test_a_per_call_learning_rate_falls_anew_in_each_call_and_any_other_follows_sb3():
    def first_and_last_of_a_further_call(**kwargs):
        rates = []
        model = small(RainbowDQN, **kwargs).learn(120)
        model.learn(
            40, lambda *_: rates.append(model.policy.optimizer.param_groups[0]["lr"]) or True, reset_num_timesteps=False
        )
        return rates[4], model.policy.optimizer.param_groups[0]["lr"]

    assert first_and_last_of_a_further_call(learning_rate=PerCallSchedule(2e-3, 2e-5)) == pytest.approx(
        (1.8e-3, 2e-5), rel=0.01
    )
    assert first_and_last_of_a_further_call(learning_rate=lambda left: 1e-3 * left) == pytest.approx((2.25e-4, 0))


def test_a_budget_that_ends_before_the_default_learning_starts_is_pointed_out():
    with pytest.warns(UserWarning, match="learning_starts is 500"):
        RainbowDQN("MlpPolicy", "CartPole-v1").learn(10)


def test_an_exploration_fraction_of_zero_gives_the_final_rate_at_once():
    assert small(DoubleDuelingPERDQN, exploration_fraction=0).learn(100, At(1)).exploration_rate == 0.01


def test_acting_follows_a_new_env_whose_observations_have_another_dtype():
    space = spaces.Box(0, 9, (3,), np.int32)
    model = small(DoubleDuelingPERDQN, Noise(space), exploration_initial_eps=0, **AS_PUBLISHED).learn(40)
    model.set_env(VecNormalize(DummyVecEnv([lambda: Noise(space)])))
    model.gradient_steps = 0

    def check(variables, _):
        assert variables["actions"] == model.predict(model._last_obs, deterministic=True)[0]
        return True

    model.q_net.q_net[0].bias.data.zero_(), model.q_net.q_net[2].bias.data.zero_()
    model.learn(100, check, reset_num_timesteps=False)
