"""From a Q-learning agent's arguments to its settings and its policy."""

import inspect
import warnings
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import maybe_make_env

from sb3_ext.arguments import require_choice, require_number
from sb3_ext.nn.channels import shortest_end
from sb3_ext.nn.encoders import with_channel_axis
from sb3_ext.off_policy import ReplayAlgorithm
from sb3_ext.q_learning.defaults import defaults_for, network_defaults
from sb3_ext.q_learning.heads import HEADS, check_cvar_alpha
from sb3_ext.q_learning.policies import adapt_policy
from sb3_ext.q_learning.policy_choice import policy_defaults
from sb3_ext.replay.stock import PLAIN_BUFFERS

_PARENT_ARGUMENTS = frozenset(inspect.signature(DQN.__init__).parameters)
_HEAD_ARGUMENTS = {name for head in HEADS.values() for name in head.arguments | head.loss_arguments} - {"n_quantiles"}


class QLearningConfiguration(ReplayAlgorithm):
    """All is derived and checked in ``_setup_model``, because ``load`` sets attributes and then calls only that."""

    _fixed_once_built = ("head", "dueling", "noisy", "noisy_std", "n_atoms", "v_min", "v_max")
    _default_n_steps: ClassVar[int]
    _vector_defaults: ClassVar[dict[str, Any]] = {}
    _discrete_defaults: ClassVar[dict[str, Any]] = {}

    head: str
    double_q: bool
    dueling: bool
    noisy: bool
    noisy_std: Any
    mixed_precision: bool
    cvar_alpha: float
    munchausen: bool
    munchausen_alpha: Any
    munchausen_tau: Any
    munchausen_clip: Any
    exploration_initial_eps: Any
    exploration_final_eps: Any
    exploration_fraction: Any
    target_update_interval: Any

    def __init__(self, **arguments: Any) -> None:
        """Takes all of an agent's arguments, by name."""
        for name in _HEAD_ARGUMENTS:
            setattr(self, name, None)
        vars(self).update({name: value for name, value in arguments.items() if name not in _PARENT_ARGUMENTS})
        self._defaults_used = {}
        self._policy_defaults: dict[str, Any] | None = None

        inherited = {name: value for name, value in arguments.items() if name in _PARENT_ARGUMENTS}
        if inherited["env"] is not None:
            inherited["env"] = maybe_make_env(inherited["env"], inherited["verbose"])
            if not isinstance(space := inherited["env"].action_space, spaces.Discrete):
                raise ValueError(f"{type(self).__name__} needs a Discrete action space, but the env's is {space}")
        # QRDQN would overwrite optimizer_kwargs, in the user's own dict.
        postponed: dict[str, Any] = {"policy_kwargs": {"optimizer_class": th.optim.Adam}, "_init_setup_model": False}
        super().__init__(**inherited | postponed)
        self.policy_kwargs = dict(inherited["policy_kwargs"] or {})
        if inherited["_init_setup_model"]:
            if self.env is None:
                raise ValueError(f"{type(self).__name__} needs an env; to open a saved model, use load()")
            self._setup_model()

    def _default_optimizer_kwargs(self) -> dict[str, Any]:
        """For Adam, when the user has not chosen an optimizer."""
        return {}

    def _setup_model(self) -> None:
        if vars(self).pop("_from_stock", False):
            self._adopt_stock_settings()
        self._settle_learning()
        self._settle_head()
        self._settle_targets()
        policy_class = adapt_policy(self.policy_class, self.policy_aliases)
        if self._policy_defaults is None:
            is_cnn = issubclass(policy_class, self.policy_aliases["CnnPolicy"].__bases__[-1])
            self._policy_defaults = policy_defaults(self.observation_space, policy_class, self.policy_kwargs)
            # A policy class of the user's may choose the network in its constructor.
            if policy_class in self.policy_aliases.values() and not is_cnn:
                has_quantiles = "n_quantiles" in HEADS[self.head].arguments
                network = network_defaults(self.observation_space, has_quantiles, self.policy_kwargs)
                self._policy_defaults = network | self._policy_defaults
            if "optimizer_class" not in self.policy_kwargs:
                given = self.policy_kwargs.get("optimizer_kwargs") or {}
                self._policy_defaults["optimizer_kwargs"] = self._default_optimizer_kwargs() | given
        self._policy_defaults = with_channel_axis(
            self._policy_defaults, self.observation_space, self.policy_kwargs, shortest_end
        )
        with self._temporarily(policy_class=policy_class, policy_kwargs=self._policy_arguments()):
            super()._setup_model()

    def _defaults(self) -> dict[str, Any]:
        return defaults_for(
            self.observation_space, self._default_n_steps, self._vector_defaults, self._discrete_defaults
        )

    def _settle_learning(self) -> None:
        for name in ("double_q", "dueling", "noisy", "munchausen", "mixed_precision"):
            require_choice(name, getattr(self, name), (False, True))
        defaults = self._defaults()
        self._settle_replay_ratio(defaults["steps_per_update"])
        self._settle_replay(defaults["n_steps"], "proportional")
        self._settle_capacity(defaults["buffer_size"])
        for name in ("learning_rate", "learning_starts", "batch_size", "target_update_interval"):
            self._settle(name, defaults[name])
        first, last, fraction = defaults["epsilon_beside_noise" if self.noisy else "epsilon"]
        if self._is_given("exploration_fraction") or self._is_given("exploration_final_eps"):
            # The rest of a schedule written for SB3 is SB3's.
            first, last, fraction = 1.0, defaults["epsilon"][1], 0.1
        self._settle("exploration_initial_eps", first)
        require_number("exploration_initial_eps", self.exploration_initial_eps, 0, 1)
        self._settle("exploration_final_eps", min(last, self.exploration_initial_eps))
        self._settle("exploration_fraction", fraction)
        self._settle("noisy_std", 0.5, unless=not self.noisy and "with noisy=False")

        require_number("exploration_final_eps", self.exploration_final_eps, 0, 1)
        require_number("exploration_fraction", self.exploration_fraction, 0)
        require_number("target_update_interval", self.target_update_interval, 1)
        if self.noisy:
            require_number("noisy_std", self.noisy_std, 0)

    def _default_exponents(self) -> tuple[Any, Any]:
        if self.per_mode == "proportional":
            return self._defaults()["exponents"]
        return super()._default_exponents()

    def _settle_head(self) -> None:
        require_choice("head", self.head, HEADS)
        head = HEADS[self.head]
        defaults = head.arguments | head.loss_arguments
        other_head = f"with head={self.head!r}"
        for name in sorted(_HEAD_ARGUMENTS):
            self._settle(name, defaults.get(name), unless=name not in defaults and other_head)
        if "n_quantiles" in self.policy_kwargs and "n_quantiles" not in defaults:
            raise ValueError(f"n_quantiles in policy_kwargs cannot apply {other_head}; leave it unset")

    def _settle_targets(self) -> None:
        """Check what the loss is built on. A callback may change it, so this runs whenever the loss is rebuilt."""
        HEADS[self.head].check_loss_arguments(**self._head_loss_arguments())
        check_cvar_alpha(self.cvar_alpha, self.head)
        for name, default in (("munchausen_alpha", 0.9), ("munchausen_tau", 0.03), ("munchausen_clip", -1.0)):
            self._settle(name, default, unless=not self.munchausen and "with munchausen=False")
        if self.munchausen:
            require_number("munchausen_alpha", self.munchausen_alpha, 0, 1)
            require_number("munchausen_tau", self.munchausen_tau, 0, above_low=True)
            require_number("munchausen_clip", self.munchausen_clip, high=0)
            if self.cvar_alpha < 1:
                raise ValueError(
                    f"cvar_alpha ({self.cvar_alpha}) cannot apply with munchausen=True, whose soft policy is defined "
                    "on mean returns; give cvar_alpha to predict instead"
                )

    def _head_loss_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in HEADS[self.head].loss_arguments}

    def _policy_arguments(self) -> dict[str, Any]:
        """``policy_kwargs`` itself stays as the user gave it, which is what ``load`` compares."""
        assert self._policy_defaults is not None
        arguments = self.policy_kwargs | self._policy_defaults
        head_kwargs = {name: getattr(self, name) for name in HEADS[self.head].arguments if name in _HEAD_ARGUMENTS}
        if "n_quantiles" in arguments and isinstance(self, DQN):
            head_kwargs["n_quantiles"] = arguments.pop("n_quantiles")
        switches = {
            name: getattr(self, name) for name in ("head", "dueling", "noisy_std", "mixed_precision", "cvar_alpha")
        }
        if misplaced := [name for name in (*switches, "noisy", *_HEAD_ARGUMENTS) if name in arguments]:
            raise ValueError(f"{misplaced[0]} is an argument of the agent, not an entry of policy_kwargs")
        return arguments | switches | {"head_kwargs": head_kwargs}

    @classmethod
    def _settings_for_stock_file(cls, attributes: dict[str, Any]) -> dict[str, Any]:
        is_quantile = "n_quantiles" in attributes
        if "exploration_rate" not in attributes or is_quantile == issubclass(cls, DQN):
            return super()._settings_for_stock_file(attributes)
        warnings.warn(
            f"Loading a stock {'QRDQN' if is_quantile else 'DQN'} model: its network is kept as it is, so dueling "
            "and noisy are off. Other arguments that it lacks, such as double_q and td_loss, take our defaults.",
            stacklevel=3,
        )
        return {"head": "quantile" if is_quantile else "scalar", "dueling": False, "noisy": False, "_from_stock": True}

    def _adopt_stock_settings(self) -> None:
        self._policy_defaults = {}
        if self.replay_buffer_class in PLAIN_BUFFERS:
            self.replay_buffer_class = None
            kwargs = self.replay_buffer_kwargs
            self.replay_buffer_kwargs = {key: value for key, value in kwargs.items() if key not in ("n_steps", "gamma")}
