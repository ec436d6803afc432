"""A target of n steps carries a delayed reward back n states at a time.

The price: the window also holds exploratory actions, so where those cost something, the estimate settles too low.
"""

import numpy as np
from experiment import Curve, panels, plain_dqn, run_example, spread, watch
from matplotlib.figure import Figure
from toy_envs import DelayedReward

from sb3_ext.plots import plot_learning_curves

DELAY, GAMMA = 20, 0.99
TRUE_VALUE = GAMMA**DELAY
TOLLS = {"Exploring is free": 0.0, "Exploring costs 0.1 a wrong step": 0.1}


def value_of_first_action(n_steps: int, toll: float, seed: int, steps: int = 10_000) -> Curve:
    """Q of the action that earns the reward, over training."""
    model = plain_dqn(
        DelayedReward(DELAY, toll),
        seed,
        net_arch=[],
        n_steps=n_steps,
        gamma=GAMMA,
        learning_rate=1e-2,
        target_update_interval=200,
        exploration_fraction=0.05,
        exploration_final_eps=0.2,
    )
    return watch(model, steps, lambda: model.q_values(0)[1])


def steps_to_arrive(curve: Curve) -> float:
    """When the estimate last rose above half the true value; infinite if it ends below."""
    stays_above = np.logical_and.accumulate(curve.values[::-1] > TRUE_VALUE / 2)[::-1]
    return curve.steps[stays_above].min(initial=np.inf)


def draw(seeds: range) -> Figure:
    figure, axes = panels(2)
    for ax, (title, toll) in zip(axes, TOLLS.items(), strict=True):
        runs = {f"n_steps={n}": [value_of_first_action(n, toll, seed) for seed in seeds] for n in (1, 3, 10)}
        for name, curves in runs.items():
            arrival, final = [steps_to_arrive(curve) for curve in curves], [curve.final() for curve in curves]
            print(f"toll {toll}, {name}: arrives at step {spread(arrival)}, settles at {spread(final)}")
        ax.axhline(TRUE_VALUE, color="black", linestyle="--", label="true value")
        plot_learning_curves(runs, window=1, ax=ax)
        ax.set(ylabel="Q of the first action", title=title, ylim=(-0.6, 1.3))
        ax.legend(frameon=False, loc="lower right")
    figure.suptitle(f"A reward {DELAY} steps late, mean and range of {len(seeds)} seeds")
    return figure


if __name__ == "__main__":
    run_example(draw, __doc__, "n_step.png", n_seeds=4)
