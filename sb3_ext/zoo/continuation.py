"""``--save-freq`` and ``--trained-agent``: the files that belong with a saved model, and carrying on from it."""

import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_ext.persistence import atomic_write
from sb3_ext.persistence.files import read_attributes
from sb3_ext.zoo.configs.spelling import read_scalar
from sb3_ext.zoo.errors import UsageError


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class Checkpoints(CheckpointCallback):
    """Writes the model last, so that one which exists is complete. Keeps only the newest buffer, which may be huge."""

    def __init__(self, save_freq: int, save_path: str, save_replay_buffer: bool) -> None:
        super().__init__(save_freq, save_path, save_replay_buffer=save_replay_buffer, save_vecnormalize=True)
        self.before_model: Callable[[BaseAlgorithm], None] = lambda model: None
        self._buffers: list[tuple[Path, object]] = []

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq:
            return True
        model: Any = self.model
        if (statistics := model.get_vec_normalize_env()) is not None:
            with atomic_write(self._checkpoint_path("vecnormalize_", "pkl")) as file:
                pickle.dump(statistics, file)
        if self.save_replay_buffer and getattr(model, "replay_buffer", None) is not None:
            with atomic_write(path := Path(self._checkpoint_path("replay_buffer_", "pkl"))) as file:
                model.save_replay_buffer(file)
            self._buffers.append((path, _stamp(path)))
        self.before_model(model)
        with atomic_write(self._checkpoint_path(extension="zip")) as file:
            model.save(file)
        if len(self._buffers) > 1:
            path, stamp = self._buffers.pop(0)
            if _stamp(path) == stamp:
                path.unlink()
        return True


class SavedModel:
    """A model's file in a run's folder.

    :param env_name: as the zoo writes it in paths
    """

    def __init__(self, path: str | Path, env_name: str) -> None:
        self.path = Path(path)
        self._settings = self.path.parent / env_name
        self._checkpoint = re.fullmatch(r"(.+)_(\d+_steps)\.zip", self.path.name)
        self.statistics = self._checkpoint_file("vecnormalize") or self._settings / "vecnormalize.pkl"

    def _checkpoint_file(self, kind: str) -> Path | None:
        match = self._checkpoint
        return self.path.with_name(f"{match[1]}_{kind}_{match[2]}.pkl") if match else None

    def _setting(self, file_name: str, name: str) -> Any:
        """What the model's run had in ``config.yml`` or ``args.yml``. Python objects in them are not built."""
        path = self._settings / file_name
        content = yaml.load(path.read_bytes(), yaml.BaseLoader) if path.is_file() else None
        # The zoo writes an OrderedDict, which is a list that holds a list of pairs.
        value = dict(content[0] if isinstance(content, list) else content or {}).get(name)
        return read_scalar(name, value) if isinstance(value, str) else value

    def buffer(self) -> Path | None:
        """The zoo would give every model in a folder the final one's."""
        path = self._checkpoint_file("replay_buffer") or self.path.with_name("replay_buffer.pkl")
        return path if path.is_file() and self.path.name != "best_model.zip" else None

    def was_normalized(self) -> bool:
        if self.statistics.is_file():
            return True
        if (self._settings / "config.yml").is_file():
            return bool(self._setting("config.yml", "normalize"))
        return "VecNormalize" in str(read_attributes(self.path).get("trained_with"))

    def require_statistics(self) -> None:
        if not self.statistics.is_file():
            raise UsageError(
                f"normalize needs the VecNormalize statistics that {self.path} was trained with, but "
                f"{self.statistics} is missing; restore it, choose another checkpoint, or leave normalize out if the "
                "model was trained without it"
            )

    def carry_on(self, model: Any, n_steps: int, steps_given: bool, **kwargs: Any) -> None:
        """Finish the model's run if it was cut short; or else, or if another budget is given, add ``n_steps`` to it."""
        asked = max(self._setting("args.yml", "n_timesteps") or 0, 0) or self._setting("config.yml", "n_timesteps")
        same_budget = not steps_given or n_steps in (model._total_timesteps, asked)
        if same_budget and (self._checkpoint or model.num_timesteps < model._total_timesteps):
            print(f"Resuming at step {model.num_timesteps} of {model._total_timesteps}")
            model.resume(**kwargs)
            return
        print(f"Carrying on from step {model.num_timesteps} for {n_steps} more")
        model.learn(n_steps, reset_num_timesteps=False, **kwargs)
