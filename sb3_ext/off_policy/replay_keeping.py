"""An agent's replay buffer: choosing it, saving and loading it, and knowing whether it belongs to the run."""

import pickle
import warnings
from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import open_path, save_to_pkl
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.arguments import require_choice, require_integer, require_number
from sb3_ext.off_policy.collection import Collector
from sb3_ext.persistence.files import File, atomic_write
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.priorities import PRIORITY_MODES
from sb3_ext.replay.stock import PLAIN_BUFFERS, copy_transitions, cut_open_episodes
from sb3_ext.settings import Settings

# The buffer's arguments that the agent has too, and their names there.
_AGENT_NAMES = {"n_steps": "n_steps", "mode": "per_mode", "alpha": "per_alpha", "beta": "per_beta", "eps": "per_eps"}
# (α, β) in Schaul et al. 2016
_EXPONENTS = {"proportional": (0.6, 0.4), "rank": (0.7, 0.5), "uniform": (None, None)}
_STOCK_CAPACITY = 1_000_000
_SHARE_OF_RUN = 0.2


class ReplayKeeper(Settings, Collector):
    """The agent's attributes rule: ``gamma``, ``n_steps`` and ``per_*`` reach the buffer before each ``train``."""

    per_mode: Any = None
    per_alpha: Any = None
    per_beta: Any = None
    per_final_beta: Any = None
    per_eps: Any = None

    # Drawn when a run starts. With the step count it tells which saved buffer belongs to which saved model.
    _run_id = 0
    # The stamp of a buffer loaded since the agent last learned: () if the file had none.
    _loaded_stamp: tuple | None = None

    def _settle_replay(self, n_steps: int, per_mode: str) -> None:
        """Choose the buffer, given the agent's defaults, and check the arguments that concern it."""
        self.replay_buffer_class = self.replay_buffer_class or PrioritizedReplayBuffer
        ours = issubclass(self.replay_buffer_class, PrioritizedReplayBuffer)
        has_windows = ours or issubclass(self.replay_buffer_class, NStepReplayBuffer)
        if has_windows:
            self._take_over_buffer_kwargs(_AGENT_NAMES if ours else {"n_steps": "n_steps"})

        foreign = f"with replay_buffer_class={self.replay_buffer_class.__name__}"
        self._settle("n_steps", n_steps if has_windows else 1)
        self._settle("per_mode", per_mode if ours else "uniform")
        require_integer("n_steps", self.n_steps)
        require_choice("per_mode", self.per_mode, PRIORITY_MODES)
        if not has_windows and self.n_steps > 1:
            raise ValueError(f"n_steps ({self.n_steps}) cannot apply {foreign}, which has one-step returns only")
        if not ours and self.per_mode != "uniform":
            raise ValueError(f"per_mode ({self.per_mode!r}) cannot apply {foreign}, which is sampled uniformly")

        uniform = self.per_mode == "uniform" and ('with per_mode="uniform"' if ours else foreign)
        alpha, beta = self._default_exponents()
        self._settle("per_alpha", alpha, unless=uniform)
        self._settle("per_beta", beta, unless=uniform)
        self._settle("per_final_beta", 1.0, unless=uniform)
        self._settle("per_eps", 1e-6, unless=uniform or (self.per_mode == "rank" and 'with per_mode="rank"'))
        for name in ("per_alpha", "per_beta", "per_final_beta", "per_eps"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), 0)

    def _default_exponents(self) -> tuple[Any, Any]:
        return _EXPONENTS[self.per_mode]

    def _settle_capacity(self, least: int) -> None:
        """Only our buffer can grow to suit the run, so any other gets SB3's default."""
        ours = issubclass(self.replay_buffer_class, PrioritizedReplayBuffer)  # type: ignore[arg-type]
        self._settle("buffer_size", least if ours else _STOCK_CAPACITY)

    def _fit_capacity_to_run(self, buffer: PrioritizedReplayBuffer) -> None:
        """Let a default capacity, while nothing is stored, grow to a share of the run."""
        wanted = min(int(self._total_timesteps * _SHARE_OF_RUN), _STOCK_CAPACITY)
        as_built = not self._is_given("buffer_size") and buffer.buffer_size == max(self.buffer_size // self.n_envs, 1)
        if wanted > self.buffer_size and as_built and not buffer.size():
            self.buffer_size = self._defaults_used["buffer_size"] = wanted
            buffer.buffer_size = max(wanted // self.n_envs, 1)
            buffer.reset()

    def _take_over_buffer_kwargs(self, names: dict[str, str]) -> None:
        """SB3 has users configure a buffer through ``replay_buffer_kwargs``; such values become the agent's."""
        kwargs = self.replay_buffer_kwargs = dict(self.replay_buffer_kwargs)
        for key, name in {**names, "gamma": "gamma"}.items():
            if key in kwargs:
                value = kwargs.pop(key)
                if self._is_given(name) and getattr(self, name) != value:
                    raise ValueError(f"replay_buffer_kwargs has {key}={value!r}, but {name} is {getattr(self, name)!r}")
                setattr(self, name, value)

    def _setup_model(self) -> None:
        # SB3 would warn that n_steps is ignored; _configure_buffer passes it on.
        with self._temporarily(n_steps=1):
            super()._setup_model()
        self._configure_buffer(annealed=0.0)

    def _configure_buffer(self, annealed: float) -> None:
        """:param annealed: how far β is on its way, from 0 to 1"""
        buffer = self.replay_buffer
        if isinstance(buffer, PrioritizedReplayBuffer):
            if buffer.mode != self.per_mode:
                self._settle_replay(self.n_steps, self.per_mode)
            buffer.gamma, buffer.n_steps, buffer.mode = self.gamma, self.n_steps, self.per_mode
            if self.per_mode != "uniform":
                buffer.alpha, buffer.eps = self.per_alpha, self.per_eps or 0.0
                buffer.beta = self.per_beta + annealed * (self.per_final_beta - self.per_beta)
        elif isinstance(buffer, NStepReplayBuffer):
            buffer.gamma, buffer.n_steps = self.gamma, self.n_steps

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        ours = isinstance(self.replay_buffer, PrioritizedReplayBuffer)
        # For its memory-saving layout SB3 would turn the newest step into a termination.
        with self._temporarily(optimize_memory_usage=self.optimize_memory_usage and not ours):
            result = super()._setup_learn(*args, **kwargs)
        if isinstance(self.replay_buffer, PrioritizedReplayBuffer):
            self._fit_capacity_to_run(self.replay_buffer)
            self.replay_buffer.expect(max(self._total_timesteps - self.num_timesteps, 0))
        if self.num_timesteps == 0:
            self._run_id = int(self._rng.integers(2**62))
        self._loaded_stamp = None
        return result

    def _prepare_resume(self) -> None:
        assert self.replay_buffer is not None
        stamp = self._loaded_stamp
        if stamp is not None and stamp != (self._run_id, self.num_timesteps):
            origin = f"at step {stamp[1]}" if stamp and stamp[0] == self._run_id else "by another run"
            raise ValueError(
                f"The replay buffer was saved {origin}, but the model is at step {self.num_timesteps}; "
                "load the buffer that was saved with it, or carry on with learn(reset_num_timesteps=False)"
            )
        if 0 < self.num_timesteps < self._total_timesteps and (n_steps := self._refill_if_empty()):
            warnings.warn(
                f"No replay buffer was loaded: collecting {n_steps} steps before learning again. "
                "For an exact resume, call load_replay_buffer first.",
                stacklevel=3,
            )
        if self.replay_buffer.size() == 0:
            self._rollout_steps = self._rollout_episodes = 0

    def _refill_if_empty(self) -> int:
        """Hold back updates, which on a nearly empty buffer would undo what was learned. Returns the steps to wait."""
        assert self.replay_buffer is not None
        if self.replay_buffer.size():
            return 0
        n_steps = max(self.learning_starts, self.batch_size)
        self._refill_until = self.num_timesteps + n_steps
        return n_steps

    def save_replay_buffer(self, path: File) -> None:
        """As in SB3, except that an interrupted save leaves the previous file whole."""
        self._finish_step()
        buffer: Any = self.replay_buffer
        buffer.sb3_ext_stamp = (self._run_id, self.num_timesteps) if self._loaded_stamp is None else self._loaded_stamp
        try:
            with atomic_write(path, "pkl") as file:
                save_to_pkl(file, buffer, self.verbose)
        finally:
            del buffer.sb3_ext_stamp

    def load_replay_buffer(self, path: File, truncate_last_traj: bool | None = None) -> None:
        """Load a saved buffer, with its capacity. One saved by a stock agent becomes prioritized.

        If the file does not suit the agent, this raises ``ValueError`` and the buffer in memory stays.
        Files are pickles: load only those that you trust.

        :param truncate_last_traj: whether to end the open episodes as time limits would. By default they are
            ended unless the buffer was saved at the very step that the model is at.
        """
        buffer = _read_buffer(path)
        stamp = vars(buffer).pop("sb3_ext_stamp", ())
        for name in ("observation_space", "action_space", "n_envs"):
            if getattr(buffer, name) != getattr(self, name):
                raise ValueError(f"The buffer's {name} is {getattr(buffer, name)}, the model's {getattr(self, name)}")
        wanted: Any = type(self.replay_buffer)
        if issubclass(wanted, PrioritizedReplayBuffer) and type(buffer) in PLAIN_BUFFERS:
            stock = buffer
            buffer = wanted(
                stock.buffer_size * self.n_envs,
                self.observation_space,
                self.action_space,
                device=self.device,
                n_envs=self.n_envs,
                optimize_memory_usage=self.optimize_memory_usage,
                **self.replay_buffer_kwargs,
            )
            copy_transitions(stock, buffer)
        elif type(buffer) is not wanted:
            raise ValueError(f"The file holds a {type(buffer).__name__}, but the model uses a {wanted.__name__}")

        buffer.device = self.device
        if isinstance(buffer, HerReplayBuffer):
            if self.env is None:
                raise ValueError("HerReplayBuffer needs an env: pass one to load(), or call set_env()")
            buffer.set_env(self.env)
        if stamp != (self._run_id, self.num_timesteps) if truncate_last_traj is None else truncate_last_traj:
            cut_open_episodes(buffer)
        self.replay_buffer = buffer
        self._loaded_stamp = stamp if self._step_in_hand is None else None
        self._configure_buffer(annealed=0.0)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_loaded_stamp"]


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
