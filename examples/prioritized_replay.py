"""On Blind Cliffwalk (Schaul et al. 2016) one stored transition has a reward. Prioritized replay keeps finding it."""

from typing import Any

import numpy as np
from experiment import panels, plain_dqn, run_example
from matplotlib.figure import Figure
from toy_envs import BlindCliffwalk, optimal_q

LENGTHS = (4, 6, 8, 10, 12)
BATCH_SIZE = 16
MAX_UPDATES = 100_000
REPLAYS: dict[str, dict[str, Any]] = {
    "uniform": {"per_mode": "uniform"},
    # The env is deterministic, so prioritizing biases nothing and needs no importance weights.
    "prioritized": {"per_mode": "proportional", "per_alpha": 1, "per_beta": 0, "per_final_beta": 0, "per_eps": 1e-6},
}


def updates_to_learn(replay: str, length: int, seed: int) -> int:
    """The updates until the mean squared error of Q is below 0.001, from the episodes of all 2ⁿ action sequences."""
    env, gamma = BlindCliffwalk(length), 1 - 1 / length
    model = plain_dqn(env, seed, net_arch=[], gamma=gamma, learning_rate=1e-2, **REPLAYS[replay]).learn(0)
    for state, action in np.ndindex(length, 2):
        following, reward, terminated = env.move(state, action)
        transition = [np.array([part]) for part in (state, following, action, reward, terminated)]
        for _ in range(2 ** (length - 1 - state)):
            model.replay_buffer.add(*transition, [{}])

    true_q = optimal_q(env, gamma)
    for updates in range(10, MAX_UPDATES + 1, 10):
        model.train(gradient_steps=10, batch_size=BATCH_SIZE)
        model.q_net_target.load_state_dict(model.q_net.state_dict())
        if np.mean((model.q_values(np.arange(length)) - true_q) ** 2) < 1e-3:
            return updates
    raise RuntimeError(f"{replay} replay did not learn a chain of {length} in {MAX_UPDATES} updates")


def draw(seeds: range) -> Figure:
    figure, ax = panels(1)
    for replay in REPLAYS:
        updates = np.array([[updates_to_learn(replay, length, seed) for length in LENGTHS] for seed in seeds])
        median, least, most = np.quantile(updates, [0.5, 0, 1], axis=0)
        for row in zip(LENGTHS, median, least, most, strict=True):
            print(replay, "length {}: median {:.0f} updates ({:.0f} to {:.0f})".format(*row))
        ax.semilogy(LENGTHS, median, marker="o", label=replay)
        ax.fill_between(LENGTHS, least, most, alpha=0.15, linewidth=0)
    ax.set_xticks(LENGTHS, [f"{length}\n({2 ** (length + 1) - 2})" for length in LENGTHS])
    ax.set(xlabel="length of the chain (stored transitions)", ylabel="updates to learn Q")
    ax.set_title(f"Blind Cliffwalk, median and range of {len(seeds)} seeds")
    ax.legend(frameon=False, loc="upper left")
    return figure


if __name__ == "__main__":
    run_example(draw, __doc__, "prioritized_replay.png", n_seeds=7)
