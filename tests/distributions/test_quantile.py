import pytest
import torch as th
from sb3_contrib.common.utils import quantile_huber_loss
from torch import tensor

from sb3_ext.distributions.quantile import midpoints, pairwise_sums, quantile_loss, sorted_sums


@pytest.mark.parametrize(("kappa", "expected"), [(1, 0.5), (0, 0.875)])
def test_loss_of_worked_values(kappa, expected):
    loss = quantile_loss(tensor([[0.0, 1, 3]]), tensor([[0.5, 2]]), midpoints(3, "cpu"), kappa)
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize("n", [1, 10, 200])
def test_loss_and_gradient_match_sb3_contribs(n):
    th.manual_seed(n)
    quantiles, targets = (3 * th.randn(8, n)).requires_grad_(), 3 * th.randn(8, n + 3)
    ours, theirs = (
        quantile_loss(quantiles, targets, midpoints(n, "cpu"), 1.0).mean(),
        quantile_huber_loss(quantiles, targets),
    )
    th.testing.assert_close(ours, theirs)
    th.testing.assert_close(*(th.autograd.grad(loss, quantiles) for loss in (ours, theirs)))


@pytest.mark.parametrize("kappa", [0, 0.3, 1, 50])
@pytest.mark.parametrize(("offset", "spread"), [(0, 1), (1e4, 1), (0, 1e3), (0, 0)])
def test_the_sorted_form_equals_the_pairwise_one_at_any_scale_and_with_ties(kappa, offset, spread):
    th.manual_seed(0)
    quantiles, targets = offset + spread * th.randn(4, 70).round(decimals=1), offset + spread * th.randn(4, 90).round()
    fractions = th.rand(4, 70)
    expected = pairwise_sums(quantiles.double(), targets.double(), fractions.double(), kappa)
    th.testing.assert_close(
        sorted_sums(quantiles, targets, fractions, kappa), expected, check_dtype=False, rtol=1e-4, atol=1e-3
    )


def test_the_plain_loss_is_least_at_the_midpoint_quantiles():
    samples = th.linspace(0, 1, 2001)[None]
    quantiles = th.zeros(1, 4, requires_grad=True)
    for _ in range(100):
        (gradient,) = th.autograd.grad(quantile_loss(quantiles, samples, midpoints(4, "cpu"), 0), quantiles)
        quantiles.data -= 0.5 * gradient
    assert quantiles[0].tolist() == pytest.approx([0.125, 0.375, 0.625, 0.875], abs=1e-3)
