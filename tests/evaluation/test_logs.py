"""QRTD on logs that somebody else made."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.logger import configure

from sb3_ext import QRTD, RainbowDQN, Transitions, export_onnx
from sb3_ext.evaluation.coverage import coverage
from tests.agents import STEADY, At, assert_same_weights
from tests.envs import Noise, image_space
from tests.evaluation.test_qrtd import Always

STATES, ACTIONS = spaces.Discrete(2), spaces.Discrete(2, start=3)
# A safe action pays 1. A bold one pays 0 or 4 in the second state, and nothing in the first.
SAFE, BOLD = 3, 4


def episodes(n, bold_shares, seed=0):
    """The columns of n episodes of two steps."""
    rng, obs = np.random.default_rng(seed), np.tile([0, 1], n)
    is_bold = rng.random(2 * n) < np.broadcast_to(bold_shares, 2)[obs]
    rewards = np.where(is_bold, 4.0 * obs * rng.integers(2, size=2 * n), 1.0)
    return obs, SAFE + is_bold, rewards, np.ones(2 * n, int), obs == 1


def evaluator(agent, observation_space=STATES, action_space=ACTIONS, **kwargs):
    policy = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    settings = {"gamma": 1, "seed": 0, "device": "cpu", "policy_kwargs": {"n_quantiles": 8} | STEADY} | kwargs
    return QRTD.from_spaces(policy, observation_space, action_space, agent=agent, **settings)


def coin_in_the_second_state(obs):
    return BOLD if obs == 1 and np.random.random() < 0.5 else SAFE


LOGS = Transitions(*episodes(2000, 0.8))
#: The exact quantiles of ``coin_in_the_second_state`` from the start. The logger's mean is 2, and its lowest return 0.
TRUTH = [1, 1, 2, 2, 2, 2, 5, 5]


@pytest.fixture(scope="module")
def trained():
    return evaluator(coin_in_the_second_state).learn_offline(LOGS, 1200)


def assert_true(model):
    np.testing.assert_allclose(model.quantiles(0), TRUTH, atol=0.2)
    np.testing.assert_allclose([model.value(0), model.cvar(0, 0.25), model.cvar(0, 0.5)], [2.5, 1, 1.5], atol=0.12)


def test_the_returns_are_the_agents_and_not_the_loggers(trained):
    assert_true(trained)
    assert (trained.coverage, trained.plan.path, trained.num_timesteps) == (1, "recorded", 0)


def test_the_answers_are_saved_and_exported_without_the_agent(trained, tmp_path):
    states = np.arange(2)
    trained.save(tmp_path / "model")
    loaded = QRTD.load(tmp_path / "model", device="cpu")
    np.testing.assert_array_equal(loaded.cvar(states, 0.3), trained.cvar(states, 0.3))
    assert (loaded.coverage, loaded.return_distribution(0)[1].shape) == (1, (8,))
    trained.policy.save(tmp_path / "policy.pth")
    policy = type(trained.policy).load(tmp_path / "policy.pth", "cpu")
    np.testing.assert_array_equal(policy(th.tensor(states)).detach(), trained.quantiles(states))
    export_onnx(loaded, tmp_path / "model.onnx")
    quantiles, value = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"observation": states})
    np.testing.assert_allclose(
        np.c_[quantiles, value], np.c_[loaded.quantiles(states), loaded.value(states)], atol=1e-4
    )


@pytest.mark.parametrize("n_episodes", [70, 500])
def test_the_agents_own_steps_later_leave_it_right(trained, n_episodes):
    model = copy.deepcopy(trained)
    for step in zip(*episodes(n_episodes, [0, 0.5]), strict=True):
        model.observe(*step, False)
    assert model._n_updates > trained._n_updates
    assert_true(model)


def test_the_agents_own_steps_make_up_for_logs_that_do_not_cover_it():
    with pytest.warns(UserWarning, match="cover only 0%"):
        model = evaluator(lambda obs: BOLD).learn_offline(Transitions(*episodes(2000, 0)), 200)
    for step in zip(*episodes(1000, 1), strict=True):
        model.observe(*step, False)
    np.testing.assert_allclose(model.quantiles(0)[[0, 1, 6, 7]], [0, 0, 4, 4], atol=0.3)


def test_logs_change_no_answer_before_they_are_learned_from():
    model = evaluator(lambda obs: SAFE)
    for step in zip(*episodes(100, 0), strict=True):
        model.observe(*step, False)
    before = model.quantiles(0)
    np.testing.assert_allclose(model.learn_offline(LOGS, 0).quantiles(0), before, atol=1e-6)
    assert model.learn_offline(LOGS, 400).value(0) == pytest.approx(2, abs=0.1)


def test_masks_dict_observations_and_shuffled_rows():
    def boldest(obs, action_masks):
        return BOLD if action_masks[1] else SAFE

    obs, actions, rewards, next_obs, ends = episodes(1000, [0.5, 0])
    order = np.random.default_rng(0).permutation(len(obs))
    masks, next_masks = (np.array([[1, 1], [1, 0]])[states[order]] for states in (obs, next_obs))
    space = spaces.Dict(stage=STATES, millimetres=spaces.Box(0, 1e5, (1,)))
    obs, next_obs = ({"stage": s[order], "millimetres": 1e4 + 500.0 * s[order]} for s in (obs, next_obs))
    logs = Transitions(obs, actions[order], rewards[order], next_obs, ends[order], None, masks, next_masks)
    model = evaluator(boldest, space).learn_offline(logs, 600)
    np.testing.assert_allclose(model.quantiles({"stage": 0, "millimetres": [1e4]}), 1, atol=0.2)
    assert model.coverage == 1


def test_a_model_is_asked_with_the_masks_and_a_time_limit_is_bootstrapped_over():
    agent = RainbowDQN.from_spaces("MlpPolicy", STATES, ACTIONS, seed=0, device="cpu")
    obs, is_bold = np.zeros(400, int), np.arange(400) % 2
    for allowed, reward in (([1, 0], 1), ([0, 1], 2)):
        masks = np.tile(allowed, (400, 1))
        logs = Transitions(obs, SAFE + is_bold, 1 + is_bold, obs, obs, obs + 1, np.ones((400, 2)), masks)
        model = evaluator(agent, gamma=0.5, deterministic=True).learn_offline(logs, 500)
        first = agent.predict(0, deterministic=True)[0] - SAFE
        assert model.value(0) == pytest.approx(1 + first + reward, abs=0.1)


def test_a_function_sees_logged_images_as_the_env_draws_them_and_learn_goes_on_from_the_logs(tmp_path):
    env, shapes = Noise(image_space(8, 10, 3)), set()
    images = np.random.default_rng(0).integers(256, size=(61, 8, 10, 3), dtype=np.uint8)
    logs = Transitions(images[:-1], np.arange(60) % 2, np.ones(60), images[1:], np.zeros(60))
    model = QRTD("CnnPolicy", env, lambda obs: shapes.add(obs.shape) or 1, batch_size=8, gamma=0.5, device="cpu")
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn_offline(logs, 3).learn(140, log_interval=1).dump_logs()
    assert (shapes, model._n_updates > 3, model.quantiles(images[0]).shape) == ({(8, 10, 3)}, True, (32,))
    assert "train/return_scale" in (tmp_path / "progress.csv").read_text()


def test_a_checkpoint_resumes_exactly_and_the_logger_has_the_coverage(tmp_path):
    whole = evaluator(coin_in_the_second_state)
    whole.set_logger(configure(str(tmp_path), ["csv"]))
    whole.learn_offline(LOGS, 60, CheckpointCallback(35, tmp_path, "at", save_replay_buffer=True))
    resumed = QRTD.load(tmp_path / "at_35_steps", device="cpu")
    resumed.load_replay_buffer(tmp_path / "at_replay_buffer_35_steps")
    assert_same_weights(resumed.resume(), whole)
    assert "train/coverage" in (tmp_path / "progress.csv").read_text()
    assert evaluator(coin_in_the_second_state).learn_offline(LOGS, 60, At(7))._n_updates == 7


def test_the_traced_update_equals_the_eager_one(traced_not_compiled):
    def run(accelerate):
        model = evaluator(coin_in_the_second_state, accelerate=accelerate, kappa=0.5).learn_offline(LOGS, 10)
        for step in zip(*episodes(70, [0, 0.5]), strict=True):
            model.observe(*step, False)
        return model

    assert_same_weights(run("never"), run("always"), atol=1e-4)
    assert len(traced_not_compiled) == 2


# Coverage


def test_coverage_is_the_chance_of_staying_in_the_logs_times_the_share_of_well_logged_steps():
    # Pair 0 leads to the unseen pair 2 one time in four, and otherwise to pair 1, which has too few rows and ends.
    logged, following = np.array([0] * 8 + [1]), np.array([2] * 2 + [1] * 7)
    found = coverage(logged, np.array([0]), following, np.array([0.8] * 8 + [0]))
    assert found == pytest.approx((1 - 0.8 / 4) * 1 / (1 + 0.8 * 3 / 4))


@pytest.mark.parametrize(("n_episodes", "bold_shares"), [(500, [0, 1]), (500, [1, 0]), (3, 1)])
def test_logs_that_lack_one_of_the_agents_steps_or_are_few_bring_a_warning(n_episodes, bold_shares):
    with pytest.warns(UserWarning, match="cover only 0%"):
        evaluator(lambda obs: BOLD).learn_offline(Transitions(*episodes(n_episodes, bold_shares)), 0)


@pytest.mark.filterwarnings("ignore:The logs cover")
@pytest.mark.parametrize(("threshold", "covered"), [(0, 1), (500, 0.75), (np.inf, 0.5)])
def test_coverage_in_continuous_states_is_the_share_where_the_agents_action_was_logged(threshold, covered):
    obs = np.random.default_rng(0).uniform(-1, 1, (8000, 2)) * [1000, 0.001]
    logs = Transitions(obs, SAFE + (obs[:, 0] > 0), np.ones(8000), obs, np.ones(8000))
    model = evaluator(lambda obs: SAFE + (obs[0] > threshold), spaces.Box(-np.inf, np.inf, (2,)))
    assert model.learn_offline(logs, 0).coverage == pytest.approx(covered, abs=0.06)


# Bad input


@pytest.mark.parametrize(
    ("agent", "action_space", "match"),
    [
        (lambda obs: [3.0], spaces.Box(0, 5, (1,)), "needs Discrete actions"),
        (lambda obs: [3], spaces.MultiDiscrete([5]), "needs Discrete actions"),
        (None, ACTIONS, "agent is None"),
        (Always(SAFE), ACTIONS, "has a memory"),
        (lambda obs: 0, ACTIONS, "agent's action has 0 in row 0, which is outside"),
    ],
)
def test_what_cannot_be_evaluated_on_logs_is_refused(agent, action_space, match):
    model = evaluator(agent, action_space=action_space)
    with pytest.raises(ValueError, match=match):
        model.learn_offline(LOGS, 1)
    assert (model.replay_buffer.logs, model.coverage) == (None, None)


def test_the_logs_in_a_q_learning_agents_buffer_are_not_taken_for_the_agents(tmp_path):
    learner = RainbowDQN.from_spaces("MlpPolicy", STATES, ACTIONS, device="cpu").learn_offline(LOGS, 0)
    learner.save_replay_buffer(tmp_path / "buffer")
    model = evaluator(learner)
    model.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="another algorithm"):
        model.train(1, 8)
