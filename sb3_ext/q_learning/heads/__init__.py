"""How a network's outputs stand for an action's return. A new head is a file here and an entry in ``HEADS``."""

from sb3_ext.q_learning.heads.base import Head
from sb3_ext.q_learning.heads.categorical import CategoricalHead
from sb3_ext.q_learning.heads.quantile import QuantileHead
from sb3_ext.q_learning.heads.scalar import ScalarHead

HEADS: dict[str, type[Head]] = {"categorical": CategoricalHead, "quantile": QuantileHead, "scalar": ScalarHead}

__all__ = ["HEADS", "Head"]
