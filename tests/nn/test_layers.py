import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn, tensor

from sb3_ext.nn import (
    DataEfficientCNN,
    GridCNN,
    ImpalaCNN,
    NatureConvolutions,
    NoisyLinear,
    NoisySequential,
    dueling_combination,
)
from sb3_ext.nn.impala import SpectralConv2d
from tests.envs import image_space


def test_dueling_takes_off_each_samples_own_mean_advantage():
    q = dueling_combination(tensor([[2.0], [50]]), tensor([[1.0, 2, 6], [9, -70, 3]]))
    assert q[0].tolist() == [0, 1, 5]


def test_dueling_works_atom_by_atom():
    q = dueling_combination(tensor([[[2.0, 0]]]), tensor([[[1.0, 10], [3, 30]]]))
    assert q.tolist() == [[[1, -10], [3, 10]]]


@pytest.mark.parametrize("training", [False, True])
def test_noise_is_factorised_and_independent_of_the_mode(training):
    layer = NoisyLinear(4, 1, std=0.5)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    network = NoisySequential(layer).train(training)
    # σ = 0.5 / √4; f(ε_in) = [2, -1, 0, 3] and f(ε_out) = -2.
    assert network(th.ones(1, 4), tensor([4.0, -1, 0, 9, -4])).item() == 0.25 * -2 * (2 - 1 + 0 + 3 + 1)
    assert network(th.ones(1, 4)).item() == 0


@pytest.mark.parametrize(
    ("encoder", "space", "n_features"),
    [
        (NatureConvolutions, image_space(4, 84, 84), 3136),
        (DataEfficientCNN, image_space(4, 84, 84), 576),
        (ImpalaCNN, image_space(4, 84, 84), 64 * 6 * 6),
        (ImpalaCNN, spaces.Box(0, 1, (10, 10, 4), bool), 64 * 2 * 2),
        (GridCNN, spaces.Box(0, 1, (10, 10, 4), bool), 1024),
        (GridCNN, spaces.Box(0, 1, (10, 10, 10), bool), 1024),
        (GridCNN, spaces.Box(0, 1, (3, 7, 7), np.float32), 400),
    ],
)
def test_encoders_have_their_papers_sizes(encoder, space, n_features):
    assert encoder(space)(th.zeros(2, *space.shape)).shape == (2, n_features)


def test_an_encoder_says_when_the_image_is_too_small():
    with pytest.raises(ValueError, match="too small for DataEfficientCNN"):
        DataEfficientCNN(image_space(4, 10, 10))


def test_spectral_norm_converges_to_torchs_output_and_gradient_and_acting_leaves_it_alone():
    th.manual_seed(0)
    ours, plain = SpectralConv2d(4), nn.Conv2d(4, 4, 3, padding=1)
    ours.load_state_dict(plain.state_dict(), strict=False)
    theirs = nn.utils.parametrizations.spectral_norm(plain, n_power_iterations=500)
    inputs, before = th.randn(2, 4, 5, 5), ours.left_vector.clone()
    with th.no_grad():
        ours(inputs)
    assert th.equal(ours.left_vector, before)
    for _ in range(500):
        output = ours(inputs)
    expected = theirs(inputs)
    th.testing.assert_close(output, expected)
    th.testing.assert_close(
        th.autograd.grad(output.sum(), ours.weight),
        th.autograd.grad(expected.sum(), theirs.parametrizations.weight.original),
        atol=1e-3,
        rtol=1e-3,
    )
