from pathlib import Path

import optuna
import pytest
from stable_baselines3.common.buffers import ReplayBuffer
from torch import nn

from sb3_ext.zoo.agents import AGENTS
from sb3_ext.zoo.configs import search_spaces
from tests.zoo.commands import ALGOS, every_algo, run, tiny

OPTIMIZE = "-optimize --no-optim-plots --eval-episodes 1 --pruner none --study-name study"


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """Optuna collects garbage after each trial, which takes longer than these trials."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.mark.parametrize(
    ("algo", "config"),
    [
        *((algo, {}) for algo in ALGOS),
        ("per_dqn", {"noisy": True, "per_mode": "uniform"}),
        ("per_dqn", {"replay_buffer_class": ReplayBuffer}),
        ("per_dqn", {"replay_buffer_kwargs": {"n_steps": 2, "alpha": 0.3, "gamma": 0.99}}),
        ("rainbow", {"noisy": False, "head": "implicit", "munchausen": True, "per_mode": "rank"}),
        ("rainbow", {"head": "scalar", "replay_buffer_kwargs": {"mode": "uniform"}}),
        ("reinforce", {"returns": "average_reward", "baseline": "constant"}),
        ("reinforce", {"returns": "trajectory", "baseline": 1.5, "log_gradient_variance": True}),
        ("reinforce", {"baseline": "none"}),
    ],
)
def test_every_trial_can_be_built_and_keeps_the_other_policy_kwargs(algo, config):
    config = config | {"policy_kwargs": {"activation_fn": nn.ELU}} | ({} if algo == "reinforce" else {"buffer_size": 9})
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    token = search_spaces.BASE.set((config, ()))
    trials = [search_spaces.sample(algo, study.ask()) for _ in range(5)]
    search_spaces.BASE.reset(token)
    for tuned in trials:
        assert AGENTS[algo]("MlpPolicy", "CartPole-v1", device="cpu", **config | tuned).policy.activation_fn is nn.ELU


@every_algo
def test_workers_share_a_study_and_a_trial_can_be_trained(algo, build):
    storage = "study.log" if algo in ("rainbow", "reinforce") else "sqlite:///study.db"
    flags = f"{tiny(algo, n_timesteps=40, policy_kwargs='dict(activation_fn=nn.ELU)')} --storage {storage}"
    run(f"train {flags} {OPTIMIZE} --n-trials 1")
    run(f"train {flags} {OPTIMIZE} --n-trials 2 --n-jobs 2 --seed 1")
    assert max(path.read_text().count("COMPLETE") for path in Path(f"logs/{algo}").glob("report*.csv")) == 3

    manager = build(f"{flags} --study-name study --trial-id 0")
    params, model = manager.load_trial(storage, "study", 0, convert=False), manager.model
    assert (model.gamma, model.lr_schedule(1.0)) == (1 - params["one_minus_gamma"], params["learning_rate"])
    assert ("x".join(map(str, model.policy.net_arch)), model.policy.activation_fn) == (params["net_arch"], nn.ELU)


def test_trials_run_in_threads_on_a_fast_path(managers, traced_not_compiled):
    options = "--n-trials 2 --n-jobs 2 --storage study.log"
    run(f"train {tiny('rainbow', accelerate='always')} {OPTIMIZE} {options}")
    assert all(managers[0].load_trial("study.log", "study", trial, convert=False) for trial in range(2))
    assert len(traced_not_compiled) >= 2


def test_what_hyperparams_sets_is_not_searched(managers):
    held = "gamma:0.9 learning_rate:1e-3 'policy_kwargs:dict(net_arch=[4])'"
    run(f"train {tiny('per_qrdqn')} {OPTIMIZE} --n-trials 1 --storage study.log --hyperparams {held}")
    params = managers[0].load_trial("study.log", "study", 0, convert=False)
    assert "n_quantiles" in params
    assert not {"one_minus_gamma", "learning_rate", "lr_schedule", "net_arch"} & set(params)


def test_a_trial_that_is_not_there_is_named(refusal):
    assert "needs --storage" in refusal(f"train {tiny('rainbow')} --trial-id 0")
    assert "no trial 3" in refusal(f"train {tiny('rainbow')} --trial-id 3 --storage study.log --study-name none")
