"""``sb3-ext train`` and ``sb3-ext enjoy``: rl_zoo3's programs, after a look at what their flags need."""

import argparse
import io
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import rl_zoo3.enjoy
import rl_zoo3.train
from rl_zoo3.utils import get_model_path

from sb3_ext.zoo import register
from sb3_ext.zoo.agents import AGENTS
from sb3_ext.zoo.envs import import_packages, require_env
from sb3_ext.zoo.errors import UsageError, require_extra
from sb3_ext.zoo.flags import parser_of, replaced
from sb3_ext.zoo.manager import Manager


def _prepare(program: Callable[[], None], arguments: list[str]) -> argparse.Namespace:
    register()
    options = parser_of(program, f"sb3-ext {program.__name__}").parse_args(arguments)
    import_packages(options.gym_packages)
    require_env(getattr(options.env, "gym_id", options.env))
    return options


def train(arguments: list[str], manager: Callable[..., Manager] = Manager) -> None:
    options = _prepare(rl_zoo3.train.train, arguments)
    if options.optimize_hyperparameters:
        # The zoo would find out only when it writes its report, after the last trial.
        require_extra("-optimize", "zoo", "pandas")
    with (
        replaced(vars(sys), argv=["sb3-ext train", *arguments]),
        replaced(vars(rl_zoo3.train), ExperimentManager=manager),
    ):
        rl_zoo3.train.train()


def enjoy(arguments: list[str]) -> None:
    options = _prepare(rl_zoo3.enjoy.enjoy, arguments)
    if options.algo in AGENTS:
        _require_model(options)
    if options.reward_log and (log := next(Path(options.reward_log).glob("[0-9]*.monitor.csv"), None)):
        raise UsageError(f"--reward-log would overwrite {log}; choose another folder")
    with replaced(vars(sys), argv=["sb3-ext enjoy", *arguments]):
        rl_zoo3.enjoy.enjoy()


def _require_model(options: argparse.Namespace) -> None:
    """The zoo would try to download a missing model, and its hub has none of ours."""
    which = (options.load_best, options.load_checkpoint, options.load_last_checkpoint)
    try:
        with redirect_stdout(io.StringIO()):
            get_model_path(options.exp_id, options.folder, options.algo, options.env, *which)
    except (AssertionError, ValueError) as error:
        raise UsageError(
            f"{error}; give -f the folder that train or sweep wrote to (train's default is logs), and --exp-id the "
            "run's number if it is not the latest"
        ) from error
