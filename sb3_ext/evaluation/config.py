"""From QRTD's arguments to its config and its loss."""

from collections.abc import Mapping
from typing import Any

import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_ext.config import Config, Settler
from sb3_ext.observations import has_images, space_parts
from sb3_ext.off_policy.config import settle_replay, settle_updates
from sb3_ext.off_policy.schedule import PerCallSchedule
from sb3_ext.off_policy.update import Objective
from sb3_ext.q_learning.loss import QLearningLoss
from sb3_ext.replay import PrioritizedReplayBufferSamples

# A table moves one weight for a quantile where a network moves many, so it takes larger steps.
_LEARNING_RATES = {"table": 1e-2, "network": 2e-3, "images": 2.5e-4}
_CONTROL_SWITCHES = ("head", "head_kwargs", "dueling", "noisy_std", "cvar_alpha")


def qrtd_defaults(space: spaces.Space, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    one_hot = all(isinstance(part, spaces.Discrete | spaces.MultiDiscrete) for part in space_parts(space))
    kind = "table" if one_hot and policy_kwargs.get("net_arch") in ([], ()) else "network"
    rate = _LEARNING_RATES["images" if has_images(space) else kind]
    # At κ = 0 the loss pulls as hard near its minimum as far from it, so only a falling rate lets it settle.
    schedule = PerCallSchedule(rate, rate / 1000)
    return {"learning_rate": schedule, "steps_per_update": 4, "per_mode": "uniform", "per_final_beta": 1.0} | {
        "per_alpha": 0.6,
        "per_eps": 1e-6,
        "weight_averaging": 0,
        "per_beta": 0.4,
    }


def qrtd_config(given: Mapping[str, Any], defaults: Mapping[str, Any], n_envs: int) -> Config:
    settle = Settler(given, defaults)
    settle_updates(settle, n_envs)
    settle_replay(settle)
    settle.number("kappa", 0)
    settle.choice("deterministic", change="free")
    for name in _CONTROL_SWITCHES:
        if name in settle.values["policy_kwargs"]:
            raise ValueError(f"{name} in policy_kwargs cannot apply to QRTD, which does not act; leave it unset")
    return settle.config()


def qrtd_objective(config: Config, networks: Any, batch_size: int) -> Objective:
    """Q-learning with the single action "do as the agent does"."""
    with_one_action = QLearningLoss(networks[0], networks[1], double_q=False, head_arguments={"kappa": config.kappa})

    def loss(batch: PrioritizedReplayBufferSamples, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
        return with_one_action(
            batch._replace(actions=th.zeros_like(batch.dones), action_masks=None, next_action_masks=None), *others
        )

    return with_one_action.objective(batch_size)._replace(loss=loss)
