"""What every sb3-ext algorithm adds to SB3's ``save`` and ``load``, and ``resume``."""

import copy
import inspect
import random
from collections.abc import Iterable
from operator import is_not
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TensorDict
from torch.utils._pytree import tree_map_only

from sb3_ext.persistence.files import FORMAT_VERSION, File, atomic_write, read_attributes, require_known_format

SelfResumable = TypeVar("SelfResumable", bound="ResumableAlgorithm")


def _global_random_state() -> tuple:
    return random.getstate(), np.random.get_state(), th.get_rng_state().numpy()


def _set_global_random_state(state: tuple) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    th.set_rng_state(th.tensor(state[2]))


class ResumableAlgorithm(BaseAlgorithm):
    """Safe files, a random stream of the agent's own, and runs that carry on where they stopped.

    A subclass keeps its position in the rollout in attributes, draws from ``_rng``, and has its ``learn`` finish
    an open rollout even when no budget is left.
    """

    #: Written into saved files. Subclasses inherit it, so they load each other's files.
    algorithm_name: ClassVar[str]
    #: Arguments that shaped the saved weights, which ``load`` therefore cannot change.
    _fixed_once_built: ClassVar[tuple[str, ...]] = ()

    _rng: np.random.Generator
    _resuming = False
    # True from ``load`` until its ``_setup_model`` has run, unless the caller asked for a new seed.
    _keep_random_state = False
    _saved_random_state: tuple | None = None
    # The attributes that the caller of ``load`` set.
    _load_arguments: tuple[str, ...] = ()
    # The env as the last ``learn`` left it, and the dicts that its last resets gave.
    _env_left: tuple[Any, list] = (None, [])

    #: The kinds of input, beside raw observations, that training has used: "masks" and "VecNormalize".
    trained_with: tuple[str, ...] = ()

    def _finish_step(self) -> None:
        """Take in the env step that callbacks are looking at, if there is one, so that a save includes it."""

    def _prepare_resume(self) -> None:
        """Refuse, or make up for, whatever is missing for the run to carry on."""

    @classmethod
    def _settings_for_stock_file(cls, attributes: dict[str, Any]) -> dict[str, Any]:
        """The attributes to set in order to load a file that sb3-ext did not write."""
        policy = attributes.get("policy_class", {}).get("__module__", "an unknown policy")
        raise ValueError(f"{cls.__name__} cannot load this file: another algorithm saved it (policy from {policy})")

    def _leave_env(self) -> None:
        assert self.env is not None
        masked = getattr(self, "_last_masks", None) is not None or getattr(self, "_use_masking", False)
        normalized = self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs
        self.trained_with = ("masks",) * masked + ("VecNormalize",) * normalized
        self._env_left = self.env, list(self.env.unwrapped.reset_infos)

    def _return_to_env(self) -> None:
        """Forget the last observation if the env was reset since ``_leave_env``, by ``evaluate_policy`` say."""
        (env, reset_infos), self._env_left = self._env_left, (None, [])
        if env is not None and any(map(is_not, reset_infos, env.unwrapped.reset_infos)) and env is self.env:
            self._last_obs = None

    def set_random_seed(self, seed: int | None = None) -> None:
        if not self._keep_random_state:
            super().set_random_seed(seed)
        elif seed is not None and self.env is not None and self._last_obs is None:
            # The env is about to be reset: keep that repeatable without replaying the run's first episodes.
            self.env.seed((seed + self.num_timesteps) % 2**31)
        if not hasattr(self, "_rng") or (seed is not None and not self._keep_random_state):
            # Without a seed of its own the agent follows NumPy's global one, as SB3's agents do. A child stream
            # differs from the one that Gymnasium gives an env with the same seed.
            entropy = np.random.randint(2**31, size=4) if seed is None else seed
            self._rng = np.random.default_rng(entropy).spawn(1)[0]
        self._keep_random_state = False

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may overshoot, and a linear schedule would then give a negative learning rate.
        self._current_progress_remaining = max(1.0 - num_timesteps / max(total_timesteps, 1), 0.0)

    def resume(self: SelfResumable, callback: MaybeCallback = None, **kwargs: Any) -> SelfResumable:
        """Finish an interrupted ``learn()``, with its original budget and schedules.

        :param callback: as in ``learn``
        :param kwargs: ``learn``'s other arguments, such as ``progress_bar``, ``log_interval`` and ``tb_log_name``
        """
        if self._total_timesteps == 0:
            raise ValueError("There is no run to resume: learn() has not been called")
        if self.env is None:
            raise ValueError("resume() needs an env: pass one to load(), or call set_env()")
        self._prepare_resume()
        if self._saved_random_state is not None:
            # Dropout, SB3's buffers and some envs draw from the global generators.
            _set_global_random_state(self._saved_random_state)
        self._resuming = True
        try:
            return self.learn(self._total_timesteps - self.num_timesteps, callback, reset_num_timesteps=False, **kwargs)
        finally:
            self._resuming = False

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.env is None:
            raise ValueError("learn() needs an env: pass one to load(), or call set_env()")
        self._saved_random_state = None
        return super()._setup_learn(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_resuming", "_keep_random_state", "_load_arguments", "_env_left"]

    def get_parameters(self) -> dict[str, dict]:
        parameters = super().get_parameters()
        for state in parameters.values():
            if "param_groups" in state:
                # SB3 loads with ``weights_only``, which refuses NumPy scalars.
                state["param_groups"] = tree_map_only(np.generic, np.generic.item, state["param_groups"])
        return parameters

    def set_parameters(
        self, load_path_or_dict: str | TensorDict, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """As in SB3, except that a failure leaves the model as it was.

        :param load_path_or_dict: a saved model, or what ``get_parameters`` returned
        :param exact_match: whether everything must be replaced; if not, what is left out stays as it is
        :param device: where a file's tensors are loaded
        """
        if vars(self).pop("_is_loading", False):
            # The model is new and the tensors are nobody else's, so there is nothing to protect.
            return super().set_parameters(load_path_or_dict, exact_match, device)
        if isinstance(load_path_or_dict, dict):
            # An optimizer keeps the very tensors that it is given, which may be another model's.
            parameters = copy.deepcopy(load_path_or_dict)
        else:
            require_known_format(read_attributes(load_path_or_dict).get("sb3_ext_format", FORMAT_VERSION))
            parameters = load_from_zip_file(load_path_or_dict, device=device, load_data=False)[1]
        before: Any = copy.deepcopy(self.get_parameters())
        try:
            super().set_parameters(parameters, exact_match, device)
        except BaseException:
            super().set_parameters(before, True, device)
            raise

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, except that an interrupted save leaves the previous file whole.

        :param path: a path, which gets the suffix ``.zip`` if it has none, or an open file
        :param exclude: attributes to leave out, beside the env and the replay buffer
        :param include: attributes to save that would be left out
        """
        self._finish_step()
        self.sb3_ext_format = FORMAT_VERSION
        self.sb3_ext_algorithm = self.algorithm_name
        unused = self._saved_random_state
        self._saved_random_state = unused or _global_random_state()
        try:
            with atomic_write(path, "zip") as file:
                super().save(file, exclude, include)
        finally:
            self._saved_random_state = unused

    @classmethod
    def load(
        cls: type[SelfResumable],
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfResumable:
        """As in SB3, except that the global random generators are left alone unless ``seed`` is given.

        Files are pickles: load only those that you trust.

        :param path: a file from ``save`` or, for a Q-learning agent, from its stock parent class
        :param env: the env to learn further in; acting needs none
        :param device: the device to run on, whichever one the model was saved from
        :param custom_objects: values that replace saved attributes, which are then not unpickled
        :param print_system_info: print the versions that saved the file, and the present ones
        :param force_reset: reset the env before learning. For an exact ``resume``, pass False and the env as it was.
        :param kwargs: constructor arguments to change. Unknown ones, and those that shaped the network, raise.
        """
        saved = read_attributes(path)
        if "sb3_ext_format" in saved:
            require_known_format(saved["sb3_ext_format"])
            if saved["sb3_ext_algorithm"] != cls.algorithm_name:
                raise ValueError(f"{cls.__name__} cannot load this file: {saved['sb3_ext_algorithm']} saved it")
            settings = {}
        else:
            settings = cls._settings_for_stock_file(saved)

        built = saved | settings
        for name, value in kwargs.items():
            if name not in built and name not in inspect.signature(cls.__init__).parameters:
                raise ValueError(f"{cls.__name__}.load got an unknown argument, {name}")
            if name in cls._fixed_once_built and value != built.get(name):
                raise ValueError(f"load cannot set {name} to {value!r}: the network was built with {built.get(name)!r}")

        reseed = kwargs.get("seed") is not None
        settings |= {"_keep_random_state": not reseed, "_load_arguments": (*kwargs, *(custom_objects or ()))}
        settings["_is_loading"] = True
        # Building the networks draws initial weights, which the saved ones then replace.
        with th.random.fork_rng(devices=[], enabled=not reseed):
            model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **settings | kwargs)
        if reseed:
            model._saved_random_state = None
        if model.n_envs != saved["n_envs"]:
            model._last_obs = None
        return model
