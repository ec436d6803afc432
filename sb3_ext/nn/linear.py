"""The linear layer of the Q-networks."""

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.acceleration import capture_safe
from sb3_ext.acceleration.products import onednn_linear, suits_onednn


def affine(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``F.linear``, by the quickest library where no gradient can be asked for."""
    # The other passes go to MKL, and with several threads a change of library has a cost of its own.
    quick = th.is_inference_mode_enabled() and suits_onednn(inputs, weight, margin=th.get_num_threads() ** 2)
    return (onednn_linear if quick else F.linear)(inputs, weight, bias)


@capture_safe
class Linear(nn.Linear):
    """``nn.Linear``, whose large products in inference mode go through oneDNN on the CPUs where that is quicker."""

    def forward(self, inputs: Tensor) -> Tensor:
        return affine(inputs, self.weight, self.bias)
