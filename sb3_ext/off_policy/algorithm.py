"""``train`` for agents that learn from replay, and the choice of its path."""

import gc
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import update_learning_rate
from torch.utils.hooks import RemovableHandle

from sb3_ext.acceleration import (
    MODES,
    Plan,
    Structure,
    capture_obstacle,
    has_hooks,
    make_plan,
    mode_matters,
    optimizer_obstacle,
)
from sb3_ext.acceleration.start_up import StartUp
from sb3_ext.arguments import require_choice, require_integer, require_number, require_zero_based
from sb3_ext.off_policy.replay_keeping import ReplayKeeper
from sb3_ext.off_policy.schedule import PerCallSchedule
from sb3_ext.off_policy.update import STATISTICS, Objective, ReplayUpdate
from sb3_ext.persistence.files import File
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.normalization import normalized_keys

#: The number of updates that repays a start-up with an empty compile cache; see benchmarks/break_even.py.
UPDATES_TO_REPAY = {"recorded": 500, "compiled": 24_000, "cuda_graph": 50}
# With a tenth of the updates done counted too, a start-up adds at most a tenth to the time spent.
_START_UP = StartUp(UPDATES_TO_REPAY, weight_of_done=0.1)
# With train_freq in episodes the number of updates is unknown, so assume long episodes.
_ASSUMED_EPISODE_STEPS = 1000
# Past this many changes to the step's constants, "auto" stops compiling each new version.
_MAX_CHANGES = 3
# A buffer that is worth the tenth of a second that a garbage collection takes.
_LARGE_BYTES = 2**28


