"""The Q-learning agents' defaults. Nothing in them depends on the length of the run."""

from typing import Any

from gymnasium import spaces

from sb3_ext.nn.encoders import has_large_images

#: Switches off all that the defaults add to the papers' agents: ``RainbowDQN("MlpPolicy", env, **AS_PUBLISHED)``.
AS_PUBLISHED: dict[str, Any] = {
    "normalize_observations": False,
    "normalize_returns": False,
    "layer_norm": False,
    "weight_averaging": 0,
    "cut_windows": False,
    "exploration_hold": 1,
    "slow_noise": False,
    "match_mean": False,
}
#: For everything but Atari-sized images. benchmarks/suite measures it.
RECIPE: dict[str, Any] = {
    "learning_rate": 1e-3,
    "learning_starts": 500,
    "batch_size": 128,
    "steps_per_update": 4,
    "buffer_size": 200_000,
    "n_steps": 3,
    "double_q": True,
    "dueling": True,
    "cut_windows": True,
    "weight_averaging": 500,
    "target_update_interval": 100,
    "per_mode": "proportional",
    "per_alpha": 0.5,
    "per_beta": 1.0,
    "per_final_beta": 1.0,
    "per_eps": 0.05,
    "exploration_initial_eps": 1.0,
    "exploration_final_eps": 0.01,
    "exploration_half_life": 1000,
    "exploration_hold": 100,
    "noisy_std": 0.01,
    "slow_noise": True,
    "normalize_observations": True,
    "normalize_returns": True,
    "layer_norm": True,
    "match_mean": True,
    "cql_alpha": 1.0,
    "net_arch": [128, 128],
    "n_quantiles": 16,
    "most_joint_actions": 128,
    "sequence_length": 64,
}
#: With convolutions the arithmetic outweighs an update's fixed cost, so smaller and more frequent ones cost no more.
GRIDS: dict[str, Any] = {"batch_size": 64, "steps_per_update": 2}
#: With a memory, a batch is of whole sequences. So it has fewer samples, and more steps.
SEQUENCES: dict[str, Any] = {"batch_size": 8, "steps_per_update": 32}
#: For large images, where the papers' agents are known to work.
ATARI: dict[str, Any] = (
    RECIPE
    | AS_PUBLISHED
    | {
        "learning_rate": 1e-4,
        "learning_starts": 5000,
        "batch_size": 32,
        "buffer_size": 1_000_000,
        "target_update_interval": 2000,
        "per_alpha": 0.6,
        "per_beta": 0.4,
        "per_eps": 1e-6,
        "exploration_half_life": 10_000,
        "noisy_std": 0.5,
        "net_arch": None,
        "n_quantiles": None,
    }
)


def defaults_for(
    space: spaces.Space, is_convolutional: bool, noisy: bool, recurrent: bool, own: dict, papers: dict
) -> dict[str, Any]:
    """The defaults of one agent.

    :param own: where the agent differs from ``RECIPE``
    :param papers: where its paper differs from ``ATARI``
    """
    if has_large_images(space):
        return ATARI | papers | (SEQUENCES if recurrent else {}) | ({"exploration_initial_eps": 0.0} if noisy else {})
    # Updates on sequences are few and large, so each takes a longer step and looks further ahead.
    memory = SEQUENCES | {"learning_rate": 3e-3, "n_steps": 10} if recurrent else {}
    # A convolution's weights each serve many cells, so the same step moves the values further.
    encoder = {"learning_rate": 3e-4} if is_convolutional else {}
    # Numbered states share nothing, so each would have to average out the older policies in its windows alone.
    numbered = {"n_steps": 1} if isinstance(space, spaces.Discrete) else {}
    return RECIPE | own | (GRIDS if is_convolutional else {}) | memory | encoder | numbered
