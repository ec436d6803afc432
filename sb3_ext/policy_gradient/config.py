"""From REINFORCE's arguments to its config."""

from collections.abc import Mapping
from typing import Any

from sb3_ext.config import Config, Settler
from sb3_ext.policy_gradient.baselines import baseline_class


def is_episodic(config: Config) -> bool:
    """Whether rollouts are counted in episodes."""
    return config.returns != "average_reward"


def reinforce_config(given: Mapping[str, Any], defaults: Mapping[str, Any], n_envs: int) -> Config:
    settle = Settler(given, defaults)
    settle.common()
    returns = settle.choice("returns", ("reward_to_go", "trajectory", "average_reward"))
    episodic, with_returns = returns != "average_reward", f"with returns={returns!r}"
    settle.number("gamma", 0, 1, default=0.99 if episodic else 1.0)
    settle.number("ent_coef")
    settle.choice("normalize_observations", change="never")
    settle.choice("normalize_returns")
    n_episodes = settle.integer("n_episodes", default=None, unless=not episodic and with_returns)
    settle.integer("max_episode_steps", default=None, unless=not episodic and with_returns)
    settle.integer("n_steps", default=None, unless=episodic and with_returns)

    baseline = settle.take("baseline")
    applying, with_baseline = baseline_class(baseline).arguments, f"with baseline={baseline!r}"
    settle.number("vf_coef", 0, default=None, unless="vf_coef" not in applying and with_baseline)
    settle.integer("vf_steps", default=None, unless="vf_steps" not in applying and with_baseline)
    for name in ("optimal_baseline", "normalize_advantage"):
        if settle.choice(name) and name not in applying:
            raise ValueError(f"{name} (True) cannot apply {with_baseline}; leave it unset")
    if settle.choice("log_gradient_variance") and n_envs == 1 and (n_episodes == 1 or not episodic):
        way_out = "n_episodes of 2 or more" if episodic else "2 or more envs"
        raise ValueError(f"log_gradient_variance (True) needs independent trajectories to compare: use {way_out}")
    return settle.config()
