import pytest
import torch as th
from torch import tensor

from sb3_ext.distributions.discrete import Distribution


@pytest.mark.parametrize(
    ("alpha", "expected"), [(0.1, -10), (0.2, -10), (0.4, -5), (0.6, -2 / 0.6 + 0.4 / 0.6), (1, 0)]
)
def test_cvar_of_atoms_splits_the_one_at_the_level(alpha, expected):
    distribution = Distribution(tensor([-10.0, 0, 4]), tensor([0.2, 0.3, 0.5]))
    assert distribution.cvar(alpha).item() == pytest.approx(expected, abs=1e-6)


def test_cvar_of_quantiles_sorts_them_first():
    assert Distribution(tensor([[5.0, -1, 9, 1]])).cvar(0.5).item() == 0


def test_cvar_rises_with_the_level_to_the_mean():
    th.manual_seed(0)
    distribution = Distribution(th.randn(50, 7))
    levels = th.stack([distribution.cvar(alpha) for alpha in (0.01, 0.3, 0.8, 1 - 1e-7)])
    assert (levels.diff(dim=0) >= 0).all()
    th.testing.assert_close(levels[[0, -1]], th.stack([distribution.values.amin(dim=1), distribution.mean()]))
