import copy
import zipfile
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiBinary, InvalidActionEnvMultiDiscrete
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch.utils._pytree import tree_map

from sb3_ext import REINFORCE, RainbowDQN, export_onnx
from sb3_ext.distributions.reward_statistics import RewardStatistics
from sb3_ext.evaluation import QRTD
from tests.agents import STEADY, At, assert_same_weights, has_changed, small, weights
from tests.envs import Counter, Noise, Ring, image_space


class Always:
    """Takes one action, and notes how it was asked. Its state counts the calls."""

    def __init__(self, action=0):
        self.action, self.calls = action, []

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        self.calls.append((copy.deepcopy(observation), state, episode_start, deterministic))
        batch = next(iter(observation.values())) if isinstance(observation, dict) else observation
        return np.full(len(batch), self.action), (state or 0) + 1


class Lottery(gym.Env):
    """State 0 leads to state 1, which ends with ``scale`` times a uniform reward, but 0 for ``silent_steps`` steps."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def __init__(self, scale=1.0, silent_steps=0):
        self.scale, self.silent_steps = scale, silent_steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state, self.silent_steps = self.state + 1, self.silent_steps - 1
        ended = self.state == 2
        return 1, self.scale * self.np_random.random() * (ended and self.silent_steps < 0), ended, False, {}


def evaluator(env, agent=None, policy="MlpPolicy", **kwargs):
    kwargs["policy_kwargs"] = {"n_quantiles": 4, **kwargs.get("policy_kwargs", {})}
    return small(partial(QRTD, agent=agent or Always()), env, policy, **kwargs)


# What it learns


@pytest.mark.parametrize(("scale", "net_arch"), [(1e-6, []), (1e6, []), (1e-6, [64, 64]), (-1e6, [64, 64])])
def test_the_defaults_find_the_true_quantiles_at_any_scale(scale, net_arch):
    policy_kwargs = {"net_arch": net_arch, "n_quantiles": 4}
    model = QRTD("MlpPolicy", Lottery(scale), Always(), gamma=0.5, policy_kwargs=policy_kwargs, seed=0).learn(3000)
    truth = np.sort(scale * np.array([0.125, 0.375, 0.625, 0.875]))
    np.testing.assert_allclose(model.quantiles(np.arange(2)), [truth / 2, truth], atol=0.04 * abs(scale))


def test_one_step_targets_bootstrap_the_whole_distribution_and_a_large_kappa_narrows_it():
    def learn(kappa):
        settings = {"n_steps": 1, "kappa": kappa, "gamma": 1, "policy_kwargs": {"net_arch": [], "n_quantiles": 4}}
        return QRTD("MlpPolicy", Lottery(), Always(), seed=0, **settings).learn(3000)

    np.testing.assert_allclose(learn(0).quantiles(0), [0.125, 0.375, 0.625, 0.875], atol=0.04)
    # With κ beyond every error the loss is a weighted square, whose minimum is the expectile √τ / (√τ + √(1 − τ)).
    np.testing.assert_allclose(learn(10).quantiles(1), [0.274, 0.436, 0.564, 0.726], atol=0.04)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_time_limit_is_bootstrapped_over(n_envs):
    model = QRTD("MlpPolicy", make_vec_env(Ring, n_envs), Always(), gamma=0.9, policy_kwargs={"net_arch": []}, seed=0)
    truth = 0.9 ** np.array([3, 2, 1, 0]) / (1 - 0.9**4)
    np.testing.assert_allclose(model.learn(3000).value(np.arange(4)), truth, rtol=0.01)
    assert model._n_updates == pytest.approx(2900 / 4, abs=4)


def test_quantiles_are_zero_until_a_reward_comes_and_then_take_its_scale():
    model = evaluator(Lottery(1000, silent_steps=200), policy_kwargs={"net_arch": []}, buffer_size=400, batch_size=64)
    seen = []
    model.learn(2500, At(200, lambda model: seen.append(model.quantiles(1))))
    np.testing.assert_allclose(seen, 0, atol=1e-9)
    assert model.value(1) == pytest.approx(500, abs=70)


def test_a_loaded_buffer_sets_the_scale_although_the_env_pays_nothing_more(tmp_path):
    collector = evaluator(Lottery(100), buffer_size=1000, learning_starts=600).learn(600)
    collector.save_replay_buffer(tmp_path / "buffer")
    model = evaluator(Lottery(100, silent_steps=1000), learning_rate=0.01, policy_kwargs={"net_arch": []})
    model.load_replay_buffer(tmp_path / "buffer")
    model.learn(4).train(150, 64)
    assert model.value(1) == pytest.approx(50, abs=10)


def test_growing_the_scale_changes_no_quantile():
    model, states = evaluator(Ring()).learn(100), th.arange(4)
    networks = model.policy.all_networks
    before = [network(states) for network in networks]
    for largest in (500.0, 3.0):
        for network in networks:
            network.calibrate(RewardStatistics(1.0, 1.0, -largest, 1.0), None)
        th.testing.assert_close([network(states) for network in networks], before)
        assert [network.head.scale for network in networks] == [500] * 3


@pytest.mark.parametrize(
    ("drop_and_mean", "value", "cvar"),
    [
        ([], 1.5, -2.5),
        ([0, 1.5], 1.5, -2.5),
        # The worst quarter averages −12.
        ([8, -0.5], -0.5, -7.5),
        # The gaps add up to 12 and 3 is missing, so each quantile moves a quarter of the way to the one below.
        ([0, 0.75], 0.75, -2.875),
        # A rare gain moves each by half a level at most.
        ([0, 100], 100, -0.875),
    ],
)
def test_value_and_cvar_are_read_off_the_outputs(drop_and_mean, value, cvar):
    policy_kwargs = {"net_arch": [], "counts_rare_outcomes": bool(drop_and_mean)}
    model = evaluator(Ring(), policy_kwargs=policy_kwargs, weight_averaging=0)
    network = model.policy.quantile_net
    network.calibrate(RewardStatistics(1.0, 1.0, 0.0, 2.0), None)
    with th.no_grad():
        network.quantile_net[0].bias.copy_(th.tensor([8.0, -4, 2, 0, *drop_and_mean]) / 2)
    np.testing.assert_allclose(model.quantiles(0), [-4, 0, 2, 8], atol=1e-6)
    np.testing.assert_allclose([model.value(0), model.cvar(0, 1), model.cvar(0, 0.4)], [value, value, cvar], atol=1e-4)
    batch = np.arange(3)
    assert [np.shape(x) for x in (model.quantiles(batch), model.cvar(batch, 0.5), model.value(0))] == [(3, 4), (3,), ()]


@pytest.mark.parametrize("jackpot", [-1000, 1000])
def test_an_outcome_too_rare_for_the_quantiles_counts_in_value_and_cvar(jackpot):
    model = QRTD.from_spaces("MlpPolicy", spaces.Discrete(1), spaces.Discrete(1), seed=0, device="cpu")
    for step in range(6000):
        model.observe(0, 0, jackpot * (step % 125 == 0), 0, True, False)
    np.testing.assert_allclose(model.quantiles(0), 0, atol=0.03 * abs(jackpot))
    assert model.value(0) == pytest.approx(jackpot / 125, abs=2.5)
    assert model.cvar(0, 0.1) == pytest.approx(min(jackpot, 0) / 12.5, abs=25)


def lottery_in_units(unit=1.0, origin=0.0, scale=1.0):
    space = spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(Lottery(scale), lambda s: np.float32([origin + unit * s, origin]), space)


@pytest.mark.parametrize("learning_rate", [None, 0.01])
def test_units_do_not_matter(learning_rate):
    def answers(unit=1.0, origin=0.0, scale=1.0):
        model = evaluator(lottery_in_units(unit, origin, scale), learning_rate=learning_rate, gamma=0.5).learn(300)
        obs = np.float32([[origin, origin], [origin + unit, origin]])
        return np.c_[model.quantiles(obs), model.value(obs), model.cvar(obs, 0.3)] / scale

    plain = answers()
    assert plain[1, 4] > plain[0, 4] + 0.1
    for units in ((1e4, -3e5, 1e-6), (1e-4, 0.0, 1e6)):
        np.testing.assert_allclose(answers(*units), plain, atol=0.02)


def test_observations_are_left_alone_on_large_images_and_for_an_encoder_of_the_users():
    class Own(FlattenExtractor):
        pass

    assert evaluator(Counter()).policy.quantile_net.normalizer is not None
    for model in (
        evaluator(Counter(), normalize_observations=False),
        evaluator(Counter(), policy_kwargs={"features_extractor_class": Own}),
        evaluator(Noise(image_space(84, 84, 1)), policy="CnnPolicy"),
    ):
        assert model.policy.quantile_net.normalizer is None


def test_short_calls_and_a_loop_of_your_own_learn_what_one_long_call_does():
    whole, in_pieces, looped = (QRTD("MlpPolicy", Lottery(), Always(), seed=0, device="cpu") for _ in range(3))
    whole.learn(600)
    for _ in range(30):
        in_pieces.learn(20, reset_num_timesteps=False)
    env = Lottery()
    obs, _ = env.reset(seed=0)
    for _ in range(600):
        next_obs, reward, terminated, truncated, _ = env.step(0)
        looped.observe(obs, 0, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated else next_obs
    assert whole.value(1) == pytest.approx(0.5, abs=0.06)
    for model in (in_pieces, looped):
        np.testing.assert_allclose(model.quantiles(np.arange(2)), whole.quantiles(np.arange(2)), atol=0.01)


@pytest.mark.filterwarnings("ignore:learn.60. will make no update")
def test_short_calls_that_each_start_a_new_run_learn_too():
    model = QRTD("MlpPolicy", Lottery(), Always(), policy_kwargs={"n_quantiles": 4}, seed=0, device="cpu")
    for _ in range(30):
        model.learn(60)
    np.testing.assert_allclose(model.quantiles(1), [0.125, 0.375, 0.625, 0.875], atol=0.05)


def test_the_compiled_update_equals_the_eager_one_as_the_scale_grows():
    # A Huber threshold keeps the gradient continuous, so that rounding cannot flip it.
    eager, fast = (
        evaluator(Ring(), accelerate=mode, kappa=0.5, policy_kwargs=STEADY).learn(150) for mode in ("never", "always")
    )
    assert fast.plan.path != "eager"
    assert_same_weights(eager, fast, atol=1e-4)


# The agent


def test_the_agent_acts_from_the_first_step_and_is_asked_as_by_evaluate_policy():
    env, agent = Counter(length=3, start=5), Always(6)
    model = evaluator(env, agent, deterministic=True, train_freq=1).learn(5)
    model.learn(1, reset_num_timesteps=False).learn(1)
    observations, states, starts, flags = zip(*agent.calls, strict=True)
    assert env.actions == [6] * 7
    assert [obs[0, 1] for obs in observations] == [0, 1, 2, 0, 1, 2, 0]
    assert states == (None, 1, 2, 3, 4, 5, None)
    assert np.ravel(starts).tolist() == [True, False, False, True, False, False, True]
    assert set(flags) == {True}


@pytest.mark.parametrize(
    ("algorithm", "policy", "env"),
    [
        (PPO, "MlpPolicy", "Pendulum-v1"),
        (SAC, "MlpPolicy", "Pendulum-v1"),
        (DQN, "MlpPolicy", "CartPole-v1"),
        (RecurrentPPO, "MlpLstmPolicy", "CartPole-v1"),
        (RainbowDQN, "MlpPolicy", "CartPole-v1"),
        (REINFORCE, "MlpPolicy", "CartPole-v1"),
    ],
)
def test_any_agent_is_evaluated_and_left_unchanged(algorithm, policy, env):
    agent = algorithm(policy, env, seed=0, device="cpu")
    model = evaluator(make_vec_env(env, 2), agent)
    agent_before, before = weights(agent), weights(model)
    model.learn(60)
    assert has_changed(model, before)
    assert not has_changed(agent, agent_before)
    assert agent.num_timesteps == 0


@pytest.mark.parametrize(
    "make_env", [InvalidActionEnvDiscrete, InvalidActionEnvMultiDiscrete, InvalidActionEnvMultiBinary]
)
def test_an_agent_that_takes_masks_gets_the_envs(make_env):
    env = make_env([4, 4] if make_env is InvalidActionEnvMultiDiscrete else 4, n_invalid_actions=2)
    agent, given = MaskablePPO("MlpPolicy", env, seed=0, device="cpu"), []
    predict = agent.predict

    def spy(observation, state, episode_start, deterministic, action_masks=None):
        given.append(action_masks is not None and np.array_equal(action_masks[0], env.action_masks()))
        return predict(observation, state, episode_start, deterministic, action_masks)

    agent.predict = spy
    evaluator(env, agent).learn(40).learn(4, use_masking=False)
    assert given == [True] * 40 + [False] * 4


def test_an_agent_that_takes_no_masks_gets_none():
    model = evaluator(InvalidActionEnvDiscrete(4, n_invalid_actions=2)).learn(40)
    assert len(model.agent.calls) == 40
    with pytest.raises(ValueError, match=r"use_masking.*predict takes action_masks"):
        model.learn(4, use_masking=True)


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("CnnPolicy", image_space(36, 40, 3)),
        ("CnnPolicy", image_space(8, 10, 3)),
        ("MultiInputPolicy", spaces.Dict({"image": image_space(36, 40, 3), "cell": spaces.Discrete(3)})),
    ],
)
def test_a_scripted_agent_sees_images_as_the_env_draws_them(policy, space):
    model = evaluator(Noise(space), Always(2), policy).learn(40)
    seen, first = model.agent.calls[0][0], Noise(copy.deepcopy(space)).reset(seed=0)[0]
    np.testing.assert_equal({key: seen[key][0] for key in seen} if isinstance(seen, dict) else seen[0], first)
    assert model.quantiles(first).shape == (4,)
    assert model.value(first) != 0
    last = model.agent.calls[-1][0]
    for observation in (model.get_env().reset(), last):
        model.predict(observation)
        assert tree_map(np.shape, model.agent.calls[-1][0]) == tree_map(np.shape, last)


def test_an_agent_that_changes_its_observation_in_place_does_not_change_the_replay():
    class Centring(Always):
        def predict(self, observation, **kwargs):
            observation -= 100
            return super().predict(observation, **kwargs)

    assert evaluator(Counter(), Centring()).learn(8).replay_buffer.sample(16).observations.min() >= 0


def test_an_sb3_agent_on_images_is_accepted():
    env = Noise(image_space(36, 40, 3))
    assert (
        evaluator(env, PPO("CnnPolicy", env, n_steps=64, seed=0, device="cpu"), "CnnPolicy").learn(24)._n_updates == 1
    )


def test_predict_is_the_agents():
    model = evaluator(Counter(), Always(1))
    assert evaluate_policy(model, model.get_env(), n_eval_episodes=1) == (7, 0)
    assert model.get_env().get_attr("actions") == [[1] * 7]
    with pytest.raises(ValueError, match="does not act"):
        model.policy.predict(np.zeros(2))


def test_vec_normalize_must_be_frozen_and_then_returns_are_in_the_envs_units():
    env = VecNormalize(make_vec_env(Counter, env_kwargs={"length": 1, "first_episode": 1}))
    env.obs_rms.mean[:], env.obs_rms.var[:] = [0, -3], [1e6, 1]
    model = evaluator(env, gamma=0, learning_rate=lambda progress: 0.02 * progress)
    with pytest.raises(ValueError, match="training = False"):
        model.learn(4)
    env.training = False
    with pytest.raises(ValueError, match="norm_reward = False"):
        model.learn(4)
    env.norm_reward = False
    observation = model.learn(600).agent.calls[-1][0]
    assert observation[0, 1] == pytest.approx(3)
    assert model.value(observation[0]) == pytest.approx(1, abs=0.05)
    with pytest.warns(UserWarning, match="trained under VecNormalize"):
        evaluator(Counter(), PPO("MlpPolicy", env, seed=0, device="cpu")).learn(4)


# Files


def test_the_agent_is_not_saved_and_is_given_back_to_load(tmp_path):
    model, path = evaluator(Ring(), gamma=0.5).learn(100), tmp_path / "qrtd.zip"
    model.save(path)
    assert b'"agent"' not in zipfile.ZipFile(path).read("data")
    np.testing.assert_array_equal(QRTD.load(path, device="cpu").quantiles(2), model.quantiles(2))
    without = QRTD.load(path, Ring())
    for call in (lambda: without.learn(10), lambda: without.predict(0)):
        with pytest.raises(ValueError, match=r"QRTD.load\(path, env, agent=model\)"):
            call()
    with pytest.raises(ValueError, match="observation_space"):
        QRTD.load(path, Ring(), agent=PPO("MlpPolicy", "CartPole-v1", device="cpu"))
    loaded = QRTD.load(path, make_vec_env(Ring, 2), agent=Always()).learn(40, reset_num_timesteps=False)
    assert (len(loaded.agent.calls), loaded.gamma) == (20, 0.5)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    agent = RecurrentPPO("MlpLstmPolicy", Ring(), policy_kwargs={"lstm_hidden_size": 4}, seed=0, device="cpu")
    whole = evaluator(Ring(), agent).learn(120)
    broken = evaluator(Ring(), agent).learn(120, At(53))
    broken.save(tmp_path / "model")
    broken.save_replay_buffer(tmp_path / "buffer")
    th.manual_seed(1)
    resumed = QRTD.load(tmp_path / "model", broken.get_env(), "cpu", force_reset=False, agent=agent)
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert_same_weights(resumed.resume(), whole)
    np.testing.assert_equal(resumed._follower.agent_state, whole._follower.agent_state)


def test_the_policy_alone_can_be_saved_and_exported(tmp_path):
    model = evaluator("CartPole-v1").learn(100)
    obs = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
    model.policy.save(tmp_path / "policy.pth")
    policy = type(model.policy).load(tmp_path / "policy.pth", "cpu")
    np.testing.assert_array_equal(policy(th.tensor(obs)).detach(), model.quantiles(obs))
    export_onnx(model, tmp_path / "qrtd.onnx")
    quantiles, value = onnxruntime.InferenceSession(tmp_path / "qrtd.onnx").run(
        ["quantiles", "value"], {"observation": obs}
    )
    np.testing.assert_allclose(quantiles, model.quantiles(obs), atol=1e-4)
    np.testing.assert_allclose(value, model.value(obs), atol=1e-4)


# Bad input


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"agent": None}, "agent is None"),
        ({"agent": 3}, "agent .* predict"),
        ({"agent": PPO}, "agent .* predict"),
        ({"agent": SimpleNamespace(predict=lambda obs, deterministic: 0)}, "agent.predict must take .* 'state'"),
        ({"env": None}, "needs an env"),
        ({"env": Noise(spaces.Discrete(3, start=1))}, "TransformObservation"),
        ({"policy": DQN.policy_aliases["MlpPolicy"]}, "policy"),
        ({"policy": "CnnPolicy"}, "needs images"),
        ({"deterministic": "yes"}, "deterministic"),
        ({"kappa": -1}, "kappa"),
        ({"n_steps": 0}, "n_steps"),
        ({"gamma": 1.5}, "gamma"),
        ({"target_update_interval": 0}, "target_update_interval"),
        ({"policy_kwargs": {"n_quantiles": 0}}, "n_quantiles"),
        ({"policy_kwargs": {"normalize_observations": False}}, "normalize_observations is an argument"),
        ({"policy_kwargs": {"dueling": True}}, "dueling"),
    ],
)
def test_a_bad_argument_is_named(arguments, match):
    with pytest.raises(ValueError, match=match):
        QRTD(**{"policy": "MlpPolicy", "env": Ring(), "agent": Always()} | arguments)


def test_an_agent_for_other_spaces_is_refused():
    with pytest.raises(ValueError, match=r"agent's observation_space is Box.*env's is Discrete\(2\)"):
        evaluator(Lottery(), PPO("MlpPolicy", "CartPole-v1", device="cpu"))
    with pytest.raises(ValueError, match=r"agent's action_space is Discrete\(3\), but the env's is Discrete\(2\)"):
        evaluator(Lottery(), PPO("MlpPolicy", Noise(spaces.Discrete(2)), device="cpu"))


@pytest.mark.parametrize("answer", [np.zeros(1, int), (0, None)])
def test_an_answer_that_is_not_a_batch_and_a_state_is_refused(answer):
    agent = Always()
    agent.predict = lambda *args, **kwargs: answer
    with pytest.raises(ValueError, match=r"agent.predict returned .* shape \(1,\)"):
        evaluator(Ring(), agent).learn(4)


@pytest.mark.parametrize("alpha", [0, -0.1, 1.5, np.nan, None])
def test_a_cvar_level_outside_its_range_is_refused(alpha):
    with pytest.raises(ValueError, match=r"alpha .* \(0, 1\]"):
        evaluator(Ring()).cvar(0, alpha)


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (spaces.Discrete(4), 3, 4),
        (spaces.Discrete(4), np.array([0, 3]), np.array([0, -1])),
        (spaces.Discrete(4), np.array([1.0]), np.array([1.5])),
        (spaces.MultiDiscrete([2, 5]), np.array([1, 4]), np.array([2, 0])),
        (spaces.Dict(cell=spaces.Discrete(2)), {"cell": 1}, {"cell": 2}),
    ],
)
def test_a_discrete_state_that_the_space_lacks_is_refused(space, good, bad):
    model = evaluator(Noise(space), policy="MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy")
    for ask in (model.quantiles, model.value, partial(model.cvar, alpha=0.5), model.return_distribution):
        ask(good)
        with pytest.raises(ValueError, match=r"observation .*contains .* outside (Multi)?Discrete"):
            ask(bad)
