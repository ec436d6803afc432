"""What works with stock DQN works with ours, and our buffer works in SB3's agents."""

import copy

import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, SimpleMultiObsEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from stable_baselines3.dqn import policies as stock_policies
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from sb3_ext import DoubleDuelingPERDQN, PrioritizedReplayBuffer, RainbowDQN
from tests.agents import STEADY, assert_same_weights, every_agent, every_path, has_changed, small, weights
from tests.envs import Counter


@every_agent
def test_sb3s_callbacks_and_tensorboard_work_under_vec_normalize(agent, tmp_path):
    env, eval_env = (VecNormalize(make_vec_env("CartPole-v1", 2)) for _ in range(2))
    patience = callbacks.StopTrainingOnNoModelImprovement(100)
    evaluation = callbacks.EvalCallback(eval_env, None, patience, 2, 20, best_model_save_path=tmp_path, verbose=0)
    checkpoints = callbacks.CheckpointCallback(1, tmp_path, save_replay_buffer=True, save_vecnormalize=True)
    every = [callbacks.EveryNTimesteps(50, checkpoints), callbacks.LogEveryNTimesteps(30), evaluation]
    model = small(agent, env, tensorboard_log=str(tmp_path))
    model.learn(10_000, [*every, callbacks.StopTrainingOnMaxEpisodes(4)], progress_bar=True)
    assert 60 < model.num_timesteps < 2000
    assert evaluate_policy(agent.load(tmp_path / "best_model"), eval_env, 2)[0] > 5
    assert len(list(tmp_path.glob("rl_model*_50_steps.*"))) == 3
    tags = EventAccumulator(str(tmp_path / f"{agent.__name__}_1")).Reload().Tags()["scalars"]
    assert {"train/mean_q", "train/per_beta", "eval/mean_reward", "rollout/ep_rew_mean"} <= set(tags)


def test_envs_in_other_processes_give_the_same_run():
    remote = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv)
    assert_same_weights(*(small(RainbowDQN, env).learn(100) for env in (remote, make_vec_env("CartPole-v1", 2))))
    remote.close()


class Regularised(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.unused = nn.Linear(1, 1)

    def forward(self, obs):
        return self.layers(obs)


@every_agent
def test_batch_norm_and_dropout_are_on_only_in_updates_and_reach_the_target_network(agent):
    model = small(agent, double_q=False, tau=0.1, policy_kwargs={"features_extractor_class": Regularised}).learn(60)
    online, target = (network.features_extractor.layers[1] for network in model.policy.networks)
    assert online.num_batches_tracked == model._n_updates
    assert target.running_mean.abs().sum() > 0
    before = weights(model)
    np.testing.assert_array_equal(model.q_values(np.ones(4)), model.q_values(np.ones(4)))
    model.predict(np.ones(4))
    assert not has_changed(model, before)


def test_an_extractor_may_keep_a_tensor_that_it_made_while_acting():
    class Caching(Regularised):
        scale = None

        def forward(self, obs):
            self.scale = th.full((8,), 0.5) if self.scale is None else self.scale
            return super().forward(obs) * self.scale

    model = small(RainbowDQN, policy_kwargs={"features_extractor_class": Caching})
    before = weights(model)
    assert has_changed(model.learn(40), before)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "weight_decay": 0.1, "betas": (0.5, 0.9)}])
def test_our_adam_step_is_torchs(options):
    class Unrecognised(th.optim.Adam):
        pass

    kwargs = (
        {"optimizer_class": cls, "optimizer_kwargs": options | {"eps": 1e-4}} for cls in (th.optim.Adam, Unrecognised)
    )
    assert_same_weights(*(small(RainbowDQN, max_grad_norm=0.1, policy_kwargs=k).learn(100) for k in kwargs), atol=1e-6)


@every_agent
def test_a_soft_target_update_moves_a_share_of_the_way(agent):
    model = small(agent, tau=0.25, target_update_interval=41, train_freq=20, learning_starts=0).learn(40)
    online, target = (network.parameters_to_vector() for network in model.policy.networks)
    model.learn(20, reset_num_timesteps=False)
    np.testing.assert_allclose(
        model.policy.networks[1].parameters_to_vector(), 0.75 * target + 0.25 * online, atol=1e-6
    )


@every_agent
def test_parameters_move_between_models_without_being_shared(agent):
    source, receiver = small(agent).learn(60), small(agent, seed=1).learn(30)
    receiver.set_parameters(source.get_parameters())
    assert_same_weights(source, receiver)
    receiver.learn(40)
    steps = [{state["step"].item() for state in m.policy.optimizer.state.values()} for m in (source, receiver)]
    assert steps == [{10}, {15}]


