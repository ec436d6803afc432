import math

import pytest
import torch as th
from torch import tensor

from sb3_ext.distributions.categorical import cross_entropy, project, sum_in_any_order

ATOMS = tensor([-1.0, 0, 1])


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [(0, 1, [0.2, 0.3, 0.5]), (0.5, 1, [0.1, 0.25, 0.65]), (0.25, 0, [0, 0.75, 0.25])],
)
def test_projection_of_worked_values(reward, discount, expected):
    projected = project(reward + discount * ATOMS[None], tensor([[0.2, 0.3, 0.5]]), ATOMS)
    assert projected[0].tolist() == pytest.approx(expected)


def test_a_target_on_the_last_atom_keeps_its_mass():
    projected = project(tensor([[500.0]]), th.ones(1, 1), th.linspace(0, 500, 31))
    assert projected.sum().item() == pytest.approx(1)
    assert projected[0, -1].item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_projection_keeps_the_mass_and_the_mean_of_the_clipped_values(seed):
    th.manual_seed(seed)
    atoms = th.linspace(-3, 7, 5 + 11 * seed)
    values, probabilities = 5 * th.randn(16, 9), th.randn(16, 9).softmax(dim=1)
    projected = project(values, probabilities, atoms)
    th.testing.assert_close(projected.sum(dim=1), th.ones(16))
    th.testing.assert_close(projected @ atoms, (values.clamp(-3, 7) * probabilities).sum(dim=1))


def test_projection_is_the_definitions_even_for_tiny_probabilities():
    th.manual_seed(0)
    atoms = th.arange(33.0)
    values, probabilities = th.randint(-40, 300, (16, 50)) / 8, (15 * th.randn(16, 50)).softmax(dim=1)
    shares = (1 - (values.clamp(0, 32).double().unsqueeze(2) - atoms).abs()).clamp(min=0)
    expected = (shares * probabilities.unsqueeze(2)).sum(dim=1)
    assert expected[expected > 0].min() < 1e-25
    th.testing.assert_close(project(values, probabilities, atoms).double(), expected, rtol=1e-6, atol=1e-37)


def test_a_million_atoms_are_projected_in_linear_memory():
    atoms = th.arange(2.0**20 + 1)
    projected = project(atoms[None] / 2, th.ones(1, len(atoms)), atoms)[0]
    assert (projected[1 : 2**19] == 2).all()
    assert not projected[2**19 + 1 :].any()


def test_a_nan_reaches_the_result_and_infinities_the_ends():
    projected = project(tensor([[math.nan, 0], [-math.inf, math.inf]]), th.full((2, 2), 0.5), ATOMS)
    assert projected[0].isnan().any()
    assert projected[1].tolist() == [0.5, 0, 0.5]


def test_the_gpus_sum_is_accurate_and_the_same_in_any_order():
    th.manual_seed(0)
    masses, bins, order = (5 * th.randn(4, 500)).softmax(dim=1), th.randint(200, (4, 500)), th.randperm(500)
    masses[2], masses[3, 0] = 0, math.nan
    totals = sum_in_any_order(masses, bins, 200)
    expected = (th.nn.functional.one_hot(bins, 200) * masses.double().unsqueeze(2)).sum(dim=1)
    th.testing.assert_close(totals.double(), expected, rtol=1e-6, atol=1e-15, equal_nan=True)
    # With ten bins, sums of floats would differ.
    few = bins % 10
    assert th.equal(sum_in_any_order(masses[:, order], few[:, order], 10)[:3], sum_in_any_order(masses, few, 10)[:3])


def test_extreme_logits_give_a_finite_loss_and_the_true_gradient():
    logits = tensor([[100.0, -100, 0]], requires_grad=True)
    loss, _ = cross_entropy(logits, tensor([[0.0, 1, 0]]))
    loss.backward()
    assert loss.item() == 200
    assert logits.grad[0].tolist() == pytest.approx([1, -1, 0])


def test_the_error_is_the_kl_divergence():
    loss, error = cross_entropy(tensor([[0.0, 0], [0, 0]]), tensor([[0.5, 0.5], [1, 0]]))
    assert loss.tolist() == pytest.approx([math.log(2)] * 2)
    assert error.tolist() == pytest.approx([0, math.log(2)], abs=1e-7)