class ReplayAlgorithm(ReplayKeeper):
    """A subclass supplies ``_objective`` and ``_objective_constants``, and its policy lists ``networks``."""

    accelerate: str
    max_grad_norm: float | None

    # ε and β follow the progress times this, so that a further learn() does not wind them back.
    _anneal_scale = 1.0
    _progress_at_call = 1.0
    # Saved, so that a resumed run takes the path that it began on.
    _paths_repaid: Sequence[str] = ()

    def _objective(self, batch_size: int) -> Objective:
        raise NotImplementedError

    def _objective_constants(self) -> tuple:
        """The attributes that ``_objective`` builds into its loss."""
        raise NotImplementedError

    def _settle_replay_ratio(self, steps_per_update: int) -> None:
        """Default ``train_freq`` and ``gradient_steps`` so that the ratio holds for any number of envs."""
        common = math.gcd(steps_per_update, self.n_envs)
        if isinstance(self.train_freq, TrainFreq) and self.train_freq.unit == TrainFrequencyUnit.STEP:
            self.train_freq = self.train_freq.frequency
        if self._is_given("train_freq"):
            self._settle("gradient_steps", 1)
            return
        if not self._is_given("gradient_steps") and self._defaults_used.get("n_envs") != self.n_envs:
            self.train_freq = self.gradient_steps = None  # type: ignore[assignment]
        self._settle("train_freq", steps_per_update // common)
        self._settle("gradient_steps", self.n_envs // common)
        self._defaults_used["n_envs"] = self.n_envs

    def _setup_model(self) -> None:
        require_zero_based(self.observation_space)
        require_choice("accelerate", self.accelerate, MODES)
        for name, minimum in (("buffer_size", 1), ("batch_size", 1), ("gradient_steps", -1)):
            require_integer(name, getattr(self, name), minimum)
        require_number("learning_starts", self.learning_starts, 0)
        require_number("gamma", self.gamma, 0, 1)
        require_number("tau", self.tau, 0, 1, above_low=True)
        if not callable(self.learning_rate):
            require_number("learning_rate", self.learning_rate, 0)
        if self.max_grad_norm not in (None, math.inf):
            require_number("max_grad_norm", self.max_grad_norm, 0, above_low=True)
        super()._setup_model()
        require_integer("train_freq", self.train_freq.frequency)  # type: ignore[union-attr]

        self._update: ReplayUpdate | None = None
        self._update_key: tuple = ()
        self._plan = Plan("eager", "")
        self._plan_key: tuple = ()
        self._structure: Structure | None = None
        self._n_changes = 0
        self._updates_since_setup = 0
        self._running: tuple[th.Tensor, int] | None = None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kw: Any,
    ) -> tuple[int, BaseCallback]:
        self._convert_train_freq()
        left = 1.0 if reset_num_timesteps else self._left_to_anneal()
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kw)
        if not self._resuming:
            self._progress_at_call = self._current_progress_remaining or 1.0
            self._anneal_scale = left / self._progress_at_call
            budgeted, done = self._updates_budgeted(), self._updates_since_setup
            self._paths_repaid = _START_UP.repaid(budgeted, done, self._paths_repaid)
        if (
            reset_num_timesteps
            and 0 < total_timesteps <= self.learning_starts
            and not self._is_given("learning_starts")
        ):
            warnings.warn(
                f"learn({total_timesteps}) will make no update, since learning_starts is {self.learning_starts} by "
                "default; train for longer, or set learning_starts",
                stacklevel=5,
            )
        self._plan_key = ()
        self._follow_structure()
        return result

    def _follow_structure(self) -> None:
        """A layer that the user has replaced or adjusted calls for a new plan, update and actor."""
        if self._structure is None or self._structure.root is not self.policy or self._structure.has_changed():
            self._structure, self._plan_key, self._plan.failed = Structure(self.policy), (), False

    def _left_to_anneal(self) -> float:
        """Like SB3's progress, from 1 to 0, but never rising until the step count is reset."""
        return self._current_progress_remaining * self._anneal_scale

    def _updates_budgeted(self) -> float:
        assert isinstance(self.train_freq, TrainFreq)
        steps = self._total_timesteps - max(self.num_timesteps, self.learning_starts)
        if self.gradient_steps < 0:
            return steps
        unit = self.n_envs if self.train_freq.unit == TrainFrequencyUnit.STEP else _ASSUMED_EPISODE_STEPS
        return steps * self.gradient_steps / (self.train_freq.frequency * unit)

    @property
    def plan(self) -> Plan:
        """The path that acting and learning take (``plan.path``), and why (``plan.reason``)."""
        # torch numbers every hook that is registered, which makes for a cheap sign that there may be a new one.
        key = (self.accelerate, RemovableHandle.next_id, self.policy.optimizer, self._n_changes > _MAX_CHANGES)
        if key != self._plan_key:
            self._choose_plan()
            self._plan_key = key
        return self._plan

    def _choose_plan(self) -> None:
        networks: Any = self.policy.networks
        self._mode_matters = mode_matters(networks[0])
        self._optimizer_obstacle = optimizer_obstacle(self.policy.optimizer)
        obstacle = self._optimizer_obstacle or ("the network has hooks" if any(map(has_hooks, networks)) else None)
        doubt = capture_obstacle(networks[0])
        if self._n_changes > _MAX_CHANGES:
            doubt = "settings that the update is built on keep changing"
        if self._plan.failed and self.accelerate == "auto":
            return
        drawbacks = _START_UP.drawbacks(self._paths_repaid, networks[0].parameters())
        plan = make_plan(self.accelerate, self.device, drawbacks, obstacle=obstacle, doubt=doubt)
        if self.verbose >= 1 and plan != self._plan:
            print(plan)
        self._plan = plan

    def _current_update(self, batch_size: int) -> ReplayUpdate:
        """The update for the model as it is now, which a callback may have changed."""
        buffer, update = self.replay_buffer, self._update
        assert buffer is not None
        if self._plan.path != "eager":
            self._follow_structure()
        path, normalizer = self.plan.path, self._vec_normalize_env
        constants = (
            batch_size,
            self.n_steps,
            self._objective_constants(),
            normalized_keys(normalizer),
            self._structure,
            update and update.optimizer_step.constants(),
        )
        layout = buffer.layout() if isinstance(buffer, PrioritizedReplayBuffer) else buffer
        parts = (path, self._optimizer_obstacle, self.policy.optimizer, layout, normalizer)
        if update is None or (constants, parts) != self._update_key:
            require_integer("batch_size", batch_size)
            self._n_changes += update is not None and constants != self._update_key[0]
            self._drop_update()
            self._update = update = ReplayUpdate(
                self._objective(batch_size),
                self.policy.optimizer,
                buffer,
                normalizer,
                batch_size,
                self.plan,
                list(self.policy.parameters()),
            )
            self._update_key = ((*constants[:-1], update.optimizer_step.constants()), (self.plan.path, *parts[1:]))
        return update

    def _drop_update(self) -> None:
        if self._update is not None:
            self._update.close()
        self._update, self._update_key = None, ()

    def load_replay_buffer(self, path: File, truncate_last_traj: bool | None = None) -> None:
        old = self.replay_buffer
        is_large = (
            isinstance(old, PrioritizedReplayBuffer) and old.sampler.size * old.storage.item_bytes() > _LARGE_BYTES
        )
        del old
        super().load_replay_buffer(path, truncate_last_traj)
        self._drop_update()
        if is_large:
            # A finished run's callbacks hold the old buffer in a cycle, and the new one may need its room.
            gc.collect()

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        progress = self._current_progress_remaining
        if isinstance(getattr(self.lr_schedule, "value_schedule", None), PerCallSchedule):
            progress = min(progress / self._progress_at_call, 1.0)
        rate = self.lr_schedule(progress)
        self.logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` steps on batches from the replay buffer."""
        if gradient_steps < 1:
            return
        self._finish_training()
        self._update_learning_rate(self.policy.optimizer)
        self._configure_buffer(annealed=1 - self._left_to_anneal())
        update = self._current_update(batch_size)
        if self._mode_matters:
            self.policy.set_training_mode(True)
        self._running = update.run(gradient_steps, self.gamma, self.max_grad_norm, self._rng), gradient_steps
        self._n_updates += gradient_steps
        self._updates_since_setup += gradient_steps
        if self._early_actions is None:
            self._finish_training()

    def _finish_training(self) -> None:
        if self._running is None:
            return
        (sums, n_steps), self._running = self._running, None
        totals = sums.tolist()
        record = self.logger.record
        for key, total in zip(STATISTICS, totals, strict=False):
            record(key, total / n_steps)
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        if isinstance(self.replay_buffer, PrioritizedReplayBuffer) and self.per_mode != "uniform":
            record("train/per_beta", self.replay_buffer.beta)
        if not math.isfinite(totals[0]):
            raise ValueError(
                f"The loss is {totals[0]} at step {self.num_timesteps}: the TD error is NaN or infinite, so training "
                "has diverged. Lower learning_rate, or scale the rewards and observations."
            )

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def __getstate__(self) -> dict[str, Any]:
        # The update is bound to this model's tensors, so a copy of the model builds its own.
        return vars(self) | {"_update": None, "_update_key": (), "_structure": None}

    def _excluded_save_params(self) -> list[str]:
        transient = ["_update", "_update_key", "_plan", "_plan_key", "_n_changes", "_updates_since_setup", "_running"]
        about_modules = ["_mode_matters", "_structure", "_optimizer_obstacle"]
        return [*super()._excluded_save_params(), *transient, *about_modules]
