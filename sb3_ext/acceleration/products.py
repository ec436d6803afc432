"""Large float32 matrix products through oneDNN, on the CPUs where that is quicker.

torch gives them to MKL, which on AMD's processors leaves AVX-512 unused and so takes twice as long.
"""

import torch as th
from torch import Tensor

# Below this many multiplications, oneDNN's fixed cost of some 20 µs outweighs the gain.
_LARGE_PRODUCT = 2**21
_THINNEST = 16
_MKL_IS_SLOW = (
    th.backends.mkl.is_available()
    and th.backends.mkldnn.is_available()
    and th.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(th.cpu, "get_capabilities")
    and "AMD" in th.cpu.get_capabilities().get("cpu_name", "")
)


def suits_onednn(inputs: Tensor, weight: Tensor, margin: int = 1) -> bool:
    """Whether ``onednn_linear`` is quicker than ``inputs @ weight.T``, which must be ``margin`` times as large."""
    return (
        _MKL_IS_SLOW
        and inputs.numel() * weight.shape[0] >= _LARGE_PRODUCT * margin
        and min(inputs.numel() // inputs.shape[-1], *weight.shape) >= _THINNEST
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == th.float32
        and bool(th.backends.mkldnn.enabled)
    )


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, without a gradient."""
    return th.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


# Inductor takes oneDNN's own operator only for constant weights, so it gets one that it does not look into.
_library = th.library.Library("sb3_ext", "FRAGMENT")
_library.define("linear(Tensor inputs, Tensor weight) -> Tensor")
_library.impl("linear", onednn_linear, "CPU")
_library.impl("linear", lambda inputs, weight: inputs.new_empty(inputs.shape[0], weight.shape[0]), "Meta")
opaque_linear = th.ops.sb3_ext.linear.default
