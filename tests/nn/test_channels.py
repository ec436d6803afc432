"""Which axis has the channels, and which encoder a policy gets."""

import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.qrdqn import policies as contrib
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn import policies as sb3

from sb3_ext import REINFORCE, DoubleDuelingPERDQN, PrioritizedQRDQN
from sb3_ext.nn import GridCNN
from sb3_ext.q_learning import policies as ours
from tests.envs import Noise

pytestmark = pytest.mark.filterwarnings("ignore:Treating image space as channels-last")
ALGORITHMS = [DoubleDuelingPERDQN, REINFORCE]


def grid(shape, dtype=np.float32):
    return spaces.Box(0, 255, shape, dtype)


def build(algorithm, space, policy="CnnPolicy", **policy_kwargs):
    settings = {} if algorithm is REINFORCE else {"buffer_size": 10}
    return algorithm(policy, Noise(space), policy_kwargs=policy_kwargs, seed=0, device="cpu", **settings)


def n_channels(model):
    return next(layer for layer in model.policy.modules() if isinstance(layer, th.nn.Conv2d)).in_channels


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize(
    ("shape", "expected"),
    [((12, 8, 8), 12), ((8, 8, 12), 12), ((7, 7, 3), 3), ((3, 3, 2), 2), ((6, 7, 2), 2), ((36, 36, 40), 40)],
)
def test_a_clear_shape_is_read_rightly_and_survives_a_save(algorithm, dtype, shape, expected, tmp_path):
    space = grid(shape, dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "It is unclear")
        model = build(algorithm, space)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model")
    assert n_channels(model) == n_channels(loaded) == expected
    assert loaded.action_space.contains(loaded.predict(space.sample())[0])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_encoder_moves_the_channels_and_keeps_rows_before_columns(axis):
    boards = th.rand(2, 5, 4, 6)
    moved = th.from_numpy(np.moveaxis(boards.numpy(), 1, axis + 1))
    encoder = GridCNN(grid(moved.shape[1:]), channel_axis=axis)
    th.testing.assert_close(encoder(moved), encoder.cnn(boards).flatten(1))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_unclear_shape_gets_a_message_and_can_be_settled(algorithm):
    with pytest.warns(UserWarning, match="unclear which axis.*channel_axis"):
        build(algorithm, grid((12, 6, 7)))
    assert n_channels(build(algorithm, grid((12, 6, 7)), features_extractor_kwargs={"channel_axis": 0})) == 12
    space, by_key = spaces.Dict(board=grid((6, 7, 12))), {"channel_axis": {"board": -1}}
    assert n_channels(build(algorithm, space, "MultiInputPolicy", features_extractor_kwargs=by_key)) == 12
    with pytest.raises(ValueError, match=r"channel_axis \('first'\)"):
        build(algorithm, grid((12, 6, 7)), features_extractor_kwargs={"channel_axis": "first"})


def subclasses(base):
    class Keyword(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, features_extractor_class=FlattenExtractor)

    class Default(base):
        def __init__(self, *args, features_extractor_class=FlattenExtractor, **kwargs):
            super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)

    class Method(base):
        def make_features_extractor(self):
            return FlattenExtractor(self.observation_space)

    return Keyword, Default, Method


@pytest.mark.parametrize(
    ("algorithm", "base"),
    [
        (DoubleDuelingPERDQN, sb3.CnnPolicy),
        (DoubleDuelingPERDQN, ours.CnnPolicy),
        (PrioritizedQRDQN, contrib.CnnPolicy),
    ],
)
def test_a_subclass_keeps_what_it_chose_and_gets_the_rest(algorithm, base):
    for policy in subclasses(base):
        assert type(build(algorithm, grid((7, 7, 3)), policy).policy.networks[0].features_extractor) is FlattenExtractor

    class OwnLayers(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, net_arch=[9])

    network = build(algorithm, grid((7, 7, 3)), OwnLayers).policy.networks[0]
    assert (type(network.features_extractor), network.net_arch) == (GridCNN, [9])
