"""Draws the windy gridworld and routes through it."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from toy_envs import WindyGrid

COLORS = {"#": "0.45", "w": "#e3eef7", "~": "#5b9bd0"}
NAMES = {"S": "start", "G": "goal +1", "w": "wind", "~": "−0.5"}


def route(choose: Callable[[int], int]) -> list[int]:
    """The cells that a choice of actions leads through from the start, without slips or gusts."""
    env, states = WindyGrid(), [WindyGrid.origin]
    while env.cells[states[-1]] not in "G~" and len(states) < env.time_limit:
        states.append(env.neighbour(states[-1], choose(states[-1])))
    return states


def draw_map(ax: Axes, routes: dict[str, list[int]]) -> None:
    ax.imshow([[to_rgb(COLORS.get(cell, "0.97")) for cell in row] for row in WindyGrid.layout])
    for state, cell in enumerate(WindyGrid.cells):
        row, column = divmod(state, WindyGrid.width)
        ax.text(column, row + 0.3, NAMES.get(cell, ""), ha="center", va="center", fontsize=9)
    for name, states in routes.items():
        rows, columns = np.divmod(states, WindyGrid.width)
        ax.plot(columns, rows, linewidth=3, label=name)
    ax.set(xticks=[], yticks=[])
    ax.legend(loc="center", bbox_to_anchor=(0.5, 0.6), framealpha=1)
