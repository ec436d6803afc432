"""How a network's outputs stand for an action's return. A new head is a file here and an entry in ``HEADS``."""

from sb3_ext.arguments import require_number
from sb3_ext.q_learning.heads.base import Head
from sb3_ext.q_learning.heads.categorical import CategoricalHead
from sb3_ext.q_learning.heads.implicit import ImplicitHead
from sb3_ext.q_learning.heads.quantile import QuantileHead
from sb3_ext.q_learning.heads.scalar import ScalarHead

HEADS: dict[str, type[Head]] = {
    "categorical": CategoricalHead,
    "quantile": QuantileHead,
    "implicit": ImplicitHead,
    "scalar": ScalarHead,
}


def check_cvar_alpha(cvar_alpha: float, head: str) -> None:
    require_number("cvar_alpha", cvar_alpha, 0, 1, above_low=True)
    if cvar_alpha < 1 and not HEADS[head].is_distributional:
        raise ValueError(f"cvar_alpha ({cvar_alpha}) needs a distributional head; head={head!r} knows only the mean")


__all__ = ["HEADS", "Head", "check_cvar_alpha"]
