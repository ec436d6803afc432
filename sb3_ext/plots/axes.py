"""What every plot draws on, and how it is labelled."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes


def new_axes() -> Axes:
    return plt.subplots(figsize=(6.4, 4), layout="constrained")[1]


def plain(label: object) -> str:
    """Matplotlib reads $...$ as maths, and leaves a label that starts with an underscore out of the legend."""
    text = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text
