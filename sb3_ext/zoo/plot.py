"""``sb3-ext plot``: a table and learning curves from a sweep's folder."""

import argparse
import math
import sys
from pathlib import Path

from sb3_ext.zoo.curves import learning_curves
from sb3_ext.zoo.errors import UsageError, suggestion
from sb3_ext.zoo.records import FILE_NAME, Record, read_records
from sb3_ext.zoo.table import Results, markdown_table


def _threshold(text: str) -> tuple[str, float]:
    env, _, score = text.rpartition(":")
    try:
        if env and math.isfinite(value := float(score.replace("\N{MINUS SIGN}", "-"))):
            return env, value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} must be ENV:SCORE, as in CartPole-v1:490")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sb3-ext plot", description="Print a sweep's table, and write results.md, steps.png and seconds.png."
    )
    parser.add_argument("-f", "--log-folder", type=Path, default=Path("logs/sweep"), help="default: %(default)s")
    parser.add_argument("-o", "--output", type=Path, help="the folder to write to; default: the sweep's")
    parser.add_argument("--algos", nargs="+", action="extend", metavar="ALGO", help="only these, in this order")
    parser.add_argument("--envs", nargs="+", action="extend", metavar="ENV", help="only these, in this order")
    parser.add_argument(
        "--thresholds",
        nargs="+",
        action="extend",
        type=_threshold,
        metavar="ENV:SCORE",
        help="add the seconds and env steps until an evaluation first reaches this score",
    )
    return parser


def _chosen(flag: str, asked: list[str] | None, found: list[str]) -> list[str]:
    for name in asked or ():
        if name not in found:
            way_out = suggestion(name, found, f"choose among {', '.join(dict.fromkeys(found))}")
            raise UsageError(f"{flag} has {name}, of which there is no finished run to show; {way_out}")
    return asked or sorted(set(found))


def _grouped(records: list[Record], algos: list[str] | None, envs: list[str] | None) -> Results:
    algos = _chosen("--algos", algos, [record.algo for record in records])
    records = [record for record in records if record.algo in algos]
    return {
        env: {
            algo: seeds
            for algo in algos
            if (seeds := [record for record in records if (record.env, record.algo) == (env, algo)])
        }
        for env in _chosen("--envs", envs, [record.env for record in records])
    }


def _terms(record: Record) -> str:
    return repr((sorted(record.arguments), record.hyperparameters, len(record.returns)))


def plot(command_line: list[str]) -> None:
    options = _parser().parse_args(command_line)
    records = read_records(options.log_folder)
    if not records:
        raise UsageError(f"-f ({options.log_folder}) has no <algo>/<run>/{FILE_NAME}; give it the folder of a sweep")
    results = _grouped(records, options.algos, options.envs)
    thresholds = dict(options.thresholds or ())
    _chosen("--thresholds", list(thresholds), list(results))
    for env, by_algo in results.items():
        for algo, seeds in by_algo.items():
            if len(set(map(_terms, seeds))) > 1:
                print(f"Warning: the seeds of {algo} on {env} ran with different flags or configs", file=sys.stderr)

    table = markdown_table(results, thresholds)
    output = options.output or options.log_folder
    try:
        output.mkdir(parents=True, exist_ok=True)
        (output / "results.md").write_text(table, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"-o ({output}) must be a folder that can be written to: {error}") from error
    for unit in ("steps", "seconds"):
        learning_curves(results, unit).savefig(output / f"{unit}.png", dpi=120)
    print(table, end="")
    print(f"Wrote results.md, steps.png and seconds.png in {output}", file=sys.stderr)
