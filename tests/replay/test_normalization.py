import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import DoubleDuelingPERDQN
from sb3_ext.replay.normalization import HostNormalizer, StagedNormalizer
from tests.agents import At, built, has_changed, small, weights
from tests.envs import Noise

BOX = spaces.Box(1e4, 1e4 + 5, (2, 3), np.float64)
DICT = spaces.Dict(x=BOX, y=spaces.Box(-9, 9, (1,)), cell=spaces.Discrete(4))


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (BOX, {}),
        (BOX, {"clip_obs": 0.5, "clip_reward": 0.3, "epsilon": 0.1}),
        (BOX, {"norm_obs": False}),
        (BOX, {"norm_reward": False}),
        (DICT, {"norm_obs_keys": ["x"]}),
    ],
)
def test_the_tensor_form_gives_what_vec_normalize_gives(space, options):
    env = VecNormalize(make_vec_env(Noise, 4, seed=0, env_kwargs={"observation_space": space}), **options)
    staged, host = StagedNormalizer(env, th.device("cpu")), HostNormalizer(env)
    env.reset()
    for _ in range(20):
        env.step(np.array([0, 1, 2, 2]))
    staged.push()
    raw = env.get_original_obs()
    obs = {key: th.tensor(part) for key, part in raw.items()} if space is DICT else th.tensor(raw)
    th.testing.assert_close(staged.observations(obs), host.observations(obs))
    th.testing.assert_close(staged.rewards(th.arange(5.0)), host.rewards(th.arange(5.0)))


def test_a_subclass_that_normalises_in_its_own_way_is_obeyed():
    class Blind(VecNormalize):
        def normalize_obs(self, obs):
            return np.zeros_like(obs)

    model = small(DoubleDuelingPERDQN, Blind(make_vec_env("CartPole-v1")))
    before = weights(model)
    model.learn(40)
    assert has_changed(model, before)
    assert th.equal(model.q_net.q_net[0].weight, before["q_net.q_net.0.weight"])


@pytest.mark.parametrize("switch", ["norm_obs", "norm_reward"])
def test_turning_normalisation_off_in_mid_run_reaches_the_batches(switch):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model = small(DoubleDuelingPERDQN, env).learn(60, At(40, lambda _: setattr(env, switch, False)))
    scaling, values = built(model, "update")._scaling, th.full((1, 4), 50.0)
    assert th.equal(scaling.observations(values), values) == (switch == "norm_obs")
    assert th.equal(scaling.rewards(values), values) == (switch == "norm_reward")
