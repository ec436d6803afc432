"""The Q-learning agents' defaults, which depend on whether the observations are images."""

from typing import Any

from gymnasium import spaces

from sb3_ext.observations import has_images
from sb3_ext.off_policy.schedule import PerCallSchedule

VECTORS: dict[str, Any] = {
    "learning_rate": PerCallSchedule(2e-3, 2e-5),
    "learning_starts": 1000,
    "batch_size": 128,
    "steps_per_update": 4,
    "target_update_interval": 200,
    "buffer_size": 20_000,
    "per_alpha": 0.2,
    "per_beta": 0.7,
    "epsilon": (0.5, 0.02, 0.7),
    "epsilon_beside_noise": (0.3, 0.02, 0.7),
}
IMAGES: dict[str, Any] = {
    "learning_rate": 1e-4,
    "learning_starts": 5000,
    "batch_size": 32,
    "steps_per_update": 4,
    "target_update_interval": 2000,
    "buffer_size": 1_000_000,
    "per_alpha": 0.6,
    "per_beta": 0.4,
    "epsilon": (1.0, 0.01, 0.1),
    "epsilon_beside_noise": (0.0, 0.0, 0.1),
}


def defaults_for(
    space: spaces.Space, noisy: bool, n_steps: int, for_vectors: dict[str, Any], for_discrete: dict[str, Any]
) -> dict[str, Any]:
    """An agent's defaults, given its usual ``n_steps`` and where it departs from ``VECTORS``."""
    defaults: dict[str, Any] = (IMAGES if has_images(space) else VECTORS | for_vectors) | {"n_steps": n_steps}
    if isinstance(space, spaces.Discrete):
        defaults |= {"n_steps": 1, "target_update_interval": defaults["target_update_interval"] // n_steps}
        defaults |= for_discrete
    names = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")
    defaults |= dict(zip(names, defaults["epsilon_beside_noise" if noisy else "epsilon"], strict=True))
    return defaults | {"per_mode": "proportional", "per_final_beta": 1.0, "sb3_final_eps": defaults["epsilon"][1]}


def network_defaults(space: spaces.Space, has_quantiles: bool, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Our network for vectors. ``policy_kwargs`` with a ``net_arch`` build the network that they would in SB3."""
    if has_images(space) or "net_arch" in policy_kwargs:
        return {}
    quantiles = {"n_quantiles": policy_kwargs.get("n_quantiles", 32)} if has_quantiles else {}
    return {"net_arch": [128, 128], **quantiles}
