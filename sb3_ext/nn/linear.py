"""The linear layer of the Q-networks."""

from torch import nn

from sb3_ext.acceleration import capture_safe


@capture_safe
class Linear(nn.Linear):
    """``nn.Linear`` under the name by which saved Q-networks know it."""
