"""The Q-learning agents' defaults, which depend on whether the observations are images."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_ext.nn.encoders import CombinedGridExtractor, GridCNN, is_small_image
from sb3_ext.observations import has_images, is_image
from sb3_ext.off_policy.schedule import PerCallSchedule

VECTORS: dict[str, Any] = {
    "learning_starts": 1000,
    "batch_size": 64,
    "steps_per_update": 2,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.05,
    # Noise alone can leave an action untried for good in a small network.
    "eps_beside_noise": 0.02,
}
IMAGES: dict[str, Any] = {
    "learning_rate": 1e-4,
    "learning_starts": 5000,
    "batch_size": 32,
    "steps_per_update": 4,
    "target_update_interval": 2000,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.01,
    "eps_beside_noise": 0.0,
}


def for_vectors(first_learning_rate: float, target_update_interval: int) -> dict[str, Any]:
    """The defaults in which the agents differ. The learning rate falls to almost 0, which settles the final model."""
    schedule = PerCallSchedule(first_learning_rate, 2e-5)
    return VECTORS | {"learning_rate": schedule, "target_update_interval": target_update_interval}


def defaults_for(space: spaces.Space, vectors: dict[str, Any]) -> dict[str, Any]:
    return dict(IMAGES if has_images(space) else vectors)


def policy_defaults(space: spaces.Space, is_cnn_policy: bool, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Entries for ``policy_kwargs`` where ours differ from SB3's."""
    defaults: dict[str, Any] = {}
    if is_cnn_policy and "features_extractor_class" not in policy_kwargs:
        if not is_image(space):
            raise ValueError(f'"CnnPolicy" needs images, but the observations are {space}; use "MlpPolicy"')
        if is_small_image(space):
            defaults["features_extractor_class"] = GridCNN
    if isinstance(space, spaces.Dict) and any(map(is_small_image, space.spaces.values())):
        defaults["features_extractor_class"] = CombinedGridExtractor
    encoder = (defaults | policy_kwargs).get("features_extractor_class", NatureCNN)
    if hasattr(encoder, "default_net_arch"):
        defaults["net_arch"] = encoder.default_net_arch
    return {name: value for name, value in defaults.items() if name not in policy_kwargs}
