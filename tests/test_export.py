import copy

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ext import QRTD, REINFORCE, DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN, export_onnx
from tests.agents import has_changed, small, weights
from tests.envs import Counter, Noise, image_space

DICT = spaces.Dict(cell=spaces.Discrete(3), x=spaces.Box(-1, 1, (2,), np.float64))
MODELS = {
    "dqn on a dict": lambda: small(DoubleDuelingPERDQN, Noise(DICT), "MultiInputPolicy"),
    "qrdqn with a start": lambda: small(PrioritizedQRDQN, Counter(start=4)),
    "iqn with risk": lambda: small(RainbowDQN, Counter(), head="implicit", cvar_alpha=0.3),
    "reinforce with clipped actions": lambda: REINFORCE("MlpPolicy", "Pendulum-v1", learning_rate=0.5, seed=0),
}


@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_gives_the_models_own_answers_for_any_batch_size(name, tmp_path):
    model = MODELS[name]().learn(60)
    before = weights(model)
    export_onnx(model, tmp_path / "policy")
    assert not has_changed(model, before)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    model.observation_space.seed(0)
    for size in (1, 9):
        samples = [model.observation_space.sample() for _ in range(size)]
        is_dict = isinstance(samples[0], dict)
        obs = (
            {key: np.array([sample[key] for sample in samples]) for key in samples[0]} if is_dict else np.array(samples)
        )
        actions, *q_values = session.run(None, obs if is_dict else {"observation": obs})
        np.testing.assert_allclose(actions, model.predict(obs, deterministic=True)[0], atol=1e-4)
        if not isinstance(model, REINFORCE):
            # Rounding errors go with the largest terms of a sum, not with its result.
            expected = model.q_values(obs)
            np.testing.assert_allclose(q_values[0], expected, atol=1e-5 * max(np.abs(expected).max(), 1))


def exported(model, tmp_path, **arguments):
    export_onnx(model, tmp_path / "policy", **arguments)
    onnx.checker.check_model(tmp_path / "policy.onnx", full_check=True)
    return onnxruntime.InferenceSession(tmp_path / "policy.onnx")


def envs(space):
    env = DummyVecEnv([lambda: Noise(copy.deepcopy(space))] * 3)
    # VecNormalize writes to a Dict space, which Noise samples from.
    env.observation_space = copy.deepcopy(space)
    return env


def streams(env, raw_env):
    """The same steps as the model sees them, and as they are without VecNormalize."""
    env.seed(1), raw_env.seed(1)
    yield env.reset(), raw_env.reset()
    for _ in range(20):
        yield env.step(np.zeros(3, int))[0], raw_env.step(np.zeros(3, int))[0]


def feed(obs):
    return obs if isinstance(obs, dict) else {"observation": obs}


def frozen(env, **settings):
    """Statistics that differ from number to number, and clipping that comes into play."""
    env = VecNormalize(env, clip_obs=1.2, **settings)
    for _ in range(5):
        env.reset()
    env.training = False
    return env


