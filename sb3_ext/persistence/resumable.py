"""What every sb3-ext algorithm adds to SB3's base class: settings that can be changed, safe files, and ``resume``."""

import copy
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TensorDict
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.acceleration import Runner
from sb3_ext.acting import Collector
from sb3_ext.acting.single_env import vectorized
from sb3_ext.arguments import require_zero_based
from sb3_ext.config import CannotApply, Config
from sb3_ext.diagnostics import Diagnostics
from sb3_ext.observations import map_parts
from sb3_ext.parts import Part
from sb3_ext.persistence.files import FORMAT_VERSION, File, atomic_write, read_attributes, require_known_format
from sb3_ext.persistence.migrations import NOT_UNPICKLED, STATE, migrate
from sb3_ext.persistence.randomness import Randomness

# The constructors' arguments that say where and with whom the model runs. All others are settings.
_NOT_SETTINGS = ("policy", "env", "agent", "device", "verbose", "tensorboard_log", "_init_setup_model")
# Attributes that SB3's classes have, and that writing would not change anything about ours.
_WITHOUT_EFFECT = frozenset(
    {"policy", "n_quantiles", "action_noise", "use_sde", "sde_sample_freq", "gae_lambda", "rollout_buffer_class"}
)


class ResumableAlgorithm(BaseAlgorithm):
    """Each setting is an attribute, as in SB3. Writing one makes a new ``config``, and so does ``load``.

    A subclass makes the config in ``_configure`` and the model in ``_build``, and keeps its state in ``Part``s.
    """

    #: Written into saved files. Subclasses inherit it, so they load each other's files.
    algorithm_name: ClassVar[str]
    #: The kinds of input, beside raw observations, that training has used: "masks" and "VecNormalize".
    trained_with: tuple[str, ...] = ()

    _given: dict[str, Any] = {}  # noqa: RUF012
    _config: Config
    _runner: Runner
    _has_unapplied_change = False
    _resuming = False

    def _make_defaults(self) -> dict[str, Any]:
        """This release's defaults for the spaces. A model keeps those that it was first built with."""
        raise NotImplementedError

    def _configure(self, given: Mapping[str, Any]) -> Config:
        raise NotImplementedError

    def _build(self) -> None:
        """Make the policy and the buffer that the config describes."""
        raise NotImplementedError

    def _finish_construction(self, arguments: dict[str, Any]) -> None:
        """The end of every constructor."""
        self._collector, self._random, self._diagnostics = Collector(), Randomness(self.device), Diagnostics()
        given = {name: value for name, value in arguments.items() if name not in _NOT_SETTINGS}
        given["policy_kwargs"] = dict(given["policy_kwargs"] or {})
        vars(self).update(given, _given=given)
        if arguments["_init_setup_model"]:
            if self.env is None:
                raise ValueError(f"{type(self).__name__} needs an env; to open a saved model, use load()")
            self._setup_model()

    def _setup_model(self) -> None:
        require_zero_based(self.observation_space)
        loading = vars(self).pop("_loading", None)
        if loading:
            self._read_saved_settings(*loading)
        self._defaults = self._make_defaults() | vars(self).get("_defaults", {})
        self._adopt(self._configure(self._given))
        self._setup_lr_schedule()
        if not loading:
            self.set_random_seed(self.seed)
        self._build()
        if self.verbose >= 1 and not loading:
            print(self._config)

    def _read_saved_settings(self, saved: dict[str, Any], arguments: dict[str, Any]) -> None:
        attributes = vars(self)
        migrate(attributes, saved)
        settings = attributes[STATE]["settings"]
        self._defaults = settings["defaults"]
        self._given = {name: attributes.get(name) for name in (*self._given, *settings["given"])}
        self._given |= dict.fromkeys(self._given.keys() & set(settings["derived"]))
        # Settings are changed once the model stands. Anything else, such as a subclass's attribute, is needed now.
        others = (arguments.keys() & attributes.keys()) - {*self._given, *settings["derived"], *_WITHOUT_EFFECT}
        attributes |= {name: arguments[name] for name in others}

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return BaseAlgorithm._wrap_env(vectorized(env, monitor_wrapper), verbose, monitor_wrapper)

    # Settings

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._given:
            object.__setattr__(self, name, value)
            return
        try:
            self._change({**self._changes_made_elsewhere(), name: value} if self._is_built else {name: value})
        except CannotApply:
            # A later write may make this one right. If none does, the next use of the config raises.
            self._given, self._has_unapplied_change = self._given | {name: value}, True
        if self._has_unapplied_change or not self._is_built:
            super().__setattr__(name, value)

    @property
    def _is_built(self) -> bool:
        return "policy" in vars(self)

    @property
    def config(self) -> Config:
        """Every setting in force, and which of them you gave. To change one, set the model's attribute."""
        if (changes := self._changes_made_elsewhere()) or self._has_unapplied_change:
            self._change(changes)
        return self._config

    def _changes_made_elsewhere(self) -> dict[str, Any]:
        """Settings that a user has written where they take effect, such as on the buffer, and not on the model."""
        return {} if self.lr_schedule is self._own_lr_schedule else {"learning_rate": self.lr_schedule}

    def _setup_lr_schedule(self) -> None:
        super()._setup_lr_schedule()
        self._own_lr_schedule = self.lr_schedule

    def _change(self, changes: dict[str, Any]) -> None:
        """Make all the changes, or raise and make none."""
        if not self._is_built:
            self._given = self._given | changes
            return
        before, config = self._config, self._configure(self._given | changes)
        changed = config.differences(before)
        for name in changed:
            self._require_changeable(name, config)
        self._adopt(config)
        self._follow({*changed, *changes})

    def _require_changeable(self, name: str, config: Config) -> None:
        if name in config.fixed:
            raise ValueError(
                f"cannot set {name} to {config.values[name]!r}: "
                f"the network was built with {self._config.values.get(name)!r}"
            )

    def _adopt(self, config: Config) -> None:
        vars(self).update(config.values, _config=config, _given=config.given, _has_unapplied_change=False)
        self._stats_window_size = config.stats_window_size

    def _follow(self, changed: set[str]) -> None:
        """Pass changed settings on to whatever does not read them from the config."""
        if "learning_rate" in changed:
            self._setup_lr_schedule()
        if "seed" in changed:
            self.set_random_seed(self.seed)
        if "stats_window_size" in changed and self.ep_info_buffer is not None:
            self.ep_info_buffer = deque(self.ep_info_buffer, self._stats_window_size)
            self.ep_success_buffer = deque(self.ep_success_buffer or (), self._stats_window_size)

    # Runs

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or not hasattr(self._random, "generator"):
            self._random.seed(seed)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may overshoot, and a linear schedule would then give a negative learning rate.
        self._current_progress_remaining = max(1.0 - num_timesteps / max(total_timesteps, 1), 0.0)

    def _return_to_env(self, reset_num_timesteps: bool) -> bool:
        """The start of ``_setup_learn``. Returns whether the run begins with a reset."""
        if self.env is None:
            raise ValueError("learn() needs an env: pass one to load(), or call set_env()")
        self._collector.finish_step()
        self._random.global_state = None
        if not self._collector.finds_env_as_left(self.env) or reset_num_timesteps or self._last_obs is None:
            self._last_obs = self._collector.masks = None
        self._collector.is_fresh = self._last_obs is None
        return self._collector.is_fresh

    def _enter_env(self, use_masking: bool | None, mask_width: int, mask_obstacle: str | None) -> VecEnv:
        """After ``_setup_learn``: see ``Collector.choose_masks``."""
        assert self.env is not None
        self._last_obs = map_parts(np.array, self._last_obs)
        if use_masking is None and self._resuming and self._collector.mask_source is None:
            use_masking = False
        self._collector.choose_masks(self.env, use_masking, mask_width, mask_obstacle)
        self._note_inputs(self._collector.masks)
        return self.env

    def _note_inputs(self, masks: np.ndarray | None) -> None:
        normalizer = self._vec_normalize_env
        normalized = (
            "VecNormalize" in self.trained_with if self.env is None else bool(normalizer and normalizer.norm_obs)
        )
        masked = masks is not None or "masks" in self.trained_with
        self.trained_with = ("masks",) * masked + ("VecNormalize",) * normalized

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        space: Any = self.action_space
        actions = (
            range(int(space.start), int(space.start) + int(space.n)) if isinstance(space, spaces.Discrete) else range(0)
        )
        for key, value in self._diagnostics.report(actions).items():
            self.logger.record(key, value)
        super().dump_logs(*args, **kwargs)

    def _prepare_resume(self) -> None:
        """Refuse, or make up for, whatever is missing for the run to carry on."""

    def resume(self, callback: MaybeCallback = None, **kwargs: Any) -> Self:
        """Finish an interrupted ``learn()``, with its original budget and schedules.

        :param callback: as in ``learn``
        :param kwargs: ``learn``'s other arguments, such as ``progress_bar``, ``log_interval`` and ``tb_log_name``
        """
        if self._total_timesteps == 0:
            raise ValueError("There is no run to resume: learn() has not been called")
        if self.env is None:
            raise ValueError("resume() needs an env: pass one to load(), or call set_env()")
        self._prepare_resume()
        self._random.restore_global_state()
        self._resuming = True
        try:
            return self.learn(self._total_timesteps - self.num_timesteps, callback, reset_num_timesteps=False, **kwargs)
        finally:
            del self._resuming

    # Parameters

    def get_parameters(self) -> dict[str, dict]:
        parameters = super().get_parameters()
        for state in parameters.values():
            if "param_groups" in state:
                state["param_groups"] = _without_numpy_scalars(state["param_groups"])
        return parameters

    def set_parameters(
        self, load_path_or_dict: str | TensorDict, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """As in SB3, except that a failure leaves the model as it was.

        :param load_path_or_dict: a saved model, or what ``get_parameters`` returned
        :param exact_match: whether everything must be replaced; if not, what is left out stays as it is
        :param device: where a file's tensors are loaded
        """
        if STATE in vars(self):
            # ``load`` is filling a new model from tensors that are nobody else's, so there is nothing to protect.
            return self._set_parameters(load_path_or_dict, exact_match)
        if isinstance(load_path_or_dict, dict):
            # An optimizer keeps the very tensors that it is given, which may be another model's.
            parameters = copy.deepcopy(load_path_or_dict)
        else:
            require_known_format(read_attributes(load_path_or_dict).get("sb3_ext_format", FORMAT_VERSION))
            parameters = load_from_zip_file(load_path_or_dict, device=device, load_data=False)[1]
        before = copy.deepcopy(self.get_parameters())
        try:
            self._set_parameters(parameters, exact_match)
        except BaseException:
            self._set_parameters(before, True)
            raise

    def _set_parameters(self, parameters: Any, exact_match: bool) -> None:
        super().set_parameters(parameters, exact_match)

    # Files

    def _parts(self) -> dict[str, Part]:
        return {name.lstrip("_"): part for name, part in vars(self).items() if isinstance(part, Part)}

    def _excluded_save_params(self) -> list[str]:
        own = ["_given", "_defaults", "_config", "_has_unapplied_change", "_own_lr_schedule", "_resuming"]
        return [*super()._excluded_save_params(), *own, *(f"_{name}" for name in self._parts())]

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, except that an interrupted save leaves the previous file whole.

        :param path: a path, which gets the suffix ``.zip`` if it has none, or an open file
        :param exclude: attributes to leave out, beside the env and the replay buffer
        :param include: attributes to save that would be left out
        """
        self._collector.finish_step()
        # A refused change must not cost the model: the settings in force are saved.
        try:
            self._config = self.config
        except ValueError as error:
            warnings.warn(f"The model is saved without the latest changes to its settings: {error}", stacklevel=2)
        given = self._config.given
        settings = {
            "given": [name for name, value in given.items() if value is not None],
            "derived": [name for name, value in given.items() if value is None],
            "defaults": self._defaults,
        }
        state = {"settings": settings} | {name: part.state() for name, part in self._parts().items()}
        # SB3 saves a model's attributes, so it is given a twin that has the file's.
        twin = copy.copy(self)
        vars(twin).update(self._config.values, sb3_ext_format=FORMAT_VERSION, sb3_ext_algorithm=self.algorithm_name)
        vars(twin)[STATE] = _Pickled(state)
        with atomic_write(path, "zip") as file:
            super(ResumableAlgorithm, twin).save(file, exclude, include)

    @classmethod
    def _settings_for_stock_file(cls, attributes: dict[str, Any]) -> dict[str, Any]:
        """The attributes to set in order to load a file that sb3-ext did not write."""
        policy = attributes.get("policy_class", {}).get("__module__", "an unknown policy")
        raise ValueError(f"{cls.__name__} cannot load this file: another algorithm saved it (policy from {policy})")

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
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
        extra: dict[str, Any] = {"_loading": (saved, kwargs)}
        if "sb3_ext_format" not in saved:
            extra |= cls._settings_for_stock_file(saved)
        else:
            require_known_format(saved["sb3_ext_format"])
            if saved["sb3_ext_algorithm"] != cls.algorithm_name:
                raise ValueError(f"{cls.__name__} cannot load this file: {saved['sb3_ext_algorithm']} saved it")
        replaced = NOT_UNPICKLED | (custom_objects or {})
        # Building the networks draws initial weights, which the saved ones then replace.
        with th.random.fork_rng(devices=[]):
            model = super().load(path, env, device, replaced, print_system_info, force_reset, **extra)
        state = vars(model).pop(STATE)
        for name, part in model._parts().items():
            part.restore(state.get(name, {}))
        if model.n_envs != saved["n_envs"]:
            model._last_obs = None
        model.trained_with = tuple(model.trained_with)
        model._take_load_arguments(kwargs, custom_objects or {})
        if model.seed is not None and model.device.type == "cuda":
            # SB3 does this as it seeds the global generators.
            th.backends.cudnn.deterministic, th.backends.cudnn.benchmark = True, False
        return model

    def _take_load_arguments(self, arguments: dict[str, Any], custom_objects: dict[str, Any]) -> None:
        """They change the model just as writing its attributes would, but all at once."""
        if unknown := arguments.keys() - vars(self).keys():
            raise ValueError(f"{type(self).__name__}.load got an unknown argument, {min(unknown)}")
        for name in arguments.keys() & _WITHOUT_EFFECT:
            if arguments[name] != vars(self)[name]:
                raise ValueError(f"{type(self).__name__}.load cannot set {name}, which is not one of its settings")
        vars(self).update({name: value for name, value in arguments.items() if name not in self._given})
        # A config that is merely repeated, as the zoo does, must not start its schedules anew.
        repeated = {name for name, value in arguments.items() if [value] == [self._given.get(name)]} - {"seed"}
        written = (custom_objects | arguments).items()
        changes = {name: value for name, value in written if name in self._given and name not in repeated}
        if changes := self._changes_made_elsewhere() | changes:
            self._change(changes)
        if not hasattr(self._random, "generator"):
            self._random.seed(self.seed)
        if arguments.get("seed") is None and self.seed is not None and self.env is not None and self._last_obs is None:
            # The env is about to be reset: keep that repeatable without replaying the run's first episodes.
            self.env.seed((self.seed + self.num_timesteps) % 2**31)


class _Pickled:
    """Unpickles as the dict that it holds. SB3 would write a dict a second time, as text."""

    __slots__ = ("_state",)

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def __reduce__(self) -> tuple:
        return dict, (self._state,)


def _without_numpy_scalars(value: Any) -> Any:
    """SB3 loads an optimizer's state with ``weights_only``, which refuses them."""
    if isinstance(value, dict):
        return {key: _without_numpy_scalars(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_without_numpy_scalars, value))
    return value.item() if isinstance(value, np.generic) else value
