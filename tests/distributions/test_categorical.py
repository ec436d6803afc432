import math

import pytest
import torch as th
from torch import tensor

from sb3_ext.distributions.categorical import central_range, cross_entropy, project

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


def test_central_range_drops_each_samples_tails():
    values = tensor([[-9.0, 0, 1, 9], [-8, 2, 3, 8]])
    assert central_range(values, tensor([[0.01, 0.48, 0.5, 0.01]] * 2), 0.05) == (0, 3)
