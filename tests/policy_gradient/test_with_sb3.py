import numpy as np
import pytest
import torch as th
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from torch import nn

from sb3_ext.policy_gradient import REINFORCE, LinearSoftmaxPolicy, SoftmaxPolicy
from tests.policy_gradient.envs import AnySpaces, Bandit, Calls, Counter, Masked, stop_at, weights


def test_sb3s_callbacks_evaluate_and_stop_the_run(tmp_path):
    stop = callbacks.StopTrainingOnRewardThreshold(1.0)
    evaluation = callbacks.EvalCallback(Monitor(Bandit()), stop, eval_freq=50, best_model_save_path=tmp_path, verbose=0)
    model = REINFORCE("MlpPolicy", Bandit(), n_episodes=10, seed=0).learn(1000, evaluation, progress_bar=True)
    assert model.num_timesteps == 50
    assert REINFORCE.load(tmp_path / "best_model").predict(np.ones(1), deterministic=True)[0] == 0
    assert REINFORCE("MlpPolicy", Counter()).learn(1000, callbacks.StopTrainingOnMaxEpisodes(4)).num_timesteps == 12


def test_a_callback_sees_the_step_before_it_is_stored_and_may_change_its_reward():
    def double(callback):
        assert callback.model._last_obs + 1 == callback.locals["rewards"]
        assert {"new_obs", "actions", "clipped_actions", "dones", "infos", "n_steps"} <= set(callback.locals)
        callback.locals["rewards"] *= 2

    assert REINFORCE("MlpPolicy", Counter()).learn(1, Calls(double)).rollout_buffer.rewards.tolist() == [2, 4, 6]


def test_the_logger_gets_a2cs_keys(tmp_path):
    model = REINFORCE("MlpPolicy", AnySpaces(), n_episodes=4, log_gradient_variance=True, seed=0)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(60)
    keys = set((tmp_path / "progress.csv").read_text().splitlines()[0].split(","))
    names = "policy_loss value_loss entropy_loss explained_variance learning_rate n_updates gradient_variance"
    assert {"rollout/ep_rew_mean", "time/fps", *(f"train/{name}" for name in names.split())} <= keys


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"env": None}, "needs an env"),
        ({"policy_kwargs": {"features": th.ones_like}}, "features .* LinearSoftmaxPolicy"),
        ({"policy": LinearSoftmaxPolicy, "policy_kwargs": {"features": th.ones_like, "std": 1}}, "std .* Box"),
    ],
)
def test_a_missing_env_or_another_policys_argument_is_named(arguments, match):
    with pytest.raises(ValueError, match=match):
        REINFORCE(**{"policy": "MlpPolicy", "env": Bandit()} | arguments)


def test_the_schedule_never_goes_below_its_end():
    model = REINFORCE("MlpPolicy", Counter(7), learning_rate=lambda remaining: remaining, n_episodes=1).learn(10)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0


def test_repeated_learn_calls_make_one_run():
    def make():
        return REINFORCE("MlpPolicy", make_vec_env(AnySpaces, 2), 1e-3, n_episodes=4, seed=0)

    model = make()
    for _ in range(3):
        model.learn(1, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(model), weights(make().learn(model.num_timesteps)))


def test_subprocesses_give_the_same_run():
    def run(**vectorizer):
        env = make_vec_env("CartPole-v1", 2, **vectorizer)
        model = REINFORCE("MlpPolicy", env, n_episodes=4, seed=0).learn(300)
        env.close()
        return weights(model)

    np.testing.assert_array_equal(run(vec_env_cls=SubprocVecEnv), run())


def test_the_update_sees_normalized_observations_as_the_policy_did():
    seen = []
    model = REINFORCE("MlpPolicy", VecNormalize(make_vec_env(Counter)), n_episodes=3)
    model.learn(1, Calls(lambda _: seen.append(model._last_obs.item())))
    assert model.rollout_buffer.observations.ravel().tolist() == seen and min(seen) < 0


def test_stacked_frames_are_stored_before_a_reset_overwrites_them():
    model = REINFORCE("MlpPolicy", VecFrameStack(make_vec_env(Counter), 2), n_episodes=2).learn(4, stop_at(2))
    model.set_env(model.env)
    buffer = model.resume().rollout_buffer
    assert buffer.observations.tolist() == [[0, 0], [0, 1], [0, 0], [0, 1], [1, 2]]
    assert buffer.final_observations()[1].tolist() == [[1, 2]]


class Regularized(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.1))

    def forward(self, obs):
        return self.layers(obs)


@pytest.mark.parametrize("shared", [False, True])
def test_batch_norm_dropout_and_another_optimizer_train(shared):
    policy_kwargs = {
        "features_extractor_class": Regularized,
        "share_features_extractor": shared,
        "optimizer_class": th.optim.RMSprop,
        "optimizer_kwargs": {"alpha": np.float64(0.9)},
    }
    model = REINFORCE(
        "MlpPolicy", AnySpaces(), n_episodes=1, optimal_baseline=True, policy_kwargs=policy_kwargs, seed=0
    )
    model.learn(100, Calls(lambda _: pytest.fail("acting in train mode") if model.policy.training else None))
    assert model.policy.features_extractor.layers[1].num_batches_tracked > 0
    assert np.isfinite(weights(model)).all()


class OwnPolicy(ActorCriticPolicy):
    pass


class NeverTheFirstArm(SoftmaxPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return self.action_dist.proba_distribution(self.action_net(latent_pi) - th.tensor([1e4, 0, 0]))


def test_any_actor_critic_policy_learns():
    model = REINFORCE(OwnPolicy, Bandit((0.0, 1.0)), n_episodes=10, optimal_baseline=True, seed=0).learn(300)
    assert model.policy.get_distribution(th.ones(1, 1)).distribution.probs[0, 1] > 0.9


def test_a_subclass_that_changes_the_distribution_is_obeyed():
    model = REINFORCE(NeverTheFirstArm, Bandit((1.0, 0.0, 0.0)), n_episodes=50, seed=0)
    assert model.predict(np.ones(1), deterministic=True)[0] != 0
    assert set(model.learn(1).rollout_buffer.actions) == {1, 2}
    with pytest.raises(ValueError, match="use_masking=False"):
        REINFORCE(NeverTheFirstArm, Masked()).learn(1)


def test_a_subclass_can_write_its_own_train_on_the_buffer():
    class Textbook(REINFORCE):
        def train(self):
            (batch,) = self.rollout_buffer.get()
            log_probs = self.policy.evaluate_actions(batch.observations, batch.actions.long().flatten())[1]
            self.policy.optimizer.zero_grad()
            (-(batch.returns * log_probs).sum() / self.n_episodes).backward()
            self.policy.optimizer.step()

    def run(algorithm):
        return weights(
            algorithm("MlpPolicy", AnySpaces(), 1e-3, 4, baseline="none", normalize_returns=False, seed=0).learn(80)
        )

    np.testing.assert_allclose(run(Textbook), run(REINFORCE), atol=1e-5)


def test_predict_leaves_training_mode():
    model = REINFORCE("MlpPolicy", AnySpaces(), n_episodes=4, policy_kwargs={"features_extractor_class": Regularized})
    for _ in range(2):
        assert model.learn(1).policy.training
        model.predict(np.zeros(3))
        assert not any(module.training for module in model.policy.modules())
