"""The scripts that time a first run count the right work, and stop at the right time."""

import math
from pathlib import Path

import pytest

from sb3_ext import DoubleDuelingPERDQN


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


def test_an_update_has_three_forward_passes_and_a_backward_one():
    from first_run import products_of_an_update

    model = DoubleDuelingPERDQN("MlpPolicy", "CartPole-v1", learning_starts=10, batch_size=7, device="cpu").learn(20)
    multiplications = sum(call.args[0].numel() * call.args[1].shape[1] for call in products_of_an_update(model))
    first, rest = 7 * 4 * 128, 7 * (128 * 128 + 128 * 3)
    # The observations need no gradient.
    assert multiplications == 4 * first + 5 * rest


@pytest.mark.parametrize("agent", ["per_dqn", "ppo"])
def test_a_task_is_solved_at_the_second_good_evaluation_in_a_row(agent, monkeypatch):
    import time_to_solve

    scores = iter([500, 0, 490, 500])
    monkeypatch.setattr(time_to_solve, "SHORTEST_INTERVAL", 40)
    monkeypatch.setattr(time_to_solve.Clock, "_score", lambda _: next(scores))
    result = time_to_solve.run(agent, "CartPole-v1", 0, math.inf)
    assert (result["steps"], result["solved"]) == (160, True)
