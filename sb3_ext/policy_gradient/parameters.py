"""The running means that REINFORCE learns, as a part of its parameters."""

from collections import defaultdict
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.policy_gradient.baselines import RunningMean


class RunningMeanKeeper(BaseAlgorithm):
    """Adds the entry ``"running_means"`` to ``get_parameters``, ``set_parameters`` and so to saved files.

    Without any means there is no entry, and the parameters fit an A2C or PPO with the same policy. This class
    goes behind ``ResumableAlgorithm``, which hands it a dict and undoes a call that fails.
    """

    _means: defaultdict[str, RunningMean]

    def get_parameters(self) -> dict[str, dict]:
        means = {name: dict(vars(mean)) for name, mean in self._means.items() if mean.weight}
        return super().get_parameters() | ({"running_means": means} if means else {})

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        parameters = dict(load_path_or_dict)
        means = {name: RunningMean(**state) for name, state in parameters.pop("running_means", {}).items()}
        super().set_parameters(parameters, exact_match, device)
        self._means = defaultdict(RunningMean, means if exact_match else self._means | means)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_means"]
