"""An agent's side of its replay buffer: making it, filling it, and knowing whether a saved one belongs to the run."""

import pickle
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.save_util import open_path, save_to_pkl
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.acting.masks import INFO_KEY
from sb3_ext.arguments import require_finite
from sb3_ext.config import Config
from sb3_ext.observations import Observation
from sb3_ext.off_policy.config import BUFFER_SETTINGS
from sb3_ext.parts import Part
from sb3_ext.persistence.files import File, atomic_write
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.stock import PLAIN_BUFFERS, copy_transitions, cut_open_episodes, with_one_axis

# For each buffer, the keeper that last configured it and with what. Two agents may share one.
_PASSED_ON: "WeakKeyDictionary[ReplayBuffer, tuple[ReplayKeeper, dict[str, Any]]]" = WeakKeyDictionary()


class Step(NamedTuple):
    """One step of every env, in the env's own units. Where an episode ended, ``next_obs`` is its final observation."""

    obs: Observation
    actions: np.ndarray
    rewards: np.ndarray
    next_obs: Observation
    dones: np.ndarray
    infos: list[dict[str, Any]]
    masks: np.ndarray | None = None
    next_masks: np.ndarray | None = None
    #: True where the action was not the policy's choice, so that earlier windows must end before it.
    off_policy: np.ndarray | None = None


def store(buffer: ReplayBuffer, step: Step) -> None:
    """A step that cannot be stored raises, and leaves the buffer's transitions as they were."""
    obs, actions, rewards, next_obs, dones, infos, masks, next_masks, off_policy = step
    if isinstance(buffer, PrioritizedReplayBuffer):
        if next_masks is None and INFO_KEY in set().union(*infos):
            # The run does not obey them, and nor must the buffer.
            infos = [{key: value for key, value in info.items() if key != INFO_KEY} for info in infos]
        # A subclass's ``add`` may have SB3's signature.
        buffer.add(obs, next_obs, actions, rewards, dones, infos, *() if next_masks is None else (next_masks,))
        if masks is not None or off_policy is not None:
            buffer.annotate(masks, off_policy)
        return
    for name, values in (("reward", rewards), ("observation", obs), ("next observation", next_obs)):
        require_finite(name, values)
    if off_policy is not None and isinstance(buffer, NStepReplayBuffer):
        cut_open_episodes(buffer, off_policy)
    # SB3's Dict buffers reshape the entries of the dicts that they are given.
    copies: list[Any] = [dict(part) if isinstance(part, dict) else part for part in (obs, next_obs)]
    buffer.add(copies[0], copies[1], actions, rewards, dones, infos)


def make_buffer(model: BaseAlgorithm, config: Config, size: int, buffer_class: Any) -> Any:
    kwargs = dict(config.replay_buffer_kwargs)
    if issubclass(buffer_class, HerReplayBuffer):
        kwargs["env"] = _env_for_her(model)
    buffer = buffer_class(
        size,
        model.observation_space,
        with_one_axis(model.action_space),
        device=model.device,
        n_envs=model.n_envs,
        optimize_memory_usage=config.optimize_memory_usage,
        **kwargs,
    )
    buffer.action_space = model.action_space
    return buffer


def home_of(buffer: ReplayBuffer | None) -> str | None:
    """The type of device that a buffer's data is on, or None if it has none. SB3's buffers are on the host."""
    held = [each for each in (buffer, getattr(buffer, "logs", None)) if each is not None and each.size()]
    is_beside = all(isinstance(each, PrioritizedReplayBuffer) and each.is_beside(each.device) for each in held)
    return None if not held else held[0].device.type if is_beside else "cpu"


