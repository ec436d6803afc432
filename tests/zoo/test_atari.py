from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch as th
import yaml
from torch.nn import functional as F

from benchmarks import atari_100k
from examples import pong
from sb3_ext import nn
from sb3_ext.atari.vec_env import AtariVecEnv
from sb3_ext.nn import ImpalaCNN
from sb3_ext.zoo import atari
from sb3_ext.zoo.configs.checks import settings_of
from sb3_ext.zoo.configs.files import SHIPPED, read_entry
from sb3_ext.zoo.configs.values import with_numbers
from sb3_ext.zoo.sweeps.run import main as timed_run
from tests.envs import image_space
from tests.zoo.commands import read_video, run

ENTRY = {
    "atari_vec_env": True,
    "env_kwargs": {"max_episode_frames": 80, "screen_size": 12, "noop_max": 0},
    "policy": "CnnPolicy",
    "n_timesteps": 40,
    "n_envs": 2,
    "learning_starts": 20,
    "buffer_size": 100,
}
PAPERS = ["rainbow.yml", "per_dqn.yml", "per_qrdqn.yml", "atari_100k/rainbow.yml", "beyond_the_rainbow/rainbow.yml"]
# What is learned from an env does not depend on these, or they follow from other settings.
NEED_NO_PIN = {
    *("accelerate", "seed", "stats_window_size", "cql_alpha", "target_rule"),
    *("replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"),
}


def flags(**settings):
    Path("games.yml").write_text(yaml.safe_dump({"atari": ENTRY | settings}))
    return "--algo rainbow --env ALE/Pong-v5 -conf games.yml --verbose 0 --device cpu --eval-episodes 1"


@pytest.fixture
def made(monkeypatch):
    """Whether each of our vector envs was made for training."""
    calls, make = [], atari.make_games

    def spy(env_id, n_envs, seed, training, monitor_dir, kwargs):
        calls.append(training)
        env = make(env_id, n_envs, seed, training, monitor_dir, kwargs)
        assert isinstance(env.unwrapped, AtariVecEnv) and env.observation_space.shape == (4, 12, 12)
        assert env._clip_reward == env._terminal_on_life_loss == training
        return env

    monkeypatch.setattr(atari, "make_games", spy)
    monkeypatch.setattr("sb3_ext.zoo.manager.make_games", spy)
    return calls


def test_our_vector_env_trains_evaluates_and_is_watched(made, managers, monkeypatch, capsys):
    seed = 2**32 - 2
    timed_run(f"{flags()} --seed {seed} --log-folder logs --final-episodes 1 --eval-freq 40".split())
    assert made == [False, True, False]
    assert not managers[0].deterministic_eval
    assert Path(f"logs/rainbow/ALE-Pong-v5_{seed + 1}/0.monitor.csv").exists()

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    run("enjoy --algo rainbow --env ALE/Pong-v5 -f logs -n 3 --env-kwargs max_episode_frames:8")
    assert made[3:] == [False]
    assert "Atari Episode Score" in capsys.readouterr().out

    run("record --algo rainbow --env ALE/Pong-v5 -f logs -n 3")
    about, frames = read_video("rainbow-ALE-Pong-v5.mp4")
    assert (made[4:], about["fps"], frames.shape) == ([False], 15, (4, 3 * 210, 3 * 160, 3))


def test_our_vector_env_serves_the_trials(made):
    run(f"train {flags()} --seed 0 -optimize --n-trials 1 --no-optim-plots")
    assert made[-2:] == [True, False]


@pytest.mark.parametrize(
    ("settings", "more", "message"),
    [
        ({"frame_stack": 4}, "", "frame_stack (4) cannot apply with atari_vec_env"),
        ({}, "--vec-env subproc", "--vec-env (subproc) cannot apply"),
        ({}, "--env-kwargs frameskip:1", "did you mean frame_skip?"),
        (
            {"atari_vec_env": False, "env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"]},
            "",
            "AtariWrapper would skip frames on top",
        ),
    ],
)
def test_what_cannot_apply_to_atari_is_refused(settings, more, message, refusal):
    assert message in refusal(f"train {flags(**settings)} {more}")


