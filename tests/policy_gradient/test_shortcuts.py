"""The quick ways to act and to update give what plain torch gives."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext.acceleration.recorded import Recorded
from sb3_ext.policy_gradient import REINFORCE, rollout, sampler
from tests.policy_gradient.envs import AnySpaces, weights

BOXES = spaces.Dict(a=spaces.Box(-9, 9, (2, 2)), b=spaces.Box(0, 1, (3,), np.float64))


@pytest.mark.parametrize(
    ("observations", "actions", "policy_kwargs", "n_envs"),
    [
        (BOXES["b"], spaces.Discrete(3, start=-5), {}, 1),
        (BOXES["a"], spaces.Box(-1, 1, (2,)), {}, 3),
        (BOXES, spaces.Discrete(3), {"activation_fn": th.nn.ReLU, "bias": False}, 2),
        (BOXES["b"], spaces.Discrete(3), {"activation_fn": th.nn.GELU}, 1),
    ],
)
def test_a_recording_acts_as_eager_torch_does(monkeypatch, observations, actions, policy_kwargs, n_envs):
    monkeypatch.setitem(sampler.CALLS_TO_REPAY, "recorded", 0)
    env = make_vec_env(lambda: AnySpaces(observations, actions), n_envs)
    name = "MultiInputPolicy" if observations is BOXES else "MlpPolicy"
    model = REINFORCE(name, env, n_episodes=3, policy_kwargs=policy_kwargs, seed=0, device="cpu").learn(20)
    policy, actor = model.policy, model._runner._built["act"][2]._actor
    assert isinstance(actor._act, Recorded)
    policy.action_net.weight.data = th.randn_like(policy.action_net.weight)
    for size in np.logspace(-2, 4, 30):
        obs = env.reset()
        obs = {key: size * part for key, part in obs.items()} if isinstance(obs, dict) else -size * obs
        noise = policy.draw_noise(np.random.default_rng(int(size)), n_envs)
        expected = policy.act(policy.obs_to_tensor(obs)[0], th.tensor(noise).float()).detach()
        np.testing.assert_allclose(actor(obs, noise, None), expected, atol=1e-4)


def test_the_quick_tanh_gives_the_same_updates(monkeypatch):
    def trained():
        policy_kwargs = {"optimizer_class": th.optim.SGD}
        return weights(REINFORCE("MlpPolicy", "CartPole-v1", 0.1, 20, policy_kwargs=policy_kwargs, seed=0).learn(700))

    quick = trained()
    monkeypatch.setattr(rollout, "_QuickTanh", th.overrides.BaseTorchFunctionMode)
    np.testing.assert_allclose(quick, trained(), atol=1e-5)
