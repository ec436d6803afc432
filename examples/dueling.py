"""A dueling network learns a state's value from every action, which pays more as redundant actions are added.

The gain is less sure in the corridor, where the value has to come through one action that is seldom taken.
"""

import numpy as np
from experiment import panels, plain_dqn, run_example, spread, watch
from matplotlib.figure import Figure
from toy_envs import Conveyor, Corridor, optimal_q

N_ACTIONS = (5, 20, 80)
TASKS = {"conveyor": (Conveyor, 0.5), "corridor": (Corridor, 0.9)}


def mean_error(task: str, n_actions: int, dueling: bool, seed: int, steps: int = 3000) -> float:
    """The root mean squared error of Q over all states and actions, averaged over training."""
    make_env, gamma = TASKS[task]
    env = make_env(n_actions)
    true_q = optimal_q(env, gamma)
    model = plain_dqn(
        env, seed, net_arch=[64], dueling=dueling, double_q=True, gamma=gamma, train_freq=2, target_update_interval=50
    )
    states = np.arange(env.n_states)
    return watch(model, steps, lambda: np.sqrt(np.mean((model.q_values(states) - true_q) ** 2))).values.mean()


def draw(seeds: range) -> Figure:
    figure, axes = panels(2)
    for ax, task in zip(axes, TASKS, strict=True):
        for name, dueling in (("single stream", False), ("dueling", True)):
            errors = np.array([[mean_error(task, count, dueling, seed) for seed in seeds] for count in N_ACTIONS])
            print(f"{task}, {name}:", "; ".join(f"{n}: {spread(e)}" for n, e in zip(N_ACTIONS, errors, strict=True)))
            ax.semilogx(N_ACTIONS, errors.mean(axis=1), marker="o", label=name)
            ax.fill_between(N_ACTIONS, errors.min(axis=1), errors.max(axis=1), alpha=0.15, linewidth=0)
        ax.set_xticks(N_ACTIONS, map(str, N_ACTIONS))
        ax.minorticks_off()
        ax.set(xlabel="actions", ylabel="RMS error of Q, mean over training", ylim=(0, None))
        ax.set_title(f"{task.capitalize()}, mean and range of {len(seeds)} seeds")
        ax.legend(frameon=False, loc="upper left")
    return figure


if __name__ == "__main__":
    run_example(draw, __doc__, "dueling.png", n_seeds=4)
