"""Softmax and Gaussian policies, for REINFORCE and for SB3's A2C and PPO."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from sb3_ext.acceleration import capture_safe
from sb3_ext.acceleration.staging import single_precision
from sb3_ext.acting import overrides
from sb3_ext.arguments import require_choice, require_number
from sb3_ext.observations import Observation
from sb3_ext.persistence import atomic_write
from sb3_ext.policy_gradient.baselines import ValueHead
from sb3_ext.policy_gradient.distributions import Choices, make_choices
from sb3_ext.policy_gradient.scores import actor_parameters, group_gradients


class ScorePolicy(ActorCriticPolicy):
    """An ``ActorCriticPolicy`` that gives its score ∇θ log π, and that can act on noise drawn elsewhere.

    :param observation_space: Observation space
    :param action_space: Action space
    :param lr_schedule: Learning rate schedule
    :param net_arch: The hidden layers of the policy and the baseline, as in SB3; ``[]`` makes both linear
    :param activation_fn: Activation function
    :param ortho_init: Whether to use orthogonal initialization
    :param use_sde: SB3's algorithms pass it; it must be false
    :param features_extractor_class: By default ``CombinedExtractor`` for Dict observations, ``NatureCNN`` for
        images and ``FlattenExtractor`` otherwise
    :param features_extractor_kwargs: Keyword arguments of the features extractor
    :param share_features_extractor: Whether the policy and the baseline share it. Unlike in SB3 they do not by
        default, so that fitting the baseline never moves the policy
    :param normalize_images: Whether to divide images by 255
    :param optimizer_class: The optimizer
    :param optimizer_kwargs: Its keyword arguments, apart from the learning rate
    :param bias: Whether the policy's last layer has a constant term; without one, a linear policy is φ(s)ᵀθ exactly
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.Tanh,
        ortho_init: bool = True,
        use_sde: bool = False,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool = False,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        bias: bool = True,
    ) -> None:
        self._check_action_space(action_space)
        require_choice("bias", bias, (True, False))
        if use_sde:
            raise ValueError(f"use_sde (True) is not supported by {type(self).__name__}; use SB3's own policies for it")
        if features_extractor_class is None and isinstance(observation_space, spaces.Dict):
            features_extractor_class = CombinedExtractor
        self.bias = bias
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch=net_arch,
            activation_fn=activation_fn,
            ortho_init=ortho_init,
            features_extractor_class=features_extractor_class
            or (NatureCNN if is_image_space(observation_space) else FlattenExtractor),
            features_extractor_kwargs=copy.copy(features_extractor_kwargs),
            share_features_extractor=share_features_extractor,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )

    @abstractmethod
    def _check_action_space(self, action_space: spaces.Space) -> None:
        """Refuse a space that the policy cannot act in."""

    @abstractmethod
    def draw_noise(self, rng: np.random.Generator, n_rows: int) -> np.ndarray:
        """The random numbers that ``act`` turns into one sample for each of ``n_rows`` observations."""

    @abstractmethod
    def act(self, obs: PyTorchObs, noise: th.Tensor | None = None, action_masks: th.Tensor | None = None) -> th.Tensor:
        """A sample, or without ``noise`` the most likely action, in plain tensor code. It is not clipped."""

    def check_masks(self, action_masks: np.typing.ArrayLike, n_rows: int) -> np.ndarray:
        """Return the masks as booleans of shape (n_rows, options)."""
        raise ValueError(f"action_masks need discrete actions, but the action space is {self.action_space}")

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        self._build_heads()
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _build_heads(self) -> None:
        """Adapt the last layers that SB3 has built."""
        self.value_net = ValueHead(self.mlp_extractor.latent_dim_vf)
        if not self.bias:
            self.action_net.register_parameter("bias", None)

    def _latent_pi(self, obs: PyTorchObs) -> th.Tensor:
        return self.mlp_extractor.forward_actor(BaseModel.extract_features(self, obs, self.pi_features_extractor))

    def get_distribution(self, obs: PyTorchObs, action_masks: np.ndarray | th.Tensor | None = None) -> Distribution:
        """π(·|s), over the allowed actions only if ``action_masks`` is given."""
        latent = self._latent_pi(obs)
        if action_masks is None:
            return self._get_action_dist_from_latent(latent)
        if not isinstance(action_masks, th.Tensor):
            action_masks = th.as_tensor(self.check_masks(action_masks, len(latent)), device=self.device)
        choices: Any = self.action_dist
        return choices.proba_distribution(choices.mask(self.action_net(latent), action_masks.bool()))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        if deterministic and acts_as_built(self):
            return self.act(observation)
        return super()._predict(observation, deterministic)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, with sb3-contrib's ``action_masks``: true where an action is allowed."""
        if action_masks is None:
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        obs, vectorized = self.obs_to_tensor(observation)
        with th.no_grad():
            actions = self.get_distribution(obs, np.asarray(action_masks)).get_actions(deterministic).cpu().numpy()
        return (actions if vectorized else actions.squeeze(axis=0)), state

    def obs_to_tensor(self, observation: Observation) -> tuple[PyTorchObs, bool]:
        # Apple's MPS has no float64.
        return super().obs_to_tensor(observation if isinstance(observation, tuple) else single_precision(observation))

    def actor_parameters(self) -> dict[str, nn.Parameter]:
        """θ by name, in the order of ``score``'s columns."""
        return actor_parameters(self)

    def score(
        self, obs: Observation | PyTorchObs, actions: np.typing.ArrayLike, action_masks: np.ndarray | None = None
    ) -> th.Tensor:
        """∇θ log π(a|s) for each sample, in evaluation mode.

        :param obs: one observation or a batch, as arrays or tensors
        :param actions: the env's actions, one for each observation
        :param action_masks: as in ``predict``
        :return: ([batch,] size of θ), with ``actor_parameters()`` flattened side by side
        """
        batch, vectorized = self.obs_to_tensor(tree_map(_to_array, obs) if isinstance(obs, dict) else _to_array(obs))
        n = len(tree_leaves(batch)[0])
        taken = th.tensor(single_precision(_to_array(actions)), device=self.device)
        if taken.numel() != n * math.prod(self.action_space.shape or ()):
            raise ValueError(f"actions has shape {tuple(taken.shape)}; give one action for each of {n} observations")
        masks = None if action_masks is None else self.check_masks(action_masks, n)

        def log_probs(rows: slice) -> th.Tensor:
            arguments = () if masks is None else (masks[rows],)
            distribution = self.get_distribution(tree_map(lambda part: part[rows], batch), *arguments)
            return distribution.log_prob(taken.reshape(n, -1)[rows])

        was_training = self.training
        self.set_training_mode(False)
        try:
            with th.enable_grad():
                theta = list(self.actor_parameters().values())
                scores = th.cat(list(group_gradients(log_probs, theta, np.ones(n, dtype=int), n)))
        finally:
            self.set_training_mode(was_training)
        return scores if vectorized else scores[0]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        data = super()._get_constructor_parameters()
        for name in ("log_std_init", "squash_output", "full_std", "use_expln"):
            del data[name]
        return data | {"share_features_extractor": self.share_features_extractor, "bias": self.bias}

    def save(self, path: str) -> None:
        """As in SB3, except that lambdas are saved too and an interrupted save leaves the previous file whole."""
        with atomic_write(path) as file:
            saved = {"state_dict": self.state_dict(), "data": self._get_constructor_parameters()}
            th.save(saved, file, pickle_module=cloudpickle)  # type: ignore[arg-type]


