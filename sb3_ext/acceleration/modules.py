"""Which modules can be captured: those whose forward pass is known to be the same tensor code at every call."""

from typing import TypeVar

from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor, NatureCNN
from torch import nn

ModuleType = TypeVar("ModuleType", bound=type[nn.Module])

# Exact types, since a subclass may do anything. None of these looks at ``.training``.
_SAFE: set[type[nn.Module]] = {
    *(nn.Sequential, nn.ModuleDict, nn.ModuleList, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.Conv2d, nn.LayerNorm, nn.MaxPool2d, nn.AdaptiveMaxPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Softplus),
    *(FlattenExtractor, NatureCNN, CombinedExtractor, MlpExtractor),
}


def capture_safe(cls: ModuleType) -> ModuleType:
    """Class decorator: ``forward`` is pure tensor code that ignores ``.training``, so ``"auto"`` may capture it."""
    _SAFE.add(cls)
    return cls


def capture_obstacle(root: nn.Module) -> str | None:
    """Name the first module under ``root``, itself included, that is not known to be safe to capture."""
    for module in root.modules():
        if type(module) not in _SAFE or "forward" in vars(module):
            return f'{type(module).__name__} is not known to be safe to capture (accelerate="always" captures it)'
    return None


def mode_matters(root: nn.Module) -> bool:
    """Whether train and eval mode may differ. If not, SB3's switches between them can be skipped."""
    return capture_obstacle(root) is not None


def has_hooks(root: nn.Module) -> bool:
    """Whether a module or a parameter has a hook, which a captured function would never call."""
    return any(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        for module in root.modules()
    ) or any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in root.parameters())
