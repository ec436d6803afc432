"""Every agent on a GPU: the graph does what eager code does, seeds repeat, and files move between devices."""

import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.overrides import TorchFunctionMode

from sb3_ext import RainbowDQN
from sb3_ext.replay import frames, memory, storage
from tests.agents import STEADY, At, assert_same_weights, every_agent, has_changed, small, weights
from tests.devices.cases import CASES, REINFORCE_CASES, learn_from_logs_and_own_loop, q_learner, qrtd, reinforce
from tests.envs import Counter, assert_only_true_counter_windows

pytestmark = [
    pytest.mark.skipif(not th.cuda.is_available(), reason="no CUDA"),
    pytest.mark.filterwarnings("ignore:You are trying to run REINFORCE on the GPU"),
]


def on_gpu(case, **kwargs):
    return q_learner(case, "cuda", **kwargs)


def saved(save):
    save(file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.parametrize("case", CASES)
def test_the_graph_does_what_eager_code_does(case):
    eager, graphed = (on_gpu(case, accelerate=mode).learn(64) for mode in ("never", "always"))
    assert (eager.plan.path, graphed.plan.path) == ("eager", "cuda_graph")
    assert graphed.plan.replay == "cuda"
    assert has_changed(graphed, weights(on_gpu(case)))
    assert_same_weights(eager, graphed)


@every_agent
def test_an_update_is_the_same_as_on_the_cpu(agent):
    cpu, gpu = (small(agent, learning_starts=60, policy_kwargs=STEADY, device=each) for each in ("cpu", "cuda"))
    gpu.set_parameters(cpu.get_parameters())
    for model in (cpu, gpu):
        model.learn(60).train(6, 8)
    assert_same_weights(cpu, gpu, atol=1e-4)


@pytest.mark.parametrize(("case", "module"), [("screen", storage), ("screen", frames), ("recurrent", storage)])
def test_a_replay_on_the_host_feeds_the_graph(case, module, monkeypatch):
    monkeypatch.setattr(module, "free_bytes", lambda device: 0 if device.type == "cuda" else 2**30)
    eager, graphed = (on_gpu(case, accelerate=mode).learn(64) for mode in ("never", "always"))
    assert (graphed.plan.path, graphed.plan.replay) == ("cuda_graph", "cpu")
    assert has_changed(graphed, weights(on_gpu(case)))
    assert_same_weights(eager, graphed)


def test_the_device_holds_only_true_windows():
    model = small(RainbowDQN, make_vec_env(Counter, 3), gamma=1, buffer_size=60, accelerate="always", device="cuda")
    assert_only_true_counter_windows(model.learn(200).replay_buffer)


@pytest.mark.parametrize("case", ["rainbow", "screen", "recurrent"])
def test_a_saved_run_goes_on_on_the_other_device(case):
    model = on_gpu(case, accelerate="always").learn(48)
    for device in ("cpu", "cuda"):
        loaded = type(model).load(saved(model.save), model.env, device=device, accelerate="never")
        loaded.load_replay_buffer(saved(model.save_replay_buffer))
        assert_same_weights(loaded, model)
        np.testing.assert_array_equal(loaded.replay_buffer.priorities, model.replay_buffer.priorities)
        before, model = weights(loaded), loaded.learn(16, reset_num_timesteps=False)
        assert has_changed(model, before)


def test_files_from_a_gpu_resume_on_a_machine_without_one(monkeypatch):
    model = on_gpu("screen", accelerate="never").learn(48, At(32))
    files, before = (saved(model.save), saved(model.save_replay_buffer)), weights(model)
    monkeypatch.setattr(th.cuda, "is_available", lambda: False)
    monkeypatch.delattr(th.cuda, "set_rng_state")
    loaded = RainbowDQN.load(files[0], model.env)
    loaded.load_replay_buffer(files[1])
    assert has_changed(loaded.resume(), before)
    assert (loaded.device.type, loaded.num_timesteps) == ("cpu", 48)


def test_a_run_from_the_cpu_resumes_on_a_gpu():
    model = q_learner("per_dqn", "cpu").learn(48, At(32))
    loaded = type(model).load(saved(model.save), model.env, device="cuda")
    loaded.load_replay_buffer(saved(model.save_replay_buffer))
    assert has_changed(loaded.resume(), weights(model))
    assert loaded.plan.replay == "cuda"


class Dropping(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.dropout = nn.Dropout(0.5)

    def forward(self, obs):
        return self.dropout(obs)


def test_a_run_that_draws_from_the_gpus_generator_resumes_exactly():
    def new():
        return on_gpu("per_dqn", accelerate="never", policy_kwargs={"features_extractor_class": Dropping})

    stopped = new().learn(64, At(41))
    files = saved(stopped.save), saved(stopped.save_replay_buffer)
    whole = new().learn(64)
    resumed = type(whole).load(files[0], stopped.env, force_reset=False)
    resumed.load_replay_buffer(files[1])
    assert_same_weights(resumed.resume(), whole)


@pytest.mark.parametrize(("seed", "device"), [(0, "cuda"), (None, "cuda"), (0, "cpu")])
def test_load_sets_cudnn_as_sb3s_does_and_leaves_the_generators_alone(seed, device, monkeypatch):
    def flags_after_load(agent):
        file = saved(agent("MlpPolicy", "CartPole-v1", buffer_size=10, seed=seed, device="cpu").save)
        monkeypatch.setattr(th.backends.cudnn, "deterministic", False)
        monkeypatch.setattr(th.backends.cudnn, "benchmark", True)
        th.manual_seed(7)
        agent.load(file, device=device)
        return th.backends.cudnn.deterministic, th.backends.cudnn.benchmark

    assert flags_after_load(DQN) == flags_after_load(RainbowDQN)
    states = th.get_rng_state(), th.cuda.get_rng_state()
    th.manual_seed(7)
    th.testing.assert_close(states, (th.get_rng_state(), th.cuda.get_rng_state()))


def test_memory_that_torch_only_caches_is_free_for_a_replay():
    device, size = th.device("cuda"), 2**30
    th.cuda.empty_cache()
    before, block = memory.free_bytes(device), th.empty(size, dtype=th.uint8, device=device)
    assert memory.free_bytes(device) < before - size / 2
    del block
    assert memory.free_bytes(device) > before - size / 2


@every_agent
def test_logs_and_a_loop_of_ones_own(agent):
    models = (small(agent, accelerate=mode, device="cuda") for mode in ("never", "always"))
    assert_same_weights(*map(learn_from_logs_and_own_loop, models))


@pytest.mark.parametrize("case", REINFORCE_CASES)
def test_reinforce(case):
    eager, graphed = (reinforce(case, "cuda", accelerate=mode).learn(80) for mode in ("never", "always"))
    assert graphed.plan.path == "cuda_graph"
    assert has_changed(graphed, weights(reinforce(case, "cuda")))
    assert_same_weights(eager, graphed)


def test_qrtd():
    eager, graphed = (qrtd("cuda", accelerate=mode).learn(50) for mode in ("never", "always"))
    assert graphed.plan.path == "cuda_graph"
    assert has_changed(graphed, weights(qrtd("cuda")))
    assert_same_weights(eager, graphed)


def observations(model):
    model.observation_space.seed(0)
    return np.array([model.observation_space.sample() for _ in range(5)])


@pytest.mark.parametrize("case", ["rainbow", "implicit", "recurrent", "bins", "factored", "masks"])
def test_a_q_learner_answers_as_it_does_on_the_cpu(case):
    gpu = on_gpu(case, accelerate="never").learn(32)
    cpu, obs = type(gpu).load(saved(gpu.save), device="cpu"), observations(gpu)
    np.testing.assert_allclose(gpu.q_values(obs), cpu.q_values(obs), rtol=1e-3, atol=1e-3)
    np.testing.assert_array_equal(*(model.predict(obs, deterministic=True)[0] for model in (gpu, cpu)))


@pytest.mark.parametrize("case", ["softmax", "gaussian", "linear"])
def test_reinforce_answers_as_it_does_on_the_cpu(case):
    gpu = reinforce(case, "cuda").learn(1)
    cpu, obs = type(gpu).load(saved(gpu.save), device="cpu"), observations(gpu)
    np.testing.assert_allclose(*(model.predict(obs, deterministic=True)[0] for model in (gpu, cpu)), atol=1e-4)


@pytest.mark.parametrize("build", [lambda: on_gpu("rainbow"), lambda: reinforce("linear", "cuda")], ids=["q", "linear"])
def test_an_export_from_the_gpu_gives_the_models_actions(build, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    from sb3_ext import export_onnx

    model = build().learn(32)
    export_onnx(model, tmp_path / "policy.onnx")
    session, obs = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), observations(model)
    (actions,) = session.run(["actions"], {"observation": obs})
    np.testing.assert_array_equal(actions, model.predict(obs, deterministic=True)[0])
    assert next(model.policy.parameters()).is_cuda


class Uploads(TorchFunctionMode):
    """Counts the calls that take values from the host and leave them on the GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        target = args[0] if function.__name__ == "__setitem__" else result
        if th.is_tensor(target) and target.is_cuda:
            is_from_data = function.__name__ in ("tensor", "as_tensor", "new_tensor") and not th.is_tensor(args[-1])
            self.count += is_from_data or any(
                isinstance(each, np.ndarray) or (th.is_tensor(each) and each.is_cpu) for each in args
            )
        return result


@pytest.mark.parametrize(("case", "per_step"), [("rainbow", 1), ("screen", 2), ("normalized", 1)])
def test_an_act_an_update_and_a_steps_frames_each_take_one_upload(case, per_step):
    assert uploads_in_a_round(case) == 4 * per_step + 1


def test_a_memory_adds_few_uploads():
    """For the new rows, their indices, the memory that they start from, and those that they lead to."""
    assert uploads_in_a_round("recurrent") <= 4 + 1 + 4


def uploads_in_a_round(case):
    """In four env steps and one update."""
    model, counts = on_gpu(case, accelerate="always", exploration_initial_eps=0.0, exploration_final_eps=0.0), []
    model.learn(96)

    class Rounds(BaseCallback):
        def _on_step(self):
            if self.n_calls % 4 == 0:
                counts.append(uploads.count)
            return True

    with Uploads() as uploads:
        model.learn(32 * model.n_envs, Rounds(), reset_num_timesteps=False)
    return np.median(np.diff(counts))


class Lag(gym.Wrapper):
    """At each step, notes how many updates have been started and not yet waited for."""

    def step(self, action):
        self.lags.append(unfinished_updates(self.model))
        return super().step(action)


def unfinished_updates(model):
    """An update's figures are logged once the device has given them."""
    return model._n_updates - model.logger.name_to_value.get("train/n_updates", 0)


def test_the_env_steps_during_an_update_unless_on_rollout_start_is_to_see_it_finished():
    seen = []

    class Watcher(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_start(self):
            seen.append(unfinished_updates(self.model))

    def run(callback):
        env = Lag(gym.make("CartPole-v1"))
        env.model, env.lags = on_gpu("per_dqn", env=env, accelerate="always"), []
        return env.model.learn(64, callback, log_interval=None), env.lags

    (watched, _), (unwatched, lags) = run(Watcher()), run(None)
    assert seen == [0] * 16
    assert lags == [0] * 24 + [1] * 40
    assert_same_weights(watched, unwatched)


def test_the_graph_follows_settings_and_weights_that_change_in_mid_run():
    def change_settings(model):
        model.gamma, model.learning_rate = 0.5, 0.01

    def move_weights(model):
        for parameter in model.policy.parameters():
            parameter.data = parameter.data * 0.5

    def run(mode):
        return on_gpu("per_dqn", accelerate=mode).learn(64, [At(46, move_weights), At(54, change_settings)])

    assert_same_weights(run("never"), run("always"))


class Branching(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)

    def forward(self, obs):
        return obs / 255 if obs.amax() > 100 else obs


def test_a_branch_on_a_value_falls_back_and_leaves_the_generator_working():
    model = small(RainbowDQN, policy_kwargs={"features_extractor_class": Branching}, device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(240)
    assert model.plan.path == "eager"
    assert any("capturing failed" in str(warning.message) for warning in caught)
    assert th.rand(3, device="cuda").isfinite().all()


def test_threads_train_side_by_side():
    models = [on_gpu("per_dqn", accelerate="always") for _ in range(4)]
    alone = models.pop().learn(200)
    with ThreadPoolExecutor(3) as pool:
        for model in pool.map(lambda model: model.learn(200), models):
            assert_same_weights(model, alone)
