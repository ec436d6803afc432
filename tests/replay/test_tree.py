import numpy as np
import pytest
import torch as th

from sb3_ext.replay.tree import SumTree


def draws(tree, value, n=4):
    return tree.draw(th.full((tree.depth, n), value)).tolist()


def test_a_huge_priority_leaves_no_trace_once_removed():
    tree = SumTree(20_000)
    tree.set(th.tensor([0, 1]), th.tensor([1e17, 1.0]))
    tree.set(th.tensor([0]), th.tensor([0.0]))
    assert tree.total() == 1
    assert set(tree.draw(th.rand(tree.depth, 1000)).tolist()) == {1}


@pytest.mark.parametrize("capacity", [1, 7, 100, 101, 12_345, 1_000_001])
def test_draws_at_both_ends_of_the_range_find_filled_slots(capacity):
    tree = SumTree(capacity)
    start, stop = capacity // 3, capacity // 2 + 1
    tree.fill(start, stop, th.tensor([0.1]))
    assert set(draws(tree, 0.0)) == {start}
    assert set(draws(tree, 1.0)) == {stop - 1}


def test_sums_stay_right_when_an_index_comes_twice():
    tree = SumTree(500)
    tree.fill(0, 500, th.ones(1))
    tree.set(th.tensor([3, 3, 400]), th.tensor([5.0, 7.0, 2.0]))
    assert tree.leaves[3] in (5, 7)
    assert tree.total() == tree.leaves.sum()


@pytest.mark.parametrize("seed", range(5))
def test_frequencies_match_a_naive_twin_after_random_writes(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.choice([30, 250, 11_000]))
    tree, twin = SumTree(capacity), np.zeros(capacity)
    for _ in range(20):
        indices = rng.choice(capacity, 5, replace=False)
        twin[indices] = rng.exponential(size=5) * (rng.random(5) < 0.8)
        tree.set(th.tensor(indices), th.tensor(twin[indices], dtype=th.float32))
    n = 50_000
    drawn = tree.draw(th.tensor(rng.random((tree.depth, n), np.float32))).numpy()
    expected = n * twin / twin.sum()
    assert np.all(np.abs(np.bincount(drawn, minlength=capacity) - expected) <= 5 * np.sqrt(expected))


def test_the_work_of_a_draw_grows_with_the_logarithm_of_the_capacity():
    for capacity in (10**2, 10**4, 10**6, 10**7):
        tree = SumTree(capacity)
        assert tree.depth * tree.fan_out <= 50 * np.log10(capacity)
