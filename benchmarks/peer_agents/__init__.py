"""One module for each library in peers.py. A contestant's process imports only its own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch.optim import Optimizer

ENV = "CartPole-v1"
GAMMA = 0.99
PER_ALPHA, PER_BETA = 0.6, 0.4
N_ATOMS, V_MIN, V_MAX = 51, 0.0, 100.0
N_QUANTILES = 200


@dataclass(frozen=True)
class Task:
    """What every library is asked to do. Updates begin once more than ``learning_starts`` steps are stored.

    :param algorithm: ``"dqn"`` (plain), ``"per_dqn"`` (double, dueling), ``"rainbow"`` or ``"per_qrdqn"`` (double)
    :param target_update_interval: in env steps
    """

    algorithm: str
    device: str
    net_arch: list[int]
    batch_size: int
    train_freq: int
    gradient_steps: int
    learning_starts: int
    buffer_size: int
    target_update_interval: int
    learning_rate: float
    epsilon: float
    seed: int

    @property
    def prioritized(self) -> bool:
        return self.algorithm != "dqn"

    @property
    def dueling(self) -> bool:
        return self.algorithm in ("per_dqn", "rainbow")

    @property
    def n_steps(self) -> int:
        return 3 if self.algorithm in ("rainbow", "per_qrdqn") else 1

    @property
    def updates_per_target(self) -> int:
        return self.target_update_interval * self.gradient_steps // self.train_freq

    def sb3_arguments(self) -> dict[str, Any]:
        """For the libraries with SB3's interface."""
        own = ("algorithm", "device", "net_arch", "epsilon")
        same = {name: value for name, value in vars(self).items() if name not in own}
        exploration = {"exploration_initial_eps": self.epsilon, "exploration_final_eps": self.epsilon}
        return same | exploration | {"gamma": GAMMA, "n_steps": self.n_steps}


class Work(NamedTuple):
    """Totals so far. The updates and the parameters are read from the optimizer."""

    env_steps: int
    updates: int
    parameters: int

    @classmethod
    def from_adam(cls, env_steps: int, adam: "Optimizer") -> "Work":
        # Reading a step count also waits for a GPU to finish.
        updates = min(int(state["step"]) for state in adam.state.values())
        return cls(env_steps, updates, sum(parameter.numel() for parameter in adam.state))


class Agent(Protocol):
    """Each module has a class of this name, built from a ``Task`` and its own options."""

    def learn(self, n_steps: int) -> None:
        """Carry on training for so many env steps. It may take a setting from ``Contestant.trials`` too."""

    def work(self) -> Work: ...

    def describe(self) -> str:
        """Where it runs, for the table."""
