"""QRTD's networks: those of QR-DQN, with the single action "do as the agent does"."""

from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor

from sb3_ext.distributions.discrete import Distribution
from sb3_ext.evaluation.scale import ScaledQuantileHead
from sb3_ext.observations import Observation
from sb3_ext.q_learning.policies import QuantileCnnPolicy, QuantileMlpPolicy, QuantileMultiInputPolicy


def _require_in_range(observation: Any, space: spaces.Space, name: str = "observation") -> None:
    """One-hot encoding would truncate a fraction, and on a GPU a state out of range ends the process."""
    if isinstance(space, spaces.Dict):
        for key, part in observation.items():
            _require_in_range(part, space[key], f"{name} {key!r}")
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        states = np.asarray(observation)
        valid = (states >= 0) & (states < (space.n if isinstance(space, spaces.Discrete) else space.nvec))
        if states.dtype.kind == "f":
            valid &= states == np.floor(states)
        if not valid.all():
            raise ValueError(f"The {name} contains {states[~valid][0]}, which is outside {space}")


class MlpPolicy(QuantileMlpPolicy):
    """``"MlpPolicy"`` of ``QRTD``. It takes the arguments of sb3-contrib's ``QRDQNPolicy``, and does not act.

    :param observation_space: the env's
    :param action_space: the env's, which the network does not depend on
    :param lr_schedule: the learning rate, as a function of the progress remaining
    :param n_quantiles: the number of quantiles for each state
    :param kwargs: ``net_arch``, ``activation_fn`` and ``QRDQNPolicy``'s other arguments
    """

    chooses_actions = False

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        n_quantiles: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, spaces.Discrete(1), lr_schedule, n_quantiles=n_quantiles, **kwargs)

    def make_quantile_net(self) -> Any:
        network = self._make_network()
        network.head = ScaledQuantileHead(self.n_quantiles).to(self.device)
        return network

    def prepare(self, observation: Observation) -> tuple[Any, bool]:
        """Also refuses discrete states that the observation space does not have."""
        prepared = super().prepare(observation)
        _require_in_range(observation, self.observation_space)
        return prepared

    def returns(self, obs: PyTorchObs) -> Distribution:
        """Each state's quantiles, (batch, n_quantiles), which may cross."""
        return Distribution(self.acting_network.outputs(obs).squeeze(1))

    def forward(self, obs: PyTorchObs) -> Tensor:  # type: ignore[override]
        """Each state's quantiles in ascending order, (batch, n_quantiles)."""
        return self.returns(obs).ascending().values

    def predict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("QRTD's policy holds quantiles and does not act; call predict on the agent, or on QRTD")

    def exported_outputs(self, obs: PyTorchObs, masks: Tensor | None = None) -> dict[str, Tensor]:
        """What ``export_onnx`` writes."""
        returns = self.returns(obs)
        return {"quantiles": returns.ascending().values, "value": returns.mean()}


class CnnPolicy(MlpPolicy, QuantileCnnPolicy):  # type: ignore[misc]
    """``"CnnPolicy"`` of ``QRTD``."""


class MultiInputPolicy(MlpPolicy, QuantileMultiInputPolicy):  # type: ignore[misc]
    """``"MultiInputPolicy"`` of ``QRTD``."""


QRTD_POLICIES: dict[str, type[BasePolicy]] = {
    "MlpPolicy": MlpPolicy,
    "CnnPolicy": CnnPolicy,
    "MultiInputPolicy": MultiInputPolicy,
}
