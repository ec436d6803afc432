import inspect

import numpy as np
import pytest
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_ext.acceleration import Structure, capture_obstacle, mode_matters
from sb3_ext.acceleration.modules import _STATELESS

SCALE = 2.0


def module_with(forward, **class_attributes):
    module = type("Users", (nn.Module,), {"forward": forward, **class_attributes})()
    module.linear, module.gain = nn.Linear(2, 2), nn.Parameter(th.ones(2))
    module.parts = nn.ModuleDict({"a": nn.Flatten(), "b": nn.Linear(2, 2)})
    module.register_buffer("offset", th.zeros(2))
    module.scale, module.sizes, module.seen, module.nested = 1.0, (-1, 2), [], ([1],)
    return module


def as_in_sb3s_docs(self, observations):
    encoded = []
    for key, extractor in self.parts.items():
        encoded.append(extractor(observations[key]))
    return th.cat(encoded, dim=1)


def counting(self, x):
    self.scale += 1
    return x


def importing(self, x):
    import random

    return x * random.random()


def closing_over(factor):
    return lambda self, x: x * factor[0]


PLAIN = [
    as_in_sb3s_docs,
    lambda self, x: x + F.relu(self.linear(x)) * self.gain,
    lambda self, x: self.linear(x.view(x.size(0), -1) / 255),
    lambda self, x: th.cat([part(x) for part in self.parts.values()], 1),
    lambda self, x: th.cat([part(x) * self.scale for part in self.parts.values()], 1),
    lambda self, x: (x - self.offset).view(self.sizes),
    lambda self, x: x @ self.linear.weight / self.linear.in_features,
]
CHANGEABLE = [
    counting,
    importing,
    closing_over([1.0]),
    th.no_grad()(lambda self, x: x),
    lambda self, x: x * SCALE,
    lambda self, x: x if self.training else -x,
    lambda self, x: x + th.randn_like(x),
    lambda self, x: x + np.random.rand(),
    lambda self, x: self.seen.append(x) or x,
    lambda self, x: print(x) or x,
    lambda self, x: x * self.gain.mul_(2),
    lambda self, x: x * self.nested[0][0],
    lambda self, x: x * self.linear.training,
    lambda self, x: x * len(self._modules),
    lambda self, x, seen=[]: seen.append(x) or x,
]


@pytest.mark.parametrize("forward", PLAIN)
def test_submodules_parameters_and_pure_operations_are_safe(forward):
    assert capture_obstacle(module_with(forward)) is None


@pytest.mark.parametrize("forward", CHANGEABLE)
def test_anything_that_could_differ_between_calls_is_not(forward):
    assert "Users" in capture_obstacle(module_with(forward))


@pytest.mark.parametrize(
    "attributes",
    [{"mean": lambda self: 1}, {"train": lambda self, mode=True: self}, {"__call__": lambda self, x: x}],
)
def test_a_method_of_the_users_own_is_not_taken_for_torchs(attributes):
    assert capture_obstacle(module_with(lambda self, x: x * self.mean(), **attributes))


@pytest.mark.parametrize("value", [[1.0], np.ones(2), th.ones(2)])
@pytest.mark.parametrize("name", ["mean", "scale"])
def test_what_could_change_in_place_is_not_taken_for_an_operation_or_for_anothers_number(name, value):
    module = module_with(lambda self, x: x * self.scale - self.linear.mean - self.linear.scale)
    assert capture_obstacle(module) is None
    setattr(module.linear, name, value)
    assert capture_obstacle(module)


@pytest.mark.parametrize("value", [2.0, property(lambda self: np.random.rand())])
def test_a_class_attribute_is_not_taken_for_the_instances(value):
    module = module_with(lambda self, x: x * self.scale)
    type(module).scale = value
    assert capture_obstacle(module)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "scale", 2.0),
        lambda module: setattr(module, "scale", 1),
        lambda module: setattr(module, "scale", th.tensor(1.0)),
        lambda module: delattr(module, "scale"),
        lambda module: setattr(module, "sizes", (2, -1)),
        lambda module: setattr(module, "offset", th.ones(2)),
        lambda module: setattr(module.linear, "_shift", 1),
        lambda module: setattr(module.norm, "eps", 0.1),
        lambda module: setattr(module, "forward", abs),
    ],
)
def test_whatever_a_proved_forward_reads_is_watched(change):
    module = module_with(lambda self, x: self.norm(x * self.scale - self.offset + self.linear._shift).view(self.sizes))
    module.linear._shift, module.norm = 0, nn.RMSNorm(2)
    assert capture_obstacle(module) is None
    structure = Structure(module)
    module.scale, module.seen = float("1"), [1]
    module.eval().offset.add_(1)
    assert not structure.has_changed()
    change(module)
    assert structure.has_changed()


@pytest.mark.parametrize(
    "layer", [nn.Embedding(3, 2), nn.RMSNorm(2), nn.PReLU(), nn.Conv3d(1, 1, 1), nn.Unflatten(1, (1, 2))], ids=str
)
def test_torchs_stateless_layers_are_safe_in_either_mode(layer):
    assert (capture_obstacle(layer), mode_matters(layer)) == (None, False)


@pytest.mark.parametrize("layer", [nn.Embedding(3, 2, max_norm=1), nn.Unflatten(1, [1, 2]), nn.GRU(2, 2)], ids=str)
def test_those_with_state_that_cannot_be_watched_are_not(layer):
    assert capture_obstacle(layer)


def test_no_layer_of_the_installed_torch_is_taken_for_stateless_though_it_reads_the_mode():
    assert not [cls for cls in _STATELESS if "self.training" in inspect.getsource(cls.forward)]


def test_submodules_are_checked_too():
    module = module_with(lambda self, x: self.linear(x))
    assert not mode_matters(module)
    module.linear = nn.Dropout()
    assert (capture_obstacle(module), mode_matters(module)) == (None, True)
    module.linear = nn.RReLU()
    assert "RReLU" in capture_obstacle(module)
