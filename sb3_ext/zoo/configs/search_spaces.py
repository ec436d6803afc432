"""What ``-optimize`` tries. A setting is searched only where it applies beside the rest of the config.

Settings that shape the compiled update (batch size, network, n-step) have few choices, so that trials share code.
"""

import inspect
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any, NamedTuple

import optuna

from sb3_ext import PrioritizedReplayBuffer
from sb3_ext.zoo.agents import AGENTS
from sb3_ext.zoo.configs.values import schedule


class Between(NamedTuple):
    """A range that is sampled on a log scale."""

    low: float
    high: float


Space = dict[str, Between | list[Any]]

#: The config that a trial starts from, and the settings to leave alone. The zoo passes neither to a sampler.
BASE: ContextVar[tuple[dict[str, Any], Collection[str]]] = ContextVar("base")

_SETTING = {"one_minus_gamma": "gamma", "lr_schedule": "learning_rate"}
_POLICY_KWARGS = ("net_arch", "n_quantiles")


def _q_learning(config: dict[str, Any]) -> Space:
    images = config.get("policy") == "CnnPolicy"
    space: Space = {
        "learning_rate": Between(2e-5, 2e-3) if images else Between(1e-4, 1e-2),
        "lr_schedule": ["linear", "constant"],
        "one_minus_gamma": Between(1e-3, 5e-2),
        "batch_size": [32, 64, 128],
        "train_freq": [1, 2, 4, 8],
        "gradient_steps": [1, 2],
        "target_update_interval": Between(500, 32_000) if images else Between(10, 2000),
        "net_arch": ["128", "256", "512"] if images else ["64x64", "128x128", "256x256"],
    }
    if config.get("head", "quantile") in ("quantile", "implicit"):
        space["n_quantiles"] = [8, 32]
    if config["noisy"]:
        space["noisy_std"] = Between(0.05 if images else 0.005, 1.0)
    else:
        space["exploration_final_eps"] = Between(0.005, 0.2)
        if config["exploration_fraction"] is None:
            space["exploration_half_life"] = Between(1000, 50_000) if images else Between(200, 10_000)
        else:
            space["exploration_fraction"] = Between(0.02, 0.5)

    buffer_kwargs = config["replay_buffer_kwargs"] or {}
    if issubclass(config["replay_buffer_class"] or PrioritizedReplayBuffer, PrioritizedReplayBuffer):
        space["n_steps"] = [1, 3, 5, 10]
        if "uniform" not in (config["per_mode"], buffer_kwargs.get("mode")):
            space |= {"per_alpha": Between(0.1, 0.9), "per_beta": Between(0.2, 1.0)}
    taken = {name for key in buffer_kwargs for name in (key, f"per_{key}", f"one_minus_{key}")}
    return {name: values for name, values in space.items() if name not in taken}


def _reinforce(config: dict[str, Any]) -> Space:
    images = config.get("policy") == "CnnPolicy"
    space: Space = {
        "learning_rate": Between(2e-5, 2e-3) if images else Between(3e-4, 3e-2),
        "lr_schedule": ["linear", "constant"],
        "ent_coef": Between(1e-6, 5e-2),
        "max_grad_norm": Between(0.3, 10.0),
        "net_arch": ["64", "64x64", "128x128"],
    }
    if config["returns"] == "average_reward":
        space["n_steps"] = [32, 128, 512]
    else:
        space |= {"one_minus_gamma": Between(1e-3, 5e-2), "n_episodes": Between(2, 32)}
    if config["baseline"] in ("value", "none"):
        space["normalize_advantage"] = [False, True]
    if config["baseline"] == "value":
        space["vf_steps"] = Between(1, 20)
    return space


def _suggest(trial: optuna.Trial, name: str, values: Between | list[Any]) -> Any:
    if isinstance(values, list):
        return trial.suggest_categorical(name, values)
    if isinstance(values.low, int) and isinstance(values.high, int):
        return trial.suggest_int(name, values.low, values.high, log=True)
    return trial.suggest_float(name, *values, log=True)


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """A trial's parameters as entries of a config."""
    config = dict(sampled_params)
    if "one_minus_gamma" in config:
        config["gamma"] = 1 - config.pop("one_minus_gamma")
    if config.pop("lr_schedule", None) == "linear":
        config["learning_rate"] = f"lin_{config['learning_rate']!r}"
    if "net_arch" in config:
        config["net_arch"] = [int(width) for width in config["net_arch"].split("x")]
    if policy_kwargs := {name: config.pop(name) for name in _POLICY_KWARGS if name in config}:
        config["policy_kwargs"] = policy_kwargs
    return config


def with_trial(config: dict[str, Any], tuned: dict[str, Any]) -> dict[str, Any]:
    """A config with a trial's entries in it. Its other ``policy_kwargs`` stay, and stay text if they are."""
    before, added = config.get("policy_kwargs"), tuned.get("policy_kwargs")
    if not before or not added:
        return config | tuned
    return config | tuned | {"policy_kwargs": f"{before} | {added!r}" if isinstance(before, str) else before | added}


def sample(algo: str, trial: optuna.Trial, *_: Any) -> dict[str, Any]:
    """The constructor's arguments that a trial changes."""
    config, held = BASE.get(({}, ()))
    defaults = {name: one.default for name, one in inspect.signature(AGENTS[algo].__init__).parameters.items()}
    if algo == "per_dqn":
        defaults["head"] = "scalar"
    space = (_reinforce if algo == "reinforce" else _q_learning)(defaults | config)
    tuned = convert(
        {name: _suggest(trial, name, values) for name, values in space.items() if _SETTING.get(name, name) not in held}
    )
    if "learning_rate" in tuned:
        tuned["learning_rate"] = schedule(tuned["learning_rate"])
    return with_trial({"policy_kwargs": config.get("policy_kwargs")}, tuned)