def _to_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, th.Tensor) else np.asarray(values)


def acts_as_built(policy: ActorCriticPolicy) -> bool:
    """Whether ``act`` and ``get_distribution`` say all there is to say about the policy's actions."""
    methods = ("forward", "evaluate_actions", "get_distribution", "extract_features", "_get_action_dist_from_latent")
    return any(
        isinstance(policy, base) and not overrides(policy, base, *methods)
        for base in (LinearSoftmaxPolicy, SoftmaxPolicy, GaussianPolicy)
    )


@capture_safe
class SoftmaxPolicy(ScorePolicy):
    """π(a|s) ∝ exp(f(s)ₐ), for Discrete, MultiDiscrete and MultiBinary actions. Arguments as in ``ScorePolicy``."""

    _choices: Choices

    def _check_action_space(self, action_space: spaces.Space) -> None:
        if not isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(
                f"SoftmaxPolicy needs discrete actions, but the action space is {action_space}; use GaussianPolicy"
            )
        if len(action_space.shape or ()) > 1 or isinstance(getattr(action_space, "n", 0), tuple):
            raise ValueError(f"The action space {action_space} must be flat; reshape it with an ActionWrapper")

    def _build(self, lr_schedule: Schedule) -> None:
        self.action_dist = self._choices = make_choices(self.action_space)
        super()._build(lr_schedule)

    def check_masks(self, action_masks: np.typing.ArrayLike, n_rows: int) -> np.ndarray:
        return self._choices.check_masks(action_masks, n_rows)

    def draw_noise(self, rng: np.random.Generator, n_rows: int) -> np.ndarray:
        return self._choices.draw_noise(rng, n_rows)

    def act(self, obs: PyTorchObs, noise: th.Tensor | None = None, action_masks: th.Tensor | None = None) -> th.Tensor:
        logits = self.action_net(self._latent_pi(obs))
        if action_masks is not None:
            logits = self._choices.mask(logits, action_masks)
        return self._choices.choose(logits if noise is None else logits + noise)


