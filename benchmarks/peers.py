"""Env steps a second in whole training loops on CartPole: our agents against SBX, Tianshou and TorchRL.

pip install ".[peers]"
python benchmarks/peers.py

All have the same network, batch, updates per step, ε, target interval and Adam, and the run fails unless their counts
of env steps, updates and parameters agree. Each lives in a process of its own. After a warm-up, a peer tries its
settings (one thread or all, say) and keeps the fastest. Then they take turns, and a ratio is the median over those
rounds. The start-up is what construction and the warm-up take beyond the steady speed, with an empty compile cache and
without imports. Inductor keeps its precompiled header outside that cache, which helps TorchRL alone.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch as th
from peer_agents import Task, Work
from speed import SHARED, SMALL, ZOO


class Case(NamedTuple):
    algorithm: str
    settings: dict[str, Any]
    steps_per_round: int


CASES = {
    "dqn": Case("dqn", SMALL, 1024),
    "dqn-zoo": Case("dqn", ZOO, 512),
    "per_dqn": Case("per_dqn", SMALL, 1024),
    "per_dqn-zoo": Case("per_dqn", ZOO, 512),
    "rainbow": Case("rainbow", SMALL, 512),
    "per_qrdqn": Case("per_qrdqn", SMALL, 512),
}
WARM_UP_STEPS, TRIAL_STEPS = 512, 256


@dataclass(frozen=True)
class Contestant:
    """A library, set up in one way.

    :param library: its module in ``peer_agents``
    :param options: for its ``Agent``
    :param trials: settings that can change between rounds, of which it keeps the fastest
    :param follows: an earlier contestant, whose choice of setting it starts from
    """

    name: str
    library: str
    algorithms: Sequence[str] = ("dqn", "per_dqn", "rainbow", "per_qrdqn")
    devices: Sequence[str] = ("cpu", "cuda")
    options: Mapping[str, bool] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    trials: Sequence[dict[str, Any]] = ({},)
    follows: str = ""


THREADS = [{"threads": count} for count in sorted({1, th.get_num_threads()})]
# JAX sizes its thread pool once, so that takes a second process.
JAX_ONE_THREAD = {"PJRT_NPROC": "1", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false"}
# A change of thread count would compile everything again.
COMPILED: dict[str, Any] = {"follows": "TorchRL", "trials": ({"compiled_policy": True}, {"compiled_policy": False})}
CUDA_GRAPHS = {"compiled": True, "cuda_graphs": True}
CONTESTANTS = [
    Contestant("ours", "sb3_ext"),
    Contestant("SBX", "sbx", ["dqn"]),
    Contestant("SBX, one thread", "sbx", ["dqn"], ["cpu"], environment=JAX_ONE_THREAD),
    Contestant("Tianshou", "tianshou", trials=THREADS),
    Contestant("TorchRL", "torchrl", ["dqn", "per_dqn", "rainbow"], trials=THREADS),
    # Its distributional loss reads numbers out of tensors, so compiling gains nothing and a CUDA graph cannot hold it.
    Contestant("TorchRL, compiled", "torchrl", ["dqn", "per_dqn"], options={"compiled": True}, **COMPILED),
    Contestant("TorchRL, CUDA graphs", "torchrl", ["dqn", "per_dqn"], ["cuda"], CUDA_GRAPHS, **COMPILED),
]
PEERS = sorted({contestant.library for contestant in CONTESTANTS[1:]})


class Runner:
    """A contestant in its process, which sleeps between calls."""

    def __init__(self, name: str, task: Task, process: subprocess.Popen) -> None:
        self.name, self.task, self.process = name, task, process
        self.setting: dict[str, Any] = {}
        self.n_steps = self.parameters = 0
        self.warm_up, self.runs_on = 0.0, ""
        self.rounds: list[float] = []

    def learn(self, n_steps: int, setting: dict[str, Any]) -> float:
        """Train on, check the work done, and return the seconds taken."""
        print(json.dumps({"n_steps": n_steps, **setting}), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} stopped on {self.task.algorithm}; its error is above")
        reply, task = json.loads(line), self.task
        work = Work(*reply["work"])
        self.n_steps += n_steps
        updates = (self.n_steps // task.train_freq - task.learning_starts // task.train_freq) * task.gradient_steps
        if work != (expected := Work(self.n_steps, updates, self.parameters or work.parameters)):
            sys.exit(f"Unequal work on {task.algorithm}: {self.name} did {work}, not {expected}")
        self.parameters, self.runs_on = work.parameters, reply["runs_on"]
        return reply["seconds"]

    def prepare(self, settings: list[dict[str, Any]]) -> None:
        self.warm_up, self.setting = self.learn(WARM_UP_STEPS, settings[0]), settings[0]
        if len(settings) > 1:
            # The better of two trials each, in turns, so that one disturbance cannot decide.
            self.setting = min(settings * 2, key=lambda setting: self.learn(TRIAL_STEPS, setting))


@contextmanager
def started(contestant: Contestant, task: Task, python: str) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR"), cache)
        environment |= {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        environment |= {"JAX_PLATFORMS": "cpu"} if task.device == "cpu" else {}
        command = [python, "-m", "peer_agents", json.dumps([contestant.library, asdict(task), contestant.options])]
        with subprocess.Popen(
            command,
            cwd=Path(__file__).parent,
            env={**environment, **contestant.environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            yield Runner(contestant.name, task, process)


def make_task(case: Case, device: str) -> Task:
    settings = {"policy_kwargs": {"net_arch": [64, 64]}} | SHARED | case.settings
    net_arch, epsilon = settings.pop("policy_kwargs")["net_arch"], settings.pop("exploration_final_eps")
    del settings["exploration_initial_eps"]
    return Task(case.algorithm, device, net_arch, epsilon=epsilon, **settings)


def measure(case: Case, device: str, pythons: dict[str, str], n_rounds: int) -> list[Runner]:
    """Ours come first. ``pythons`` has the interpreter of each library that takes part."""
    entrants = [
        contestant
        for contestant in CONTESTANTS
        if contestant.library in pythons and case.algorithm in contestant.algorithms and device in contestant.devices
    ]
    if len(entrants) < 2:
        return []
    runners: dict[str, Runner] = {}
    with ExitStack() as stack:
        for contestant in entrants:
            runner = stack.enter_context(started(contestant, make_task(case, device), pythons[contestant.library]))
            runner.parameters = runners["ours"].parameters if runners else 0
            inherited = runners[contestant.follows].setting if contestant.follows else {}
            runner.prepare([inherited | trial for trial in contestant.trials])
            runners[contestant.name] = runner
        for _ in range(n_rounds):
            for runner in runners.values():
                runner.rounds.append(runner.learn(case.steps_per_round, runner.setting) / case.steps_per_round)
    return list(runners.values())


def ratio(ours: Runner, peer: Runner) -> str:
    ratios = sorted(peer_time / our_time for peer_time, our_time in zip(peer.rounds, ours.rounds, strict=True))
    return f"{statistics.median(ratios):.2f}× ({ratios[0]:.1f} to {ratios[-1]:.1f})"


def rows(name: str, runners: list[Runner]) -> Iterator[str]:
    for runner in runners:
        ours, *peers = runners
        fastest = min(peers, key=lambda peer: statistics.median(peer.rounds))
        step = statistics.median(runner.rounds)
        cells = [
            name,
            runner.name,
            ", ".join([runner.runs_on, *(f"{key}={value}" for key, value in runner.setting.items())]),
            f"{1 / step:,.0f}",
            f"**{ratio(ours, fastest)}** the fastest: {fastest.name}" if runner is ours else ratio(ours, runner),
            f"{max(runner.warm_up - WARM_UP_STEPS * step, 0):.0f} s",
        ]
        yield f"| {' | '.join(cells)} |"


def is_installed(library: str, python: str) -> bool:
    check = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({library!r}) is None)"
    return subprocess.run([python, "-c", check]).returncode == 0


def main() -> None:
    devices = ["cpu", "cuda"] if th.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"by default, all of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", action="append", choices=PEERS, help="may be repeated; by default, all")
    parser.add_argument("--device", choices=devices, help="by default, each that this machine has")
    parser.add_argument(
        "--python", action="append", default=[], metavar="PEER=PATH", help="run a peer in another interpreter"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    if arguments.rounds < 1:
        parser.error(f"--rounds ({arguments.rounds}) must be at least 1")
    pythons = dict.fromkeys(["sb3_ext", *(arguments.peer or PEERS)], sys.executable)
    for choice in arguments.python:
        library, _, path = choice.partition("=")
        if library not in pythons or not os.path.isfile(path):
            parser.error(f"--python ({choice}) must be PEER=PATH, with a peer that takes part and an interpreter")
        pythons[library] = os.path.abspath(path)
    if missing := [library for library, python in pythons.items() if not is_installed(library, python)]:
        sys.exit(f'Not installed: {", ".join(missing)}. Run pip install ".[peers]", or choose the others with --peer.')

    print("| case | library | setting | steps/s | ours ÷ peer (range) | cold start-up |")
    print("|---" * 6 + "|", flush=True)
    for device in [arguments.device] if arguments.device else devices:
        for name in arguments.cases or CASES:
            for row in rows(name, measure(CASES[name], device, pythons, arguments.rounds)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
