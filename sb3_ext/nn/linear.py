"""The linear layer of the Q-networks."""

from torch import nn
from torch.nn import functional as F

from sb3_ext.acceleration import capture_safe

affine = F.linear


@capture_safe
class Linear(nn.Linear):
    """``nn.Linear`` under the name by which saved Q-networks know it."""
