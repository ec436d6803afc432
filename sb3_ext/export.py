"""A trained policy as an ONNX file, to run without PyTorch."""

import copy
import importlib.util
import pathlib
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_ext.persistence.files import atomic_write


class _Deterministic(nn.Module):
    """``policy.predict(deterministic=True)`` as tensor code, with one input for each part of the observation."""

    def __init__(self, policy: BasePolicy) -> None:
        super().__init__()
        self.policy = policy

    def named_outputs(self, parts: tuple[th.Tensor, ...]) -> dict[str, th.Tensor]:
        policy: Any = self.policy
        space = policy.observation_space
        obs = dict(zip(space.keys(), parts, strict=True)) if isinstance(space, spaces.Dict) else parts[0]
        if hasattr(policy, "exported_outputs"):
            return policy.exported_outputs(obs)
        actions = policy._predict(obs, deterministic=True).reshape(-1, *policy.action_space.shape)
        if isinstance(policy.action_space, spaces.Box):
            low, high = (
                th.tensor(bound, dtype=th.float32) for bound in (policy.action_space.low, policy.action_space.high)
            )
            actions = low + (actions + 1) * (high - low) / 2 if policy.squash_output else actions.clamp(low, high)
        return {"actions": actions}

    def forward(self, parts: tuple[th.Tensor, ...]) -> tuple[th.Tensor, ...]:
        return tuple(self.named_outputs(parts).values())


def export_onnx(model: BaseAlgorithm, path: str | pathlib.Path) -> None:
    """Write the model's deterministic policy, in float32, for batches of any size.

    The input is ``observation``, or one for each key of a Dict, with the shape and dtype of
    ``model.observation_space``: images have their channels first, and ``VecNormalize`` is not included. The outputs
    are ``actions`` and, for a Q-learning agent, ``q_values``; for ``QRTD`` they are ``quantiles`` and ``value``.

    :param model: it is left as it is. Exporting needs the ``onnx`` extra.
    :param path: gets the suffix ``.onnx`` if it has none
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise ImportError("export_onnx needs the onnx extra: pip install 'sb3-ext[onnx]'")
    space: Any = model.observation_space
    inputs: dict[str, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
    # An actor-critic policy keeps its last distribution, whose tensors have gradients and so cannot be copied.
    last = getattr(getattr(model.policy, "action_dist", None), "distribution", None)
    policy = copy.deepcopy(model.policy, {id(last): None}).to("cpu").requires_grad_(False)
    for part in policy.modules():
        if hasattr(part, "mixed_precision"):
            vars(part)["mixed_precision"] = False
    module = _Deterministic(policy).eval()

    examples = tuple(th.from_numpy(np.zeros((2, *part.shape), part.dtype)) for part in inputs.values())
    batch = th.export.Dim("batch")
    program: Any = th.onnx.export(
        module,
        (examples,),
        input_names=list(inputs),
        output_names=list(module.named_outputs(examples)),
        dynamic_shapes=(tuple({0: batch} for _ in examples),),
        dynamo=True,
        verbose=False,
    )
    with atomic_write(path, "onnx") as file:
        file.write(program.model_proto.SerializeToString())
