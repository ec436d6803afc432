"""Which modules can be captured: those whose forward pass is known to be the same tensor code at every call."""

from collections.abc import Iterable
from operator import attrgetter

from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor, NatureCNN
from torch import Tensor, nn

from sb3_ext.acceleration.plain_forward import attributes_read, is_plain

# Exact types, since a subclass may do anything. None of these looks at ``.training``.
_SAFE: set[type[nn.Module]] = {
    *(nn.Sequential, nn.ModuleDict, nn.ModuleList, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm, nn.GroupNorm),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Softplus),
    *(FlattenExtractor, NatureCNN, CombinedExtractor, MlpExtractor),
}


def _torch_layers(*files: str) -> set[type[nn.Module]]:
    """The layers that these files of torch define, but for the lazy ones, which change at their first call."""
    names = {f"torch.nn.modules.{file}" for file in files}
    return {cls for name, cls in vars(nn).items() if getattr(cls, "__module__", None) in names and "Lazy" not in name}


# torch's other layers that compute their output from their input, their weights and their settings alone.
_STATELESS = _torch_layers(
    *("activation", "channelshuffle", "container", "conv", "distance", "flatten", "fold", "linear"),
    *("normalization", "padding", "pixelshuffle", "pooling", "sparse", "upsampling"),
) - {nn.RReLU, nn.MultiheadAttention, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d, nn.CrossMapLRN2d, nn.EmbeddingBag}
# These do look at ``.training``, and are safe where a function always runs in the same mode.
_MODAL = _torch_layers("batchnorm", "dropout", "instancenorm") - {nn.SyncBatchNorm}


def capture_safe[ModuleType: type[nn.Module]](cls: ModuleType) -> ModuleType:
    """Class decorator: ``forward`` is pure tensor code that ignores ``.training``, so ``"auto"`` may capture it."""
    _SAFE.add(cls)
    return cls


def is_listed(root: nn.Module) -> bool:
    """Whether every module under ``root`` is of a type vouched for, so that more is known of it than a proof gives."""
    return all(type(module) in _SAFE and "forward" not in vars(module) for module in root.modules())


def is_known(module: nn.Module) -> bool:
    if type(module) in _STATELESS and type(module) not in _SAFE:
        # A list could change unseen. An embedding with ``max_norm`` rewrites its weights as it reads them.
        settings = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        return all(map(is_plain, settings.values())) and settings.get("max_norm") is None
    return type(module) in _SAFE or type(module) in _MODAL


def _is_capturable(module: nn.Module) -> bool:
    return "forward" not in vars(module) and (is_known(module) or attributes_read(module) is not None)


def capture_obstacle(root: nn.Module) -> str | None:
    """Name the first module under ``root``, itself included, that is not known to be safe to capture."""
    for module in root.modules():
        if not _is_capturable(module):
            return f'{type(module).__name__} is not known to be safe to capture (accelerate="always" captures it)'
    return None


def mode_matters(root: nn.Module) -> bool:
    """Whether train and eval mode may differ. If not, SB3's switches between them can be skipped."""
    return any(type(module) in _MODAL or not _is_capturable(module) for module in root.modules())


def has_hooks(root: nn.Module) -> bool:
    """Whether a module or a parameter has a hook, which a captured function would never call."""
    modules = list(root.modules())
    return any(
        getattr(nn.modules.module, f"_global{kind}") or any(map(attrgetter(kind), modules))
        for kind in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    ) or has_gradient_hooks(root.parameters())


def has_gradient_hooks(parameters: Iterable[Tensor]) -> bool:
    return any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters)


def overrides(instance: object, base: type, *methods: str) -> bool:
    """Whether a user has replaced one of ``base``'s methods, so that a shortcut around it would ignore them."""
    own, cls = instance.__dict__, type(instance)
    for name in methods:  # noqa: SIM110  (a generator takes twice as long, at every env step)
        if name in own or getattr(cls, name) is not getattr(base, name):
            return True
    return False