@capture_safe
class GaussianPolicy(ScorePolicy):
    """a ~ N(μ(s), σ²), for Box actions. The env gets the sample clipped; log π is that of the sample itself.

    :param observation_space: Observation space
    :param action_space: Action space
    :param lr_schedule: Learning rate schedule
    :param std: σ, or where it starts if it is learned; 1 by default
    :param learn_std: Whether log σ, one for each action dimension, is a part of θ
    :param log_std_init: SB3's way to give ``std``, as its logarithm
    :param kwargs: ``ScorePolicy``'s other arguments
    """

    action_space: spaces.Box
    _low: th.Tensor
    _high: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        std: float | None = None,
        learn_std: bool = True,
        log_std_init: float | None = None,
        **kwargs: Any,
    ) -> None:
        if log_std_init is not None:
            if std is not None:
                raise ValueError(f"std ({std!r}) and log_std_init ({log_std_init!r}) both set σ; give only one")
            require_number("log_std_init", log_std_init)
            std = math.exp(log_std_init)
        self.initial_std = 1.0 if std is None else std
        self.learn_std = learn_std
        require_number("std", self.initial_std, 0, above_low=True)
        require_choice("learn_std", learn_std, (True, False))
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _check_action_space(self, action_space: spaces.Space) -> None:
        if not isinstance(action_space, spaces.Box):
            raise ValueError(
                f"GaussianPolicy needs Box actions, but the action space is {action_space}; use SoftmaxPolicy"
            )

    def _build_heads(self) -> None:
        super()._build_heads()
        self.log_std_init = math.log(self.initial_std)
        nn.init.constant_(self.log_std, self.log_std_init).requires_grad_(bool(self.learn_std))
        self.register_buffer("_low", th.tensor(self.action_space.low.astype(np.float32)), persistent=False)
        self.register_buffer("_high", th.tensor(self.action_space.high.astype(np.float32)), persistent=False)

    def draw_noise(self, rng: np.random.Generator, n_rows: int) -> np.ndarray:
        return rng.standard_normal((n_rows, self._low.numel()))

    def act(self, obs: PyTorchObs, noise: th.Tensor | None = None, action_masks: th.Tensor | None = None) -> th.Tensor:
        mean = self.action_net(self._latent_pi(obs))
        return mean if noise is None else th.addcmul(mean, self.log_std.exp(), noise)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        actions = super()._predict(observation, deterministic)
        return actions.reshape(-1, *self.action_space.shape).clamp(self._low, self._high)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"std": self.initial_std, "learn_std": self.learn_std}


