"""REINFORCE's defaults. Nothing in them depends on the length of the run."""

import math
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_ext.nn.encoders import has_large_images
from sb3_ext.observations import has_images, space_parts
from sb3_ext.policy_gradient.policies import GaussianPolicy, SoftmaxPolicy
from sb3_ext.policy_gradient.policy_choice import POLICY_ALIASES, MlpPolicy

# Adam moves every weight by about the rate, so the more weights feed an output, the less it takes.
LINEAR_RATE, MLP_RATE, GRID_RATE, IMAGE_RATE = 0.2, 3e-3, 1e-3, 3e-4
#: The default learning rate has halved after this many updates.
UPDATES_TO_HALVE = 75


@dataclass(frozen=True)
class FallingRate:
    """A learning rate that falls with the model's own count of updates, to a tenth of where it starts.

    :param policy: the first rate of the policy's steps
    :param baseline: the first rate of the baseline's
    """

    policy: float
    baseline: float

    def __call__(self, progress_remaining: float) -> float:
        """SB3 asks for the rate to build the optimizer with."""
        return self.policy

    def after(self, n_updates: int) -> tuple[float, float]:
        """The policy's rate and the baseline's."""
        left = max(1 / (1 + n_updates / UPDATES_TO_HALVE), 0.1)
        return self.policy * left, self.baseline * left


def reinforce_defaults(space: spaces.Space, policy_class: type, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """:param policy_class: as the user gave it"""
    encoder = policy_kwargs.get("features_extractor_class", FlattenExtractor if policy_class is MlpPolicy else None)
    is_flat = encoder is FlattenExtractor or (encoder is None and not has_images(space))
    features, layers = policy_kwargs.get("features"), policy_kwargs.get("net_arch")
    if features is None:
        hidden = layers.get("pi", []) if isinstance(layers, dict) else layers
        is_linear = is_flat and hidden is not None and not hidden
    else:
        is_linear = not isinstance(features, nn.Module) or not list(features.parameters())

    rate = IMAGE_RATE if has_large_images(space) else GRID_RATE if has_images(space) and not is_flat else MLP_RATE
    n_inputs = sum(math.prod(part.shape or ()) for part in space_parts(space))
    linear_rate = max(LINEAR_RATE * min(2 / math.sqrt(n_inputs), 1), rate)
    baseline_is_linear = is_flat and (layers.get("vf", []) if isinstance(layers, dict) else layers) in ([], ())

    # A user's code may rely on the values as they are, and φ(s)ᵀθ without a constant term cannot be centred.
    reads_raw_values = (
        policy_class not in (*POLICY_ALIASES.values(), SoftmaxPolicy, GaussianPolicy)
        or not (encoder is None or getattr(encoder, "__module__", "").startswith(("stable_baselines3.", "sb3_ext.")))
        or features is not None
        or (is_linear and not policy_kwargs.get("bias", True))
    )
    return {
        "learning_rate": FallingRate(linear_rate if is_linear else rate, linear_rate if baseline_is_linear else rate),
        "normalize_observations": not (reads_raw_values or has_large_images(space)),
        "normalize_returns": True,
    }