def test_the_zoos_own_atari_wrappers_work_too(build):
    wrappers = ["stable_baselines3.common.atari_wrappers.AtariWrapper"]
    line = flags(atari_vec_env=False, env_kwargs=None, env_wrapper=wrappers, frame_stack=4, n_envs=1)
    assert build(f"{line} --env PongNoFrameskip-v4 --eval-freq -1").model.observation_space.shape == (4, 84, 84)


def shipped(name):
    return with_numbers(read_entry(str(SHIPPED / name), "ALE/Pong-v5", True)[1])


def in_miniature(name):
    """The flags for a shipped config, on the smallest screen that has the defaults of Atari."""
    return (
        f"--algo {Path(name).stem} --env PongNoFrameskip-v4 -conf {SHIPPED / name} --eval-freq -1 "
        "--env-kwargs screen_size:36 max_episode_frames:40 noop_max:0 "
        "--hyperparams n_envs:1 buffer_size:100 learning_starts:24 batch_size:4"
    )


@pytest.mark.parametrize("name", PAPERS)
def test_a_papers_config_leaves_nothing_to_the_defaults(name, build):
    entry, config = shipped(name), build(in_miniature(name)).model.config
    in_use = {setting for setting in settings_of(Path(name).stem) if config.values.get(setting) is not None}
    if config.exploration_initial_eps == config.exploration_final_eps:
        in_use.remove("exploration_half_life")
    assert in_use - NEED_NO_PIN - entry.keys() == set()

    network = {"features_extractor_class", "net_arch", "dueling_streams", "optimizer_class", "optimizer_kwargs"}
    assert entry["policy_kwargs"].keys() >= network | ({"n_quantiles"} if "kappa" in in_use else set())
    assert entry["env_kwargs"]["fire_reset"] is False


@pytest.mark.parametrize("name", [*PAPERS, "atari_100k/per_dqn.yml", "atari_fast/per_qrdqn.yml"])
def test_a_shipped_config_learns_and_its_model_plays(name, managers, capsys):
    run(f"train {in_miniature(name)} -n 32 --seed 0 --verbose 0 --device cpu")
    model = managers[0].model
    assert model._n_updates and all(weight.isfinite().all() for weight in model.policy.parameters())
    run(f"enjoy --algo {Path(name).stem} --env PongNoFrameskip-v4 -f logs --no-render -n 12 --device cpu")
    assert "Atari Episode Score" in capsys.readouterr().out


def test_the_100k_config_has_the_benchmarks_settings():
    run_settings = {"policy": "CnnPolicy", "n_timesteps": atari_100k.N_STEPS, "n_envs": atari_100k.N_ENVS}
    entry = shipped("atari_100k/per_dqn.yml")
    network = entry["policy_kwargs"]
    network["features_extractor_class"] = getattr(nn, network["features_extractor_class"])
    assert entry == {"atari_vec_env": True} | run_settings | atari_100k.SETTINGS


def test_the_fast_config_has_the_examples_settings(monkeypatch):
    class Built(Exception):
        pass

    agent, make_env = MagicMock(side_effect=Built), MagicMock()
    monkeypatch.setattr(pong, "PrioritizedQRDQN", agent)
    monkeypatch.setattr(pong, "make_atari_vec_env", make_env)
    entry = shipped("atari_fast/per_qrdqn.yml")
    with pytest.raises(Built):
        pong.train(0, entry.pop("n_timesteps"))

    example = agent.call_args.kwargs | {"policy": agent.call_args.args[0], "n_envs": make_env.call_args.args[1]}
    for name in ("seed", "stats_window_size", "mixed_precision"):
        del example[name]
    example["exploration_fraction"] = pytest.approx(example["exploration_fraction"], rel=0.01)
    assert entry == {"atari_vec_env": True} | example


def test_beyond_the_rainbows_encoder_ends_in_an_adaptive_pool():
    arguments = shipped("beyond_the_rainbow/rainbow.yml")["policy_kwargs"]["features_extractor_kwargs"]
    encoder, images = ImpalaCNN(image_space(4, 84, 84), **arguments), th.rand(1, 4, 84, 84)
    features = images
    with th.no_grad():
        for layer in encoder.cnn:
            unpooled, features = features, layer(features)
    assert th.equal(features, F.adaptive_max_pool2d(unpooled, 6))
