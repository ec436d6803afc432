"""``--save-freq`` and ``--trained-agent``: the files that belong with a saved model, and carrying on from it."""

import re
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_ext.off_policy import ReplayAlgorithm
from sb3_ext.persistence import ResumableAlgorithm


class Checkpoints(CheckpointCallback):
    """Keeps only the newest replay buffer, which may take gigabytes."""

    _last_buffer: Path | None = None

    def _on_step(self) -> bool:
        carry_on = super()._on_step()
        if self.save_replay_buffer and self.n_calls % self.save_freq == 0:
            if self._last_buffer is not None:
                self._last_buffer.unlink(missing_ok=True)
            self._last_buffer = Path(self._checkpoint_path("replay_buffer_", extension="pkl"))
        return carry_on


def checkpoint_file(model_path: str, kind: str) -> Path | None:
    """Where a checkpoint has its ``replay_buffer`` or ``vecnormalize``. None if the model is no checkpoint."""
    match = re.fullmatch(r"(.+)_(\d+_steps)\.zip", Path(model_path).name)
    return Path(model_path).with_name(f"{match[1]}_{kind}_{match[2]}.pkl") if match else None


def buffer_file(model_path: str) -> Path | None:
    """The buffer that was saved with a model. The zoo would give every model in a folder the final one's."""
    if Path(model_path).name == "best_model.zip":
        return None
    path = checkpoint_file(model_path, "replay_buffer") or Path(model_path).with_name("replay_buffer.pkl")
    return path if path.is_file() else None


def carry_on(model: ResumableAlgorithm, n_steps: int, may_resume: bool, **kwargs: Any) -> None:
    """Finish the model's run if it was cut short and ``may_resume``; or else add ``n_steps`` to it."""
    if may_resume and model.num_timesteps < model._total_timesteps:
        print(f"Resuming at step {model.num_timesteps} of {model._total_timesteps}")
        model.resume(**kwargs)
        return
    print(f"Carrying on from step {model.num_timesteps} for {n_steps} more")
    if isinstance(model, ReplayAlgorithm):
        model._refill_if_empty()
    model.learn(n_steps, reset_num_timesteps=False, **kwargs)
