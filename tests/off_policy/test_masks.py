import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import DoubleDuelingPERDQN, RainbowDQN
from tests.agents import every_agent, small
from tests.envs import Counter


class Forbidding(Counter):
    """Forbids action ``steps % 3``, and counts the times that it is taken."""

    violations = 0

    def __init__(self, reports_final_mask=False):
        super().__init__(start=2)
        self.reports_final_mask = reports_final_mask

    def action_masks(self):
        return np.arange(3) != self.steps % 3

    def step(self, action):
        self.violations += not self.action_masks()[action - 2]
        *result, _ = super().step(action)
        return *result, {"action_mask": self.action_masks().astype(np.int8)} if self.reports_final_mask else {}


@every_agent
def test_a_forbidden_action_is_never_taken_in_learning_or_maskable_evaluation(agent, device):
    env = make_vec_env(Forbidding, 2)
    model = small(agent, env, exploration_final_eps=0.5, device=device).learn(200)
    for deterministic in (False, True):
        evaluate_policy(model, env, 6, deterministic=deterministic)
    assert env.get_attr("violations") == [0, 0]
    model.learn(50, use_masking=False)
    assert min(env.get_attr("violations")) > 0


@pytest.mark.parametrize("reports_final_mask", [False, True])
def test_the_bootstrap_mask_belongs_to_the_windows_last_observation(reports_final_mask):
    batch = small(RainbowDQN, Forbidding(reports_final_mask)).learn(60).replay_buffer.sample(500)
    steps = batch.next_observations[:, 1:].numpy()
    expected = (np.arange(3) != steps % 3) | ((steps == 7) & (not reports_final_mask))
    np.testing.assert_array_equal(batch.next_action_masks, expected)


def test_masks_that_cannot_be_honoured_are_refused():
    with pytest.raises(ValueError, match="use_masking=False"):
        small(RainbowDQN, Forbidding(), replay_buffer_class=ReplayBuffer).learn(10)
    with pytest.raises(ValueError, match="action_masks"):
        small(RainbowDQN).learn(10, use_masking=True)
    for masks, message in (([0, 0], "forbids every action"), ([1, 1, 1], "shape"), ([0, -np.inf], "true or 1")):
        with pytest.raises(ValueError, match=message):
            small(RainbowDQN).predict(np.zeros(4), action_masks=np.array(masks))


def test_on_taxi_a_masked_agent_makes_no_illegal_move():
    def allowed(env):
        return env.unwrapped.action_mask(env.unwrapped.s)

    class Strict(gym.Wrapper):
        def step(self, action):
            assert allowed(self)[action]
            return super().step(action)

    model = small(DoubleDuelingPERDQN, ActionMasker(Strict(gym.make("Taxi-v4")), allowed), buffer_size=1000).learn(1000)
    assert model.replay_buffer.rewards.min() == -1
