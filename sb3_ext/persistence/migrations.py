"""Brings the attributes of an older file, or of a stock SB3 one, to the present format."""

from typing import Any

from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_ext.nn.channels import shortest_end
from sb3_ext.nn.encoders import with_channel_axis

#: The attribute that holds each part's state by name, from format 2 on.
STATE = "sb3_ext_state"
#: Format 1 pickled an object whose class is gone. The same number is saved with the weights, as ``head.scale``.
NOT_UNPICKLED = {"_return_size": None}

# Format 1 kept the state in private attributes of the model.
_FORMAT_1_PLACES = {
    "_rng": ("random", "generator"),
    "_saved_random_state": ("random", "global_state"),
    "_last_masks": ("collector", "masks"),
    "_rollout_steps": ("rollout", "n_steps"),
    "_rollout_episodes": ("rollout", "n_episodes"),
    "_early_actions": ("rollout", "early_actions"),
    "_progress_at_call": ("annealing", "progress_at_call"),
    "_run_id": ("keeper", "run_id"),
    "_agent_state": ("follower", "agent_state"),
    "_default_n_episodes": ("episodes", "default_number"),
}
_FORMAT_1_LEFTOVERS = (
    "_is_long_run",
    "_refill_until",
    "_paths_repaid",
    "_updates_at_call",
    "_updates_at_review",
    "_review_due",
    "_next_scale_check",
    "_return_size",
)
# What format 1 had no setting for, as it then behaved.
_FORMAT_1_DEFAULTS = {
    **dict.fromkeys(("normalize_observations", "normalize_returns", "layer_norm", "match_mean", "cut_windows"), False),
    "weight_averaging": 0,
    "exploration_hold": 1,
    "slow_noise": False,
    "per_eps": 1e-6,
}


def migrate(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    """Leaves the state of the parts in ``attributes[STATE]``.

    :param attributes: a model's, with the file's laid over the constructor's; changed in place
    :param saved: the file's alone, as JSON
    """
    version = attributes.pop("sb3_ext_format", 0)
    attributes.pop("sb3_ext_algorithm", None)
    if version == 0:
        _from_stock(attributes)
    if version <= 1:
        _from_format_1(attributes, was_normalized=version == 1 and _shows_normalization(saved))


def _from_stock(attributes: dict[str, Any]) -> None:
    """The buffer that SB3 chose by itself gives way to ours."""
    if attributes["replay_buffer_class"].__module__ == "stable_baselines3.common.buffers":
        kwargs = attributes["replay_buffer_kwargs"]
        attributes["replay_buffer_class"] = None
        attributes["replay_buffer_kwargs"] = {key: kwargs[key] for key in kwargs.keys() - {"n_steps", "gamma"}}
    # Like its network, a stock QRDQN's target stays as it was.
    if "n_quantiles" in attributes:
        attributes["double_q"] = False
    for name in ("batch_norm_stats", "batch_norm_stats_target"):
        attributes.pop(name, None)


def _from_format_1(attributes: dict[str, Any], was_normalized: bool) -> None:
    state: dict[str, Any] = {"settings": _format_1_settings(attributes)}
    for name, (part, key) in _FORMAT_1_PLACES.items():
        if name in attributes:
            state.setdefault(part, {})[key] = attributes.pop(name)
    for name in _FORMAT_1_LEFTOVERS:
        attributes.pop(name, None)

    left = attributes.pop("_anneal_scale", 1.0) * state.setdefault("annealing", {}).get("progress_at_call", 1.0)
    state["annealing"]["left_at_call"] = {"epsilon": left, "beta": left}
    state["learner"] = {"n_updates": attributes["_n_updates"]}
    state["warm_up"] = {"n_steps": attributes["num_timesteps"], "has_reward": True}
    rollout_buffer = attributes.pop("rollout_buffer", None)
    state.setdefault("episodes", {})["open_rollout"] = (
        rollout_buffer if attributes.pop("_rollout_open", False) else None
    )

    masked = attributes.pop("_use_masking", False) or state.setdefault("collector", {}).get("masks") is not None
    state.setdefault("collector", {})["mask_source"] = "method" if masked else None
    attributes["trained_with"] = ("masks",) * masked + ("VecNormalize",) * was_normalized
    attributes[STATE] = state


def _shows_normalization(saved: dict[str, Any]) -> bool:
    """Whether the file's last observation differs from the env's own, which format 1 keeps beside it."""
    seen, original = saved.get("_last_obs"), saved.get("_last_original_obs")
    return seen is not None and original is not None and seen != original


def _format_1_settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """Format 1 noted the defaults that it had filled in. A value that still equals its note was not given."""
    noted = attributes.pop("_defaults_used", {})
    now = dict(attributes)
    if "train_freq" in now and now["train_freq"].unit == TrainFrequencyUnit.STEP:
        now["train_freq"] = now["train_freq"].frequency
    defaults = {name: value for name, value in noted.items() if name in now and now[name] == value}
    derived = [*defaults, "exploration_schedule"]
    if "train_freq" in defaults and "gradient_steps" in defaults:
        defaults["steps_per_update"] = defaults["train_freq"] * noted.get("n_envs", 1) // defaults["gradient_steps"]
    # These follow from other settings, which may yet be changed.
    dependent = {"n_envs", "train_freq", "gradient_steps", "gamma"}
    if now.get("per_mode") != "proportional":
        dependent |= {"per_alpha", "per_beta"}
    defaults = _FORMAT_1_DEFAULTS | {name: value for name, value in defaults.items() if name not in dependent}
    # Format 1 took the shortest end of a grid for its channels.
    space, policy_kwargs = attributes["observation_space"], attributes["policy_kwargs"]
    defaults["policy"] = with_channel_axis(attributes.pop("_policy_defaults", {}), space, policy_kwargs, shortest_end)
    attributes["stats_window_size"] = attributes["_stats_window_size"]
    return {"given": [], "derived": [name for name in derived if name in attributes["_given"]], "defaults": defaults}
