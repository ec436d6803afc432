"""``recurrent=True``. The oracle is the network stepped by hand through each episode, as ``predict`` does."""

import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import QRTD, DoubleDuelingPERDQN, PrioritizedReplayBuffer, RainbowDQN, Transitions, export_onnx
from sb3_ext.nn.memory import SIZE, Memory
from sb3_ext.off_policy import recollection
from sb3_ext.q_learning.config import q_learning_objective
from sb3_ext.q_learning.heads import HEADS
from sb3_ext.replay.sequences import sequence_errors
from tests.agents import STEADY, At, assert_same_weights, every_agent, has_changed, reloaded, small, weights
from tests.envs import Counter, Noise, image_space

SHORT = {"recurrent": True, "sequence_length": 8, "n_steps": 3, "batch_size": 3}


class Cue(gym.Env):
    """The first observation names the action that the sixth step pays for. Without a memory the best score is 0."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 6
        return 2 + (self.steps == 5), ended * (2.0 * (action == self.cue) - 1), ended, False, {}


def test_a_step_is_a_complex_product_and_a_sum():
    th.manual_seed(0)
    memory, features, state = Memory(3), th.randn(1, 3), th.cat([th.randn(1, SIZE), th.ones(1, 1)], dim=1)
    blank = th.cat([th.zeros(1, SIZE), th.ones(1, 1)], dim=1)
    carried = (memory(features, state) - memory(features, blank))[0, :SIZE]

    def as_complex(values):
        return th.complex(values[: SIZE // 2], -values[SIZE // 2 : SIZE].flip(0))

    factor = th.polar((-1.8 * memory.decay.sigmoid()).exp(), memory.angle)
    th.testing.assert_close(as_complex(carried), factor * as_complex(state[0]))


@pytest.mark.parametrize("n_steps", [1, 7, 64, 150])
@pytest.mark.parametrize("decay", [None, -30.0, 30.0])
def test_an_unrolled_pass_has_the_states_and_gradients_of_single_steps(n_steps, decay):
    th.manual_seed(n_steps)
    memory, features = Memory(3), th.randn(2, n_steps, 3)
    if decay is not None:
        memory.decay.data.fill_(decay)
    starts, first = (th.rand(2, n_steps) < 0.05).float(), th.cat([th.randn(2, SIZE), th.ones(2, 1)], dim=1)
    states, state = [], first
    for step in range(n_steps):
        states.append(state := memory(features[:, step], state * (1 - starts[:, step, None])))
    results = memory.unroll(features, starts, first), th.stack(states, dim=1)
    th.testing.assert_close(*results, atol=2e-4, rtol=1e-3)
    pull = th.randn_like(results[0]) / n_steps
    gradients = [th.autograd.grad((result * pull).sum(), list(memory.parameters())) for result in results]
    assert all(gradient.isfinite().all() for gradient in gradients[0])
    th.testing.assert_close(*gradients, atol=2e-3, rtol=1e-2)


def random_history(seed, n_envs, n_rows, n_added, **settings):
    """A model whose buffer was filled by hand, and for each stored item what a naive pass over its episode gives."""
    rng, space = np.random.default_rng(seed), spaces.Box(-1, 1, (2,))
    model = DoubleDuelingPERDQN.from_spaces(
        "MlpPolicy", space, spaces.Discrete(3), n_envs, buffer_size=n_rows * n_envs, learning_rate=0, seed=seed,
        normalize_observations=False, normalize_returns=False, gamma=0.5, device="cpu", **SHORT | settings,
    )  # fmt: skip
    network, truth, state = model.policy.networks[0], {}, None
    obs, starts = rng.normal(size=(n_envs, 2)).astype(np.float32), np.ones(n_envs, bool)
    for row in range(n_added):
        following, first = rng.normal(size=(2, n_envs, 2)).astype(np.float32)
        actions, rewards = rng.integers(3, size=n_envs), rng.normal(size=n_envs)
        dones, limits = rng.random(n_envs) < 0.1, rng.random(n_envs) < 0.5
        infos = [{"TimeLimit.truncated": limit} for limit in dones & limits]
        model.replay_buffer.add(obs, following, actions, rewards, dones, infos)
        before = state and (state[0] * ~starts[:, None],)
        q, state = model.q_values(obs, before), model.predict(obs, state, starts, deterministic=True)[1]
        future = model.q_values(following, state).max(axis=1) * ~(dones & ~limits)
        for env in range(n_envs):
            truth[row, env] = {"q": q[env, actions[env]], "r": rewards[env], "next": future[env], "done": dones[env]}
        obs, starts = np.where(dones[:, None], first, following), dones
        if row % 5 == 4 or row == n_added - 1:
            model._source(model.replay_buffer, 1)
            recollection.catch_up(model.replay_buffer, network, None, anew=row % 15 == 14)
    return model, truth


@pytest.mark.parametrize(("n_envs", "n_rows", "n_added"), [(1, 100, 43), (3, 21, 21), (2, 21, 58), (2, 20, 61)])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_sequences_give_the_values_and_targets_of_acting_step_by_step(n_envs, n_rows, n_added, n_steps, monkeypatch):
    monkeypatch.setattr(recollection, "_STEPS_A_PASS", 12)
    model, truth = random_history(n_added, n_envs, n_rows, n_added, n_steps=n_steps)
    buffer = model.replay_buffer
    batch = buffer.sample(300, rng=np.random.default_rng(0), sequences=buffer.sequences)
    discounts = (1 - batch.dones) * (0.5 if batch.discounts is None else batch.discounts)
    _, errors, values = q_learning_objective(model.config, model.policy.networks, 2400).loss(batch, discounts, {})

    learned = set()
    for place in batch.weights[:, 0].nonzero()[:, 0].tolist():
        slot, env = divmod(batch.indices[place].item(), n_envs)
        first = last = max(row for row in range(n_added) if row % n_rows == slot)
        while last - first + 1 < n_steps and not truth[last, env]["done"] and last + 1 < n_added:
            last += 1
        target = sum(0.5 ** (row - first) * truth[row, env]["r"] for row in range(first, last + 1))
        target += 0.5 ** (last - first + 1) * truth[last, env]["next"]
        assert values[place].item() == pytest.approx(truth[first, env]["q"], abs=1e-4)
        assert errors[place].item() == pytest.approx(abs(target - truth[first, env]["q"]), abs=1e-4)
        learned.add((first, env))
    # Only the oldest few steps have nothing before them for a burn-in.
    assert learned >= {key for key in truth if key[0] >= max(n_added - n_rows + 4, 0)}


def test_the_logged_forecasts_use_the_memory():
    model, truth = random_history(0, 2, 30, 29)
    buffer, network, indices = model.replay_buffer, model.policy.networks[0], np.arange(58)
    q = network.distribution(recollection.recalled(buffer, network, None, indices)).mean().detach().numpy()
    np.testing.assert_allclose(q[indices, buffer.actions.ravel()[:58]], [t["q"] for t in truth.values()], atol=1e-4)


def test_a_sequences_error_is_mostly_its_largest():
    errors = sequence_errors(th.tensor([9.0, 1, 3, 2, 2, 2]), th.tensor([0.0, 1, 1, 0, 0, 0]), 3)
    assert errors.tolist() == pytest.approx([0.9 * 3 + 0.1 * 2] * 3 + [0] * 3)


@every_agent
def test_it_learns_what_only_a_memory_can(agent):
    settings = {"recurrent": True, "sequence_length": 16, "train_freq": 8, "learning_starts": 200, "buffer_size": 2000}
    model = small(agent, Cue(), policy_kwargs={"net_arch": [128]}, **settings).learn(1600)
    assert evaluate_policy(model, make_vec_env(Cue, 4, seed=1), 40)[0] == 1


@pytest.mark.parametrize("head", HEADS)
def test_every_head_takes_the_fast_paths(head, records_at_once, traced_not_compiled):
    switches = {"head": head, "munchausen": head == "implicit", "per_mode": "rank" if head == "scalar" else None}
    eager, *fast = (
        small(RainbowDQN, accelerate=mode, policy_kwargs=STEADY, **SHORT, **switches).learn(48)
        for mode in ("never", "auto", "always")
    )
    assert [model.plan.path for model in fast] == ["recorded", "compiled"]
    for model in fast:
        assert_same_weights(model, eager, atol=5e-5)


def test_frames_are_stored_once_and_dicts_are_taken():
    env = Noise(spaces.Dict(image=image_space(1, 36, 36), cell=spaces.Discrete(3)))
    model = small(RainbowDQN, env, "MultiInputPolicy", augment=True, **SHORT)
    before = weights(model)
    assert has_changed(model.learn(40), before)
    assert model.replay_buffer.storage.pools["image"]._n_used <= 41 + model._episode_num


def test_a_saved_run_resumes_exactly():
    whole, part = (small(RainbowDQN, make_vec_env(Counter, 2), buffer_size=50, **SHORT) for _ in range(2))
    whole.learn(160)
    assert_same_weights(reloaded(part.learn(160, At(86))).resume(), whole)


def loop(model, env, n_steps, asks=lambda step: True):
    obs = env.reset()[0]
    for step in range(n_steps):
        action = model.act(obs) if asks(step) else 0
        following, reward, terminated, truncated, _ = env.step(action)
        model.observe(obs, action, reward, following, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else following
    return model


def test_act_and_observe_give_the_weights_of_learn(records_at_once):
    looped = loop(small(RainbowDQN, Counter(), **SHORT), Counter(), 80)
    assert_same_weights(looped, small(RainbowDQN, Counter(), **SHORT).learn(80))


def test_the_memory_takes_in_steps_that_the_agent_was_not_asked_about():
    asked, shown = (
        loop(small(RainbowDQN, Counter(), **SHORT), Counter(), 12, asks) for asks in (bool, lambda _: False)
    )
    assert shown._explorer.memory.any()
    np.testing.assert_allclose(shown._explorer.memory, asked._explorer.memory, atol=1e-6)


def test_a_reset_in_mid_episode_blanks_the_memory():
    model, fresh = (small(RainbowDQN, Counter(), learning_starts=99, **SHORT) for _ in range(2))
    fresh.set_parameters(model.get_parameters())
    model.learn(4).learn(4)
    fresh.env.envs[0].unwrapped.episode = model.env.envs[0].unwrapped.episode - 1
    np.testing.assert_array_equal(model._explorer.memory, fresh.learn(4)._explorer.memory)
    loop(loop(model, Counter(), 3), Counter(first_episode=1), 4)
    # The loop is recorded, and the short runs were not.
    np.testing.assert_allclose(model._explorer.memory, fresh._explorer.memory, atol=1e-6)


def test_it_learns_from_logs():
    rng, rows, env = np.random.default_rng(0), [], Cue()
    for episode in range(60):
        obs, ended = env.reset(seed=episode)[0], False
        while not ended:
            following, reward, ended, _, _ = env.step(action := rng.integers(2))
            rows.append((obs, action, reward, obs := following, ended))
    model = small(DoubleDuelingPERDQN, Cue(), recurrent=True, sequence_length=16)
    model.learn_offline(Transitions(*map(np.array, zip(*rows, strict=True))), 200)
    assert evaluate_policy(model, make_vec_env(Cue, 4, seed=99), 40)[0] == 1
    assert evaluate_policy(model.learn(60), make_vec_env(Cue, 4, seed=99), 40)[0] == 1


def test_the_onnx_file_carries_the_memory(tmp_path):
    model = small(RainbowDQN, "Taxi-v4", **SHORT).learn(40)
    export_onnx(model, tmp_path / "policy")
    session, state, memory = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), None, np.zeros((3, SIZE + 1), "f")
    for obs in np.arange(12).reshape(4, 3):
        actions, q_values, memory = session.run(None, {"observation": obs, "memory": memory})
        np.testing.assert_allclose(q_values, model.q_values(obs, state), atol=1e-3)
        own, state = model.predict(obs, state, deterministic=True)
        np.testing.assert_array_equal(actions, own)


class OwnSampling(PrioritizedReplayBuffer):
    def sample(self, batch_size, env=None):
        return super().sample(batch_size, env)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replay_buffer_class": ReplayBuffer, "n_steps": 1}, "recurrent .* ReplayBuffer"),
        ({"replay_buffer_class": OwnSampling}, "recurrent .* OwnSampling"),
        ({"buffer_size": 7}, "buffer_size .* at least 8"),
        ({"n_steps": 5}, "sequence_length .* twice n_steps"),
        ({"recurrent": False}, "sequence_length .* recurrent=False"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        small(RainbowDQN, **SHORT | arguments).learn(30)


def test_code_that_would_come_too_late_to_change_the_observations_and_shuffled_logs_are_refused():
    model, obs = small(RainbowDQN, **SHORT), np.random.default_rng(0).normal(size=(2, 9, 4))
    with pytest.raises(ValueError, match="needs them in order"):
        model.learn_offline(Transitions(obs[0], [0] * 9, [1] * 9, obs[1], [0] * 9), 1)
    model.q_net.register_forward_pre_hook(lambda _, inputs: (inputs[0].clamp(-1, 1),))
    with pytest.raises(ValueError, match="pre-hook"):
        model.learn(4)


def test_qrtds_own_loop_tells_a_recurrent_agent_of_a_reset():
    agent, starts = small(RainbowDQN, Counter(), **SHORT), []
    predict = agent.predict
    agent.predict = lambda *args, **kwargs: starts.append(kwargs["episode_start"].item()) or predict(*args, **kwargs)
    loop(loop(model := QRTD("MlpPolicy", Counter(), agent, device="cpu"), Counter(), 2), Counter(5), 2)
    assert (starts, model.num_timesteps) == ([True, False, True, False], 4)


def test_a_wrong_state_and_a_loop_that_acts_ahead_are_refused():
    model, obs = small(RainbowDQN, **SHORT), np.zeros((2, 4))
    state = model.predict(obs)[1]
    kept = copy.deepcopy(state)
    model.predict(obs, state, np.ones(2))
    np.testing.assert_array_equal(state, kept)
    with pytest.raises(ValueError, match="state must be"):
        model.predict(obs[0], state)
    model.act(obs[0]), model.act(obs[0] + 1)
    with pytest.raises(ValueError, match="observe each step before"):
        model.observe(obs[0], 0, 1.0, obs[0] + 1, False, False)
    assert not model.replay_buffer.size()
