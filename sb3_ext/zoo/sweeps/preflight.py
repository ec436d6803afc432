"""All that a sweep can find wrong before it starts a run."""

import argparse
import copy
import io
import tempfile
import warnings
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any

import rl_zoo3.train
import torch as th

from sb3_ext.zoo.agents import AGENTS
from sb3_ext.zoo.errors import UsageError
from sb3_ext.zoo.flags import StoreTexts, parser_of
from sb3_ext.zoo.manager import Manager
from sb3_ext.zoo.records import FILE_NAME, Record, described
from sb3_ext.zoo.sweeps.progress import OUTPUT, last_checkpoint
from sb3_ext.zoo.sweeps.worker import Run, occupied

_TUNING = (
    *("optimize_hyperparameters", "optimization_log_path", "n_trials", "max_total_trials", "no_optim_plots"),
    *("sampler", "pruner", "n_startup_trials", "n_evaluations"),
)
_REFUSED = {
    "algo": "use --algos",
    "env": "use --envs",
    "seed": "use --seeds",
    "log_folder": "use -f",
    "n_jobs": "use --jobs",
    "uuid": "a run's folder is named after its seed, so leave it out",
    "progress": f"a run's output goes to its {OUTPUT}, so leave it out",
    **dict.fromkeys(("trained_agent", "truncate_last_trajectory"), "continue a model with sb3-ext train"),
    **dict.fromkeys(_TUNING, "tune with sb3-ext train -optimize"),
}
_MAX_REHEARSED = {"n_envs": 2, "buffer_size": 1000}
_UNSET = object()


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse_train_flags(arguments: list[str]) -> argparse.Namespace:
    """The flags that a sweep passes on to ``train``."""
    parser = parser_of(rl_zoo3.train.train, "sb3-ext sweep")
    parser.usage = argparse.SUPPRESS
    given = parser.parse_args(arguments, argparse.Namespace(**dict.fromkeys(_REFUSED, _UNSET)))
    for name, way_out in _REFUSED.items():
        if getattr(given, name) is not _UNSET:
            raise UsageError(f"{_flag(name)} cannot apply in a sweep; {way_out}")
    if given.trial_id is None and (given.storage or given.study_name):
        raise UsageError("--storage and --study-name cannot apply in a sweep without --trial-id; add it")
    for name in ("eval_episodes", "n_eval_envs"):
        if getattr(given, name) < 1:
            raise UsageError(f"{_flag(name)} ({getattr(given, name)}) must be at least 1")
    if given.device != "auto":
        try:
            th.device(given.device)
        except RuntimeError as error:
            raise UsageError(f"--device ({given.device}) must be auto, or a device such as cpu or cuda") from error
    return parser.parse_args(arguments)


class _Rehearsal(Manager):
    """Sets a run up in miniature."""

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        for name, most in _MAX_REHEARSED.items():
            if type(hyperparams.get(name)) is int:
                hyperparams[name] = min(hyperparams[name], most)
        return super()._preprocess_hyperparams(hyperparams)


def rehearse(algo: str, env: str, flags: argparse.Namespace, build: bool) -> dict[str, str]:
    """Read a run's config and return it as its record would hold it; with ``build``, make its envs and agent too."""
    names = ("n_timesteps", "hyperparams", "env_kwargs", "eval_env_kwargs", "storage", "study_name", "trial_id")
    kwargs = copy.deepcopy({name: getattr(flags, name) for name in names})
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            manager = _Rehearsal(flags, algo, env, folder, config=flags.conf_file, device="cpu", verbose=0, **kwargs)
            settings = described(manager.read_hyperparameters()[1])
            if build and (built := manager.setup_experiment()):
                for holder in (built[0].env, getattr(manager.callbacks[-1], "eval_env", None)):
                    assert holder is not None
                    holder.close()
        except UsageError as error:
            raise UsageError(f"{algo} on {env}: {error}") from error
        except Exception as error:
            raise UsageError(
                f"{algo} on {env} cannot be set up: {type(error).__name__}: {error}\n"
                "sb3-ext train with the same flags shows the traceback"
            ) from error
    return settings


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    pairs = {name: (before.get(name, "unset"), now.get(name, "unset")) for name in sorted(before | now)}
    return [f"{name} was {old} and is now {new}" for name, (old, new) in pairs.items() if old != new]


def _by_flag(arguments: list[str]) -> dict[str, Any]:
    """Flags in a form that their order and spelling do not affect. Nothing in them is evaluated."""
    values = vars(parser_of(rl_zoo3.train.train, "sb3-ext sweep", StoreTexts).parse_args(arguments))
    return {_flag(name): value for name, value in values.items()}


def is_finished(run: Run) -> bool:
    if (run.folder / FILE_NAME).exists():
        return True
    if reason := occupied(run):
        raise UsageError(reason)
    return False


def _terms(run: Run, final_episodes: int, release: str) -> dict[str, Any]:
    """Another release may give our agents other defaults."""
    return {"--final-episodes": final_episodes} | ({"sb3-ext's version": release} if run.algo in AGENTS else {})


def require_same(run: Run, arguments: list[str], settings: dict[str, str], final_episodes: int) -> None:
    """Refuse to take a finished run, or to resume an interrupted one, that is now asked for in other terms."""
    if (run.folder / FILE_NAME).exists():
        state, record = "is finished", Record.read(run.folder)
    elif progress := last_checkpoint(run.folder):
        state, record, final_episodes = "has a checkpoint to resume from", progress.record, 0
    else:
        return
    differences = _differences(
        _by_flag(record.arguments) | record.hyperparameters | _terms(run, len(record.returns), record.version),
        _by_flag(arguments) | settings | _terms(run, final_episodes, version("sb3-ext")),
    )
    if differences:
        raise UsageError(
            f"{run} {state}, but {'; '.join(differences)}. Ask for what it had, choose another folder with -f, "
            f"or delete {run.folder} to have it redone"
        )
