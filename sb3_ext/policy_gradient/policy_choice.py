"""From REINFORCE's ``policy`` and ``policy_kwargs`` to the class that is built and its arguments."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN

from sb3_ext.nn.channels import channel_axis_of
from sb3_ext.nn.encoders import default_encoder, with_channel_axis
from sb3_ext.policy_gradient.policies import GaussianPolicy, LinearSoftmaxPolicy, SoftmaxPolicy


class MlpPolicy(ActorCriticPolicy):
    """Stands for ``"MlpPolicy"`` until the action space is known."""


class CnnPolicy(ActorCriticCnnPolicy):
    """Stands for ``"CnnPolicy"`` likewise."""


class MultiInputPolicy(MultiInputActorCriticPolicy):
    """Stands for ``"MultiInputPolicy"`` likewise."""


POLICY_ALIASES: dict[str, type[BasePolicy]] = {cls.__name__: cls for cls in (MlpPolicy, CnnPolicy, MultiInputPolicy)}


def policy_defaults(
    space: spaces.Space, policy_class: type[BasePolicy], policy_kwargs: dict[str, Any]
) -> dict[str, Any]:
    """What ``policy_arguments`` adds to ``policy_kwargs``. It is saved with the model.

    :param policy_class: as the user gave it, before ``choose_policy_class``
    """
    defaults: dict[str, Any] = {}
    if "features_extractor_class" not in policy_kwargs:
        if policy_class is MlpPolicy:
            defaults["features_extractor_class"] = FlattenExtractor
        elif policy_class is CnnPolicy:
            axis = (policy_kwargs.get("features_extractor_kwargs") or {}).get("channel_axis")
            defaults["features_extractor_class"] = default_encoder(NatureCNN, space, axis)
        elif policy_class is MultiInputPolicy and not isinstance(space, spaces.Dict):
            raise ValueError(f'"MultiInputPolicy" needs a Dict, but the observations are {space}; use "MlpPolicy"')
    return with_channel_axis(defaults, space, policy_kwargs, channel_axis_of)


def policy_arguments(defaults: dict[str, Any], policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The user's encoder wins. The encoder's arguments in ``defaults`` already include the user's."""
    merged = {name: value for name, value in defaults.items() if name == "features_extractor_kwargs"}
    return defaults | policy_kwargs | merged


def choose_policy_class(
    policy_class: type[BasePolicy], action_space: spaces.Space, policy_kwargs: dict[str, Any]
) -> type[ActorCriticPolicy]:
    """Our policy for an alias, and any other class itself."""
    if policy_class in POLICY_ALIASES.values():
        policy_class = GaussianPolicy if isinstance(action_space, spaces.Box) else SoftmaxPolicy
    if not issubclass(policy_class, ActorCriticPolicy):
        raise ValueError(f"policy ({policy_class.__name__}) must be an alias or an ActorCriticPolicy class")
    for name in ("std", "learn_std", "log_std_init"):
        if name in policy_kwargs and policy_class in (SoftmaxPolicy, LinearSoftmaxPolicy):
            raise ValueError(
                f"{name} ({policy_kwargs[name]!r}) is for Box actions, not {action_space}; take it out of policy_kwargs"
            )
    if "features" in policy_kwargs and policy_class is SoftmaxPolicy:
        raise ValueError(
            "features in policy_kwargs cannot apply to SoftmaxPolicy; "
            "pass the class LinearSoftmaxPolicy as policy, or leave it unset"
        )
    return policy_class
