"""The folder of a run that is not finished: whose it is, and where the run can resume."""

import itertools
import json
import os
import re
import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_sb3 import EnvironmentName

from sb3_ext.persistence import atomic_write
from sb3_ext.zoo.continuation import SavedModel
from sb3_ext.zoo.records import Record

OUTPUT = "output.txt"
#: The attributes of SB3's ``EvalCallback`` that carry over to a resumed run.
EVALUATION_STATE = (
    *("best_mean_reward", "evaluations_timesteps", "evaluations_results", "evaluations_length"),
    "evaluations_successes",
)
# A folder inside the run's, which proves that a sweep made it and holds the progress at each checkpoint.
_OURS = ".sb3-ext-sweep"
_CHECKPOINT = re.compile(r"rl_model_(?:replay_buffer_|vecnormalize_)?(\d+)_steps\.(?:zip|pkl)")


class Progress(NamedTuple):
    """A run's record and the state of its evaluations, at a checkpoint."""

    folder: Path
    record: Record
    evaluation: dict[str, Any]

    @property
    def model(self) -> Path:
        return self.folder / f"rl_model_{self.record.steps}_steps.zip"

    def write(self) -> None:
        with atomic_write(self.folder / _OURS / f"{self.record.steps}.json") as file:
            file.write(
                json.dumps([asdict(self.record), self.evaluation], default=lambda number: number.item()).encode()
            )


def is_foreign(folder: Path) -> bool:
    return os.path.lexists(folder) and not (folder / _OURS).is_dir() and (not folder.is_dir() or any(folder.iterdir()))


def last_checkpoint(folder: Path) -> Progress | None:
    """The latest checkpoint that has all that it needs."""
    for path in sorted((folder / _OURS).glob("[0-9]*.json"), key=lambda path: int(path.stem), reverse=True):
        fields, evaluation = json.loads(path.read_bytes())
        progress = Progress(folder, Record(**fields), evaluation)
        saved = SavedModel(progress.model, EnvironmentName(progress.record.env))
        normalized = progress.record.hyperparameters.get("normalize", "False") not in ("False", "None", "0")
        if zipfile.is_zipfile(progress.model) and (saved.statistics.is_file() or not normalized):
            return progress
    return None


def claim(folder: Path) -> None:
    """Mark a folder as a sweep's, and rename whatever the run would write over, since a user may have edited it."""
    (folder / _OURS).mkdir(parents=True, exist_ok=True)
    env, progress = folder.name.rpartition("_")[0], last_checkpoint(folder)
    step = progress.record.steps if progress else 0
    best = ["best_model.zip", f"{env}/vecnormalize.pkl"]
    names = [OUTPUT, "evaluations.npz", f"{env}.zip", "replay_buffer.pkl", *best]
    names += [f"{env}/{name}" for name in ("args.yml", "command.txt", "config.yml")]
    for name in os.listdir(folder):
        checkpoint = _CHECKPOINT.fullmatch(name)
        if re.fullmatch(r"\d+\.monitor\.csv", name) or (checkpoint and int(checkpoint[1]) > step):
            names.append(name)
    prefixes = (f"attempt_{number}." for number in itertools.count(1))
    prefix = next(prefix for prefix in prefixes if not any(folder.rglob(f"{prefix}*")))
    for name in names:
        if os.path.lexists(path := folder / name):
            kept = path.rename(path.with_name(prefix + path.name))
            if progress and name in best and kept.is_file():
                # The resumed run writes these only if it does better.
                shutil.copyfile(kept, path)
