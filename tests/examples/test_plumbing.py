"""The examples' oracles against worked values, and their way from the command line to a picture."""

import importlib
import sys
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest
from experiment import run_example
from monte_carlo import relative_distance, sample_returns, wasserstein
from toy_envs import BlindCliffwalk, Corridor, DelayedReward, optimal_q


def test_wasserstein_is_the_mean_distance_that_mass_moves():
    assert wasserstein(np.array([3, 0]), np.array([1, 5])) == pytest.approx(1.5)
    assert wasserstein(np.array([1]), np.array([0, 0, 0, 4])) == pytest.approx(1.5)
    assert relative_distance(np.array([1]), np.array([0, 0, 0, 4])) == pytest.approx(0.375)


def test_optimal_q_discounts_the_reward_by_its_distance():
    np.testing.assert_allclose(optimal_q(BlindCliffwalk(3), 0.5), [[0.25, 0], [0, 0.5], [1, 0]])
    np.testing.assert_allclose(optimal_q(Corridor(3), 0.5)[[0, 9]], [[2**-10, 2**-9, 2**-10], [0.25, 1, 0.5]])


def test_sampled_returns_are_discounted():
    class Onwards:
        def predict(self, observation, deterministic):
            return np.ones(len(observation), int), None

    np.testing.assert_array_equal(sample_returns(partial(DelayedReward, 3), Onwards(), 0.5, 2, seed=0), [0.125, 0.125])


@pytest.mark.parametrize(
    ("name", "learner"),
    [
        ("overestimation", "estimated_value"),
        ("prioritized_replay", None),
        ("dueling", "mean_error"),
        ("n_step", "value_of_first_action"),
        ("noisy_exploration", "has_found_far_reward"),
        ("qrtd_gridworld", "evaluate_walker"),
        ("cvar_routes", "train"),
    ],
)
def test_each_example_writes_its_picture(name, learner, tmp_path, monkeypatch):
    example = importlib.import_module(name)
    if learner is None:
        monkeypatch.setattr(example, "LENGTHS", (2, 3))
    else:
        monkeypatch.setattr(example, learner, partial(getattr(example, learner), steps=250))
    monkeypatch.setattr(sys, "argv", [name, "--seeds", "1", "--output", str(tmp_path / "new" / "picture.png")])
    run_example(example.draw, example.__doc__, "unused.png", n_seeds=5)
    assert all(ax.lines for ax in plt.gcf().axes)
    plt.close("all")
    assert plt.imread(tmp_path / "new" / "picture.png").std() > 0