FAR = spaces.Box(2400, 2500, (3,))
WRAPPED = {
    "stacked, then normalized": (lambda: FAR, lambda env: frozen(VecFrameStack(env, 3)), 3),
    "normalized, then stacked": (lambda: FAR, lambda env: VecFrameStack(frozen(env), 3), 3),
    "transposed, then normalized": (lambda: image_space(4, 5, 3), lambda env: frozen(VecTransposeImage(env)), 1),
    "some keys": (
        lambda: spaces.Dict(x=FAR, cell=spaces.Discrete(3), seen=image_space(4, 4, 3), depth=image_space(5, 5, 1)),
        lambda env: frozen(env, norm_obs_keys=["x", "depth"]),
        1,
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_raw_observations_give_what_the_model_gives_on_wrapped_ones(name, tmp_path):
    space, wrap, n_stack = WRAPPED[name]
    policy = "MultiInputPolicy" if isinstance(space(), spaces.Dict) else "MlpPolicy"
    model = small(DoubleDuelingPERDQN, wrap(envs(space())), policy)
    session, raw_env = exported(model, tmp_path), envs(space())
    for obs, raw in streams(model.get_env(), VecFrameStack(raw_env, n_stack) if n_stack > 1 else raw_env):
        np.testing.assert_allclose(session.run(["q_values"], feed(raw))[0], model.q_values(obs), atol=1e-5)


def test_n_frames_tells_a_frame_of_zeros_from_padding(tmp_path):
    normalizer = frozen(envs(spaces.Box(0, 5, (1,))))
    model = REINFORCE("MlpPolicy", VecFrameStack(normalizer, 2))
    model = QRTD("MlpPolicy", model.get_env(), model)
    model.policy.quantile_net.head.scale.fill_(1)
    raw = np.array([[0, 3], [0, 3]], np.float32)
    obs = normalizer.normalize_obs(raw) * [[1, 1], [0, 1]]
    quantiles = exported(model, tmp_path).run(["quantiles"], {"observation": raw, "n_frames": np.array([2, 1])})[0]
    np.testing.assert_allclose(quantiles, model.policy(model.policy.prepare(obs)[0]).detach().cpu(), atol=1e-5)
    with pytest.raises(ValueError, match="cannot apply to QRTD"):
        export_onnx(model, tmp_path / "policy", action_masks=True)


def test_a_model_loaded_without_its_statistics_needs_them(tmp_path):
    env = frozen(envs(FAR))
    small(RainbowDQN, env).learn(30).save(tmp_path / "model")
    env.save(tmp_path / "statistics.pkl")
    model, obs = RainbowDQN.load(tmp_path / "model"), env.reset()
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        export_onnx(model, tmp_path / "policy")
    with pytest.raises(ValueError, match="statistics of shape"):
        export_onnx(model, tmp_path / "policy", vec_normalize=frozen(envs(spaces.Box(0, 1, (1,)))))
    with pytest.raises(ValueError, match="cannot include what Custom"):
        export_onnx(model, tmp_path / "policy", vec_normalize=type("Custom", (VecFrameStack,), {})(env, 1))
    for source, given in ((tmp_path / "statistics.pkl", env.get_original_obs()), (False, obs)):
        q_values = exported(model, tmp_path, vec_normalize=source).run(["q_values"], feed(given))[0]
        np.testing.assert_allclose(q_values, model.q_values(obs), atol=1e-5)


def test_an_image_may_come_as_the_env_gives_it_or_channels_first(tmp_path):
    model = small(RainbowDQN, Noise(image_space(6, 8, 2)), "CnnPolicy")
    session, raw = exported(model, tmp_path), np.random.default_rng(0).integers(256, size=(5, 6, 8, 2), dtype=np.uint8)
    for images in (raw, raw.transpose(0, 3, 1, 2)):
        np.testing.assert_allclose(session.run(["q_values"], feed(images))[0], model.q_values(raw), atol=1e-5)
    with pytest.raises(Exception, match="Expand"):
        session.run(None, feed(raw.transpose(0, 3, 2, 1)))


class Masked(Counter):
    def action_masks(self):
        return np.arange(3) != self.steps % 3


def untrained_softmax(action_space):
    env = Counter()
    env.action_space = action_space
    return REINFORCE("MlpPolicy", env, seed=0)


@pytest.mark.parametrize(
    ("make", "width", "asked"),
    [
        (lambda: small(PrioritizedQRDQN, Masked(start=4), cvar_alpha=0.2).learn(30), 3, None),
        (lambda: REINFORCE("MlpPolicy", Masked(start=4), seed=0).learn(1), 3, None),
        (lambda: untrained_softmax(spaces.MultiDiscrete([3, 3])), 6, True),
        (lambda: untrained_softmax(spaces.MultiBinary(3)), 6, True),
    ],
)
def test_masks_are_obeyed_and_may_be_left_out(make, width, asked, tmp_path):
    model, rng = make(), np.random.default_rng(0)
    session = exported(model, tmp_path, action_masks=asked)
    obs = rng.uniform(0, 5, (30, 2)).astype(np.float32)
    masks = np.arange(width) != rng.integers(width, size=(30, 1))
    for given in ({"action_masks": masks}, {}):
        expected = model.predict(obs, deterministic=True, **given)[0]
        np.testing.assert_array_equal(session.run(["actions"], feed(obs) | given)[0], expected)