@every_agent
def test_a_policy_and_a_network_can_be_saved_alone(agent, tmp_path):
    model = small(agent).learn(60)
    obs = th.randn(20, 4)
    for part in (model.policy, model.policy.networks[0]):
        part.save(tmp_path / "part.pt")
        assert th.equal(type(part).load(tmp_path / "part.pt", device="cpu")(obs), part(obs))


def test_a_subclass_that_overrides_predict_or_train_is_obeyed():
    class Stubborn(DoubleDuelingPERDQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return np.array([2]), state

        train = DQN.train

    env = Counter()
    model = small(Stubborn, env, per_mode="uniform")
    before = weights(model)
    assert has_changed(model.learn(60), before)
    assert set(env.actions[20:]) == {2}
    assert "train/mean_q" not in model.logger.name_to_value


def test_stock_policy_classes_and_their_subclasses_are_adapted_or_refused(tmp_path):
    class Preset(stock_policies.DQNPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, activation_fn=nn.Tanh)

    class OwnNetwork(stock_policies.DQNPolicy):
        def make_q_net(self):
            return super().make_q_net()

    assert small(RainbowDQN, policy=stock_policies.MlpPolicy).q_net.dueling
    small(RainbowDQN, policy=Preset).learn(40).save(tmp_path / "model")
    network = RainbowDQN.load(tmp_path / "model").q_net
    assert (network.dueling, network.activation_fn) == (True, nn.Tanh)
    with pytest.raises(ValueError, match="OwnNetwork"):
        small(RainbowDQN, policy=OwnNetwork)


@every_agent
@pytest.mark.parametrize(
    ("buffer", "env", "policy"),
    [
        (ReplayBuffer, Counter, "MlpPolicy"),
        (NStepReplayBuffer, Counter, "MlpPolicy"),
        (DictReplayBuffer, SimpleMultiObsEnv, "MultiInputPolicy"),
        (HerReplayBuffer, lambda: BitFlippingEnv(3, max_steps=3), "MultiInputPolicy"),
    ],
)
def test_sb3s_buffers_work_in_our_agents(agent, buffer, env, policy, tmp_path):
    model = small(agent, env(), policy, replay_buffer_class=buffer).learn(40)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    before = weights(model)
    assert has_changed(model.learn(40, reset_num_timesteps=False), before)
    assert (type(model.replay_buffer), model.replay_buffer.size(), model.per_mode) == (buffer, 80, "uniform")


@every_path
def test_a_subclass_of_our_buffer_is_asked_for_its_batches(accelerate):
    class Counting(PrioritizedReplayBuffer):
        n_batches = 0

        def sample(self, batch_size, env=None):
            self.n_batches += 1
            return super().sample(batch_size, env)

    buffer = small(DoubleDuelingPERDQN, replay_buffer_class=Counting, accelerate=accelerate).learn(60).replay_buffer
    assert buffer.n_batches == 10
    assert len(np.unique(buffer.priorities)) > 10


@pytest.mark.parametrize(
    ("stock", "env"), [(DQN, "CartPole-v1"), (QRDQN, "CartPole-v1"), (SAC, "Pendulum-v1"), (TD3, "Pendulum-v1")]
)
def test_our_buffer_works_in_stock_agents_and_says_that_they_do_not_prioritize(stock, env, tmp_path):
    model = stock(
        "MlpPolicy",
        env,
        learning_starts=20,
        batch_size=8,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs={"n_steps": 3},
        policy_kwargs={"net_arch": [8]},
        seed=0,
    )
    before = weights(model)
    with pytest.warns(UserWarning, match="update_priorities is never called"):
        model.learn(60)
    assert has_changed(model, before)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.sample(200).discounts.min() == pytest.approx(0.99**3)


@every_path
def test_a_deep_copy_of_a_model_learns_on_its_own(accelerate):
    original = small(DoubleDuelingPERDQN, accelerate=accelerate, policy_kwargs=STEADY).learn(60)
    before = weights(original)
    twin = copy.deepcopy(original).learn(60, reset_num_timesteps=False)
    assert not has_changed(original, before)
    assert_same_weights(twin, original.learn(60, reset_num_timesteps=False))


def test_a_model_whose_optimizer_was_built_on_the_whole_policy_loads(tmp_path):
    model = small(DoubleDuelingPERDQN)
    model.policy.optimizer = th.optim.Adam(model.policy.parameters())
    model.learn(40).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="truncated the optimizer state"):
        assert_same_weights(DoubleDuelingPERDQN.load(tmp_path / "model"), model)


def test_weights_that_lack_a_part_of_the_average_are_no_exact_match():
    model = small(DoubleDuelingPERDQN).learn(40)
    parameters = model.get_parameters()
    parameters["policy"].popitem()
    with pytest.raises(RuntimeError, match="averaged_net"):
        model.set_parameters(parameters)