def has_shape(buffer: ReplayBuffer, config: Config, name: str) -> bool:
    """Whether a buffer is already as one of the settings in ``BUFFER_SHAPE`` would make it."""
    if name == "buffer_size":
        return buffer.buffer_size == max(config.buffer_size // buffer.n_envs, 1)
    return name == "replay_buffer_class" and type(buffer) is config.replay_buffer_class


def _env_for_her(model: BaseAlgorithm) -> Any:
    if model.env is None:
        raise ValueError("HerReplayBuffer needs an env: pass one to load(), or call set_env()")
    return model.env


class ReplayKeeper(Part):
    """Passes ``gamma``, ``n_steps`` and ``per_*`` on to the buffer, and notices when a user writes them there."""

    saved = ("run_id",)

    #: Drawn when a run starts. With the step count it tells which saved buffer belongs to which saved model.
    run_id = 0
    #: The stamp of a buffer loaded since the agent last learned: () if the file had none.
    loaded_stamp: tuple | None = None

    def configure(self, buffer: ReplayBuffer, config: Config, annealed: float) -> None:
        """:param annealed: how far β is on its way, from 0 to 1"""
        values: dict[str, Any] = {}
        if isinstance(buffer, PrioritizedReplayBuffer | NStepReplayBuffer):
            values = {"gamma": config.gamma, "n_steps": config.n_steps}
        if isinstance(buffer, PrioritizedReplayBuffer):
            values["mode"] = config.per_mode
            if config.per_mode != "uniform":
                beta = config.per_beta + annealed * (config.per_final_beta - config.per_beta)
                values |= {"alpha": config.per_alpha, "beta": beta, "eps": config.per_eps or 0.0}
        for name, value in values.items():
            setattr(buffer, name, value)
        _PASSED_ON[buffer] = self, values
        if logs := getattr(buffer, "logs", None):
            # Whoever made the logs acted in their own way, so by default no window runs past a logged step.
            for name, value in (values | {"n_steps": config.given["n_steps"] or 1}).items():
                setattr(logs, name, value)

    def settings_written_on(self, buffer: ReplayBuffer | None, config: Config) -> dict[str, Any]:
        """By the agent's names. A buffer that has been put in by hand brings its class, and is given the rest."""
        keeper, values = _PASSED_ON.get(buffer, (None, {})) if buffer is not None else (self, {})
        if keeper is not self:
            return {} if type(buffer) is config.replay_buffer_class else {"replay_buffer_class": type(buffer)}
        written = {name: now for name, value in values.items() if (now := getattr(buffer, name)) != value}
        if not written:
            return written
        values |= written
        settings = {BUFFER_SETTINGS[name]: value for name, value in written.items()}
        return settings | ({"per_final_beta": written["beta"]} if "beta" in written else {})

    def require_own_buffer(self, step: int) -> None:
        stamp = self.loaded_stamp
        if stamp is not None and stamp != (self.run_id, step):
            origin = f"at step {stamp[1]}" if stamp and stamp[0] == self.run_id else "by another run"
            raise ValueError(
                f"The replay buffer was saved {origin}, but the model is at step {step}; "
                "load the buffer that was saved with it, or carry on with learn(reset_num_timesteps=False)"
            )

    def save(self, buffer: Any, path: File, step: int, verbose: int) -> None:
        if buffer is None:
            raise ValueError("There is no replay buffer to save: model.replay_buffer is None")
        buffer.sb3_ext_stamp = (self.run_id, step) if self.loaded_stamp is None else self.loaded_stamp
        try:
            with atomic_write(path, "pkl") as file:
                save_to_pkl(file, buffer, verbose)
        finally:
            del buffer.sb3_ext_stamp

    def load(self, path: File, model: Any, config: Config, truncate: bool | None) -> ReplayBuffer:
        """The file's buffer, made to suit the model, or else ``ValueError``."""
        buffer = _read_buffer(path)
        stamp = vars(buffer).pop("sb3_ext_stamp", ())
        for name in ("observation_space", "action_space", "n_envs"):
            if getattr(buffer, name) != getattr(model, name):
                raise ValueError(f"The buffer's {name} is {getattr(buffer, name)}, the model's {getattr(model, name)}")
        space = buffer.action_space
        if not stamp and isinstance(space, spaces.Box) and type(buffer) in PLAIN_BUFFERS:
            # SB3's own agents store such actions scaled to [-1, 1].
            buffer.actions[...] = space.low.ravel() + (buffer.actions + 1) / 2 * (space.high - space.low).ravel()
        wanted = config.replay_buffer_class if model.replay_buffer is None else type(model.replay_buffer)
        if issubclass(wanted, PrioritizedReplayBuffer) and type(buffer) in PLAIN_BUFFERS:
            stock, buffer = buffer, make_buffer(model, config, buffer.buffer_size * model.n_envs, wanted)
            copy_transitions(stock, buffer)  # type: ignore[arg-type]
        elif type(buffer) is not wanted:
            raise ValueError(f"The file holds a {type(buffer).__name__}, but the model uses a {wanted.__name__}")

        buffer.device = model.device
        if logs := getattr(buffer, "logs", None):
            logs.device = model.device
        if isinstance(buffer, HerReplayBuffer):
            buffer.set_env(_env_for_her(model))
        if stamp != (self.run_id, model.num_timesteps) if truncate is None else truncate:
            cut_open_episodes(buffer)
        self.loaded_stamp = stamp
        return buffer


def _read_buffer(path: File) -> ReplayBuffer:
    file = open_path(path, "r", suffix="pkl")
    try:
        buffer = pickle.load(file)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a saved replay buffer ({error})") from error
    finally:
        if file is not path:
            file.close()
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"{path} holds a {type(buffer).__name__}, not a replay buffer")
    return buffer
