"""Return distributions and learning curves. Needs the ``plots`` extra.

Each function draws on ``ax``, or on a new figure, and returns the axes: ``ax.figure.savefig(path)`` writes it.
"""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError("sb3_ext.plots needs the plots extra: pip install 'sb3-ext[plots]'", name="matplotlib")

from sb3_ext.plots.learning_curves import plot_learning_curves
from sb3_ext.plots.return_distributions import plot_return_distribution

__all__ = ["plot_learning_curves", "plot_return_distribution"]