class LinearSoftmaxPolicy(SoftmaxPolicy):
    """π(a|s) ∝ exp(φ(s,a)ᵀθ) on your own features, for Discrete actions. θ starts at zero.

    :param observation_space: Observation space
    :param action_space: Action space
    :param lr_schedule: Learning rate schedule
    :param features: φ, from a batch of observations to a tensor (batch, n_actions, d). It gets tensors of the
        observation space's shape, neither scaled nor one-hot encoded. If it is a module, a copy is trained with θ
    :param net_arch: The hidden layers of the baseline, which reads the observation
    :param kwargs: ``ScorePolicy``'s other arguments, which shape the baseline and the optimizer
    """

    action_space: spaces.Discrete

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        features: Callable[[Any], th.Tensor] | None = None,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not callable(features):
            raise ValueError(
                f"features ({features!r}) must be a function from observations to a tensor (batch, n_actions, d); "
                "pass policy_kwargs=dict(features=phi)"
            )
        if isinstance(net_arch, dict) and net_arch.get("pi"):
            raise ValueError(f"net_arch ({net_arch!r}) cannot have 'pi' layers: the policy is linear in features")
        for name in ("bias", "share_features_extractor"):
            if kwargs.pop(name, False):
                raise ValueError(f"{name} (True) does not apply to LinearSoftmaxPolicy, which reads only features")
        if not isinstance(net_arch, dict):
            net_arch = {"pi": [], "vf": [64, 64] if net_arch is None else net_arch}
        # A module cannot be an attribute before ``nn.Module.__init__`` has run.
        self._given_features = [features]
        super().__init__(observation_space, action_space, lr_schedule, net_arch=net_arch, bias=False, **kwargs)

    def _check_action_space(self, action_space: spaces.Space) -> None:
        if not isinstance(action_space, spaces.Discrete):
            raise ValueError(f"LinearSoftmaxPolicy needs Discrete actions, but the action space is {action_space}")

    def _build_heads(self) -> None:
        super()._build_heads()
        self.features_extractor = self.pi_features_extractor = nn.Identity()  # type: ignore[assignment]
        given = self._given_features.pop()
        self.features = copy.deepcopy(given).cpu().eval() if isinstance(given, nn.Module) else given
        # A batch size that cannot be mistaken for the number of actions.
        probe = batch_space(self.observation_space, 3 if self.action_space.n == 2 else 2)
        probe.seed(0)
        with th.no_grad():
            n_features = self._latent_pi(self.obs_to_tensor(probe.sample())[0]).shape[2]
        theta = nn.Linear(n_features, 1, bias=False)
        nn.init.zeros_(theta.weight)
        self.action_net = nn.Sequential(theta, nn.Flatten())

    @property
    def theta(self) -> th.Tensor:
        """θ, (d,). It shares the weights' memory, so ``policy.theta.copy_(...)`` sets them."""
        return next(self.action_net.parameters()).detach()[0]

    def _latent_pi(self, obs: PyTorchObs) -> th.Tensor:
        def shaped(part: Any, space: spaces.Space) -> th.Tensor:
            # SB3's buffers give Discrete observations a second axis.
            return part.reshape(-1, *(space.shape or ()))

        space: Any = self.observation_space
        batch = {key: shaped(obs[key], space[key]) for key in obs} if isinstance(obs, dict) else shaped(obs, space)
        example = tree_leaves(batch)[0]
        phi = th.as_tensor(self.features(batch), dtype=th.float32, device=example.device)
        if phi.dim() != 3 or phi.shape[:2] != (len(example), self.action_space.n):
            raise ValueError(
                f"features returned shape {tuple(phi.shape)}, but (batch, n_actions, d) = "
                f"({len(example)}, {self.action_space.n}, d) is needed"
            )
        return phi

    def forward(self, obs: th.Tensor, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)

    def evaluate_actions(self, obs: PyTorchObs, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        distribution = self.get_distribution(obs)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"features": self.features}
