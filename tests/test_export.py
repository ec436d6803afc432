import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

from sb3_ext import REINFORCE, DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN, export_onnx
from tests.agents import has_changed, small, weights
from tests.envs import Counter, Noise, image_space

DICT = spaces.Dict(cell=spaces.Discrete(3), x=spaces.Box(-1, 1, (2,), np.float64))
MODELS = {
    "rainbow on images": lambda: small(RainbowDQN, Noise(image_space(2, 8, 8)), "CnnPolicy"),
    "dqn on a dict": lambda: small(DoubleDuelingPERDQN, Noise(DICT), "MultiInputPolicy"),
    "qrdqn with a start": lambda: small(PrioritizedQRDQN, Counter(start=4)),
    "iqn with risk": lambda: small(RainbowDQN, Counter(), head="implicit", cvar_alpha=0.3),
    "reinforce": lambda: REINFORCE("MlpPolicy", Counter(start=4), seed=0),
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
