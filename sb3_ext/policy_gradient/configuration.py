"""From REINFORCE's arguments to a model: defaults, checks and the choice of policy."""

import math
from typing import Any, ClassVar

from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule

from sb3_ext.acceleration import MODES
from sb3_ext.arguments import require_choice, require_integer, require_number, require_zero_based
from sb3_ext.nn.channels import shortest_end
from sb3_ext.nn.encoders import with_channel_axis
from sb3_ext.observations import has_images
from sb3_ext.policy_gradient.baselines import baseline_class
from sb3_ext.policy_gradient.collection import EpisodeCollector
from sb3_ext.policy_gradient.parameters import RunningMeanKeeper
from sb3_ext.policy_gradient.policy_choice import POLICY_ALIASES, choose_policy_class, policy_arguments, policy_defaults
from sb3_ext.settings import Settings

DEFAULT_LEARNING_RATE = 3e-3
# A CNN's wide layers move its logits far more for the same rate, and the policy can collapse onto one action.
DEFAULT_IMAGE_LEARNING_RATE = 3e-4


class ReinforceConfiguration(Settings, EpisodeCollector, RunningMeanKeeper):
    """Builds the model from the attributes that ``REINFORCE``'s constructor, or ``load``, has set."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = POLICY_ALIASES

    returns: str
    baseline: str | float
    log_gradient_variance: bool
    _policy_defaults: dict[str, Any] | None

    @property
    def _episodic(self) -> bool:
        return self.returns != "average_reward"

    @property
    def _fewest_episodes(self) -> int:
        return 2 if self.log_gradient_variance else 1

    def _setup_model(self) -> None:
        require_zero_based(self.observation_space)
        self._settle("learning_rate", self._default_learning_rate())
        self._settle_arguments()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        if self._policy_defaults is None:
            self._policy_defaults = policy_defaults(self.observation_space, self.policy_class, self.policy_kwargs)
        self._policy_defaults = with_channel_axis(
            self._policy_defaults, self.observation_space, self.policy_kwargs, shortest_end
        )
        self.policy_class = choose_policy_class(self.policy_class, self.action_space, self.policy_kwargs)
        arguments = policy_arguments(self._policy_defaults, self.policy_kwargs)
        policy: Any = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **arguments)
        self.policy = policy.to(self.device)
        if self.policy.use_sde:
            raise ValueError("use_sde (True) is not supported: REINFORCE needs independent noise at every step")
        if self.policy.features_extractor_class is FlattenExtractor:
            self._maybe_recommend_cpu(self.policy_class.__name__)
        self._setup_buffer()

    def _default_learning_rate(self) -> LinearSchedule:
        rate = DEFAULT_IMAGE_LEARNING_RATE if has_images(self.observation_space) else DEFAULT_LEARNING_RATE
        return LinearSchedule(rate, rate / 10, 1.0)

    def _settle_arguments(self) -> None:
        self._check_values()
        self._check_combinations()
        self._settle_gamma()

    def _settle_gamma(self) -> None:
        """A default γ follows ``returns`` from episodic to continuing and back; a given one stays."""
        if self._is_given("gamma"):
            self._defaults_used.pop("gamma", None)
        elif self._defaults_used.get("episodic") != self._episodic:
            self.gamma = None  # type: ignore[assignment]
        self._settle("gamma", 0.99 if self._episodic else 1.0)
        self._defaults_used["episodic"] = self._episodic

    def _check_values(self) -> None:
        if not isinstance(self.action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(f"The action space {self.action_space} is not Box, Discrete, MultiDiscrete or MultiBinary")
        require_choice("returns", self.returns, ("reward_to_go", "trajectory", "average_reward"))
        require_choice("accelerate", self.accelerate, MODES)
        for name in ("optimal_baseline", "normalize_advantage", "log_gradient_variance"):
            require_choice(name, getattr(self, name), (True, False))
        if not callable(self.learning_rate):
            require_number("learning_rate", self.learning_rate, 0)
        if self.gamma is not None:
            require_number("gamma", self.gamma, 0, 1)
        require_number("ent_coef", self.ent_coef)
        if self.vf_coef is not None:
            require_number("vf_coef", self.vf_coef, 0)
        if self.max_grad_norm not in (None, math.inf):
            require_number("max_grad_norm", self.max_grad_norm, 0, above_low=True)
        for name in ("n_episodes", "n_steps", "max_episode_steps", "vf_steps"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))

    def _check_combinations(self) -> None:
        for name in ("n_steps",) if self._episodic else ("n_episodes", "max_episode_steps"):
            self._settle(name, None, unless=f"with returns={self.returns!r}")
        applying = baseline_class(self.baseline).arguments
        switched_on = [name for name in ("optimal_baseline", "normalize_advantage") if getattr(self, name)]
        for name in ("vf_coef", "vf_steps", *switched_on):
            self._settle(name, None, unless=name not in applying and f"with baseline={self.baseline!r}")
        if self.log_gradient_variance and self.n_envs == 1 and (self.n_episodes == 1 or not self._episodic):
            way_out = "n_episodes of 2 or more" if self._episodic else "2 or more envs"
            raise ValueError(f"log_gradient_variance (True) needs independent trajectories to compare: use {way_out}")
