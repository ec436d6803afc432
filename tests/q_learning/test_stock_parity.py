import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from sb3_ext import AS_PUBLISHED, DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from tests.agents import assert_same_weights, has_changed, weights
from tests.envs import Noise, image_space

OFF = {"double_q": False, "dueling": False, "noisy": False, "per_mode": "uniform", **AS_PUBLISHED}
SHARED = {
    "learning_rate": 1e-3,
    "batch_size": 16,
    "buffer_size": 100,
    "learning_starts": 100,
    "seed": 1,
    "device": "cpu",
}
PAIRS = [
    (DQN, DoubleDuelingPERDQN, {"td_loss": "huber"}),
    (DQN, RainbowDQN, {"td_loss": "huber", "head": "scalar"}),
    (QRDQN, PrioritizedQRDQN, {}),
]


def train_alike(stock, ours):
    for model in (stock, ours):
        model.learn(60)
    ours.policy.load_state_dict(stock.policy.state_dict())
    ours.replay_buffer = stock.replay_buffer
    before = weights(ours)
    for model in (stock, ours):
        np.random.seed(0)
        model.train(gradient_steps=5, batch_size=16)
    assert has_changed(ours, before)
    assert ours.logger.name_to_value["train/loss"] == pytest.approx(stock.logger.name_to_value["train/loss"], rel=1e-4)
    assert_same_weights(stock, ours, atol=2e-5)


@pytest.mark.parametrize(("stock", "ours", "extra"), PAIRS)
@pytest.mark.parametrize(("n_steps", "buffer"), [(1, ReplayBuffer), (3, NStepReplayBuffer)])
def test_with_every_switch_off_an_update_is_the_stock_one(stock, ours, extra, n_steps, buffer):
    shared = SHARED | {"n_steps": n_steps, "max_grad_norm": 0.5, "policy_kwargs": {"net_arch": [32, 32]}}
    if stock is QRDQN:
        adam = {"optimizer_class": th.optim.Adam, "optimizer_kwargs": {"eps": 1e-4}}
        shared["policy_kwargs"] |= {"n_quantiles": 20, **adam}
    model = ours("MlpPolicy", "CartPole-v1", replay_buffer_class=buffer, **OFF, **extra, **shared)
    train_alike(stock("MlpPolicy", "CartPole-v1", **shared), model)


@pytest.mark.parametrize(("stock", "ours", "extra"), PAIRS[::2])
def test_a_compiled_update_on_images_is_the_stock_one_too(stock, ours, extra):
    def arguments():
        optimizer = {"optimizer_class": th.optim.Adam, "optimizer_kwargs": {"eps": 1e-4}}
        return {"policy": "CnnPolicy", "env": Noise(image_space(2, 36, 36)), "policy_kwargs": optimizer, **SHARED}

    path = "always" if stock is DQN else "never"
    train_alike(
        stock(**arguments()), ours(**arguments(), replay_buffer_class=ReplayBuffer, accelerate=path, **OFF, **extra)
    )


def test_our_buffer_gives_the_stock_update_on_the_same_transition():
    shared = SHARED | {"buffer_size": 1, "gamma": 0.7, "n_steps": 1, "policy_kwargs": {"net_arch": [32]}}
    stock = DQN("MlpPolicy", "CartPole-v1", **shared).learn(4)
    ours = DoubleDuelingPERDQN("MlpPolicy", "CartPole-v1", td_loss="huber", **OFF, **shared).learn(4)
    for model in (stock, ours):
        model.replay_buffer.add(np.ones((1, 4)), -np.ones((1, 4)), np.ones(1), np.ones(1), np.zeros(1), [{}])
        model.train(gradient_steps=3, batch_size=4)
    assert_same_weights(stock, ours, atol=1e-6)


def test_the_networks_are_where_the_parents_have_them():
    obs = th.zeros(5, 4)
    rainbow = RainbowDQN("MlpPolicy", "CartPole-v1", device="cpu")
    assert isinstance(rainbow, DQN)
    assert rainbow.q_net(obs).shape == rainbow.q_net_target(obs).shape == (5, 2)
    qrdqn = PrioritizedQRDQN("MlpPolicy", "CartPole-v1", policy_kwargs={"n_quantiles": 7}, device="cpu")
    assert isinstance(qrdqn, QRDQN)
    assert qrdqn.quantile_net(obs).shape == qrdqn.quantile_net_target(obs).shape == (5, qrdqn.n_quantiles, 2)
