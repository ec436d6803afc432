import numpy as np
import pytest
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_ext.acceleration import capture_obstacle, mode_matters

SCALE = 2.0


def module_with(forward, **class_attributes):
    module = type("Users", (nn.Module,), {"forward": forward, **class_attributes})()
    module.linear, module.gain = nn.Linear(2, 2), nn.Parameter(th.ones(2))
    module.parts = nn.ModuleDict({"a": nn.Flatten(), "b": nn.Linear(2, 2)})
    module.register_buffer("offset", th.zeros(2))
    module.scale, module.seen = 1.0, []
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
]
CHANGEABLE = [
    counting,
    importing,
    closing_over([1.0]),
    th.no_grad()(lambda self, x: x),
    lambda self, x: x * self.scale,
    lambda self, x: x * SCALE,
    lambda self, x: x - self.offset,
    lambda self, x: x if self.training else -x,
    lambda self, x: x + th.randn_like(x),
    lambda self, x: x + np.random.rand(),
    lambda self, x: self.seen.append(x) or x,
    lambda self, x: print(x) or x,
    lambda self, x: x * self.gain.mul_(2),
    lambda self, x: th.cat([part(x) * self.scale for part in self.parts.values()], 1),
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


def test_a_buffer_with_the_name_of_an_operation_is_not_taken_for_it():
    module = module_with(lambda self, x: x - self.mean)
    module.register_buffer("mean", th.zeros(2))
    assert capture_obstacle(module)


def test_submodules_are_checked_too():
    module = module_with(lambda self, x: self.linear(x))
    assert not mode_matters(module)
    module.linear = nn.Dropout()
    assert (capture_obstacle(module), mode_matters(module)) == (None, True)
    module.linear = nn.RReLU()
    assert "RReLU" in capture_obstacle(module)
