"""DQN takes the maximum of noisy estimates, and so overestimates. Double DQN removes most of that."""

from experiment import Curve, panels, plain_dqn, run_example, spread, watch
from matplotlib.figure import Figure
from toy_envs import SlotMachines

from sb3_ext.plots import plot_learning_curves

GAMMA = 0.9
TRUE_VALUE = SlotMachines.mean_reward / (1 - GAMMA)


def estimated_value(double_q: bool, seed: int, steps: int = 60_000) -> Curve:
    """maxₐ Q over training. The two networks' errors differ only if many updates lie between two copies."""
    model = plain_dqn(
        SlotMachines(n_actions=10),
        seed,
        net_arch=[32],
        double_q=double_q,
        gamma=GAMMA,
        learning_rate=5e-3,
        learning_starts=1000,
        batch_size=16,
        train_freq=20,
        target_update_interval=1000,
    )
    return watch(model, steps, lambda: model.q_values(0).max())


def draw(seeds: range) -> Figure:
    agents = {"DQN": False, "Double DQN": True}
    runs = {name: [estimated_value(double_q, seed) for seed in seeds] for name, double_q in agents.items()}
    for name, curves in runs.items():
        print(f"{name}: estimate {spread([curve.final() for curve in curves])}, true value {TRUE_VALUE:.3g}")

    figure, ax = panels(1)
    ax.axhline(TRUE_VALUE, color="black", linestyle="--", label="true value")
    plot_learning_curves(runs, window=1, ax=ax)
    ax.set(ylabel="estimated value, max Q", title=f"Ten equal slot machines, mean and range of {len(seeds)} seeds")
    return figure


if __name__ == "__main__":
    run_example(draw, __doc__, "overestimation.png", n_seeds=5)
