"""Learning the return distribution of somebody else's policy."""

from sb3_ext.evaluation.qrtd import QRTD

__all__ = ["QRTD"]
