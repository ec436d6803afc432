import copy
import functools

import pytest
import torch as th
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sb3_ext.acceleration import optimizer_fingerprint, optimizer_obstacle, optimizer_step
from sb3_ext.acceleration.compiled import compile_function
from sb3_ext.acceleration.optimizer import EagerStep
from sb3_ext.acceleration.recorded import Recorded


class Fit:
    """A regression, by stock torch or by our step on a path."""

    def __init__(self, path=None):
        th.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.inputs, self.parameters = th.randn(8, 3), list(self.network.parameters())
        self.optimizer = th.optim.Adam(self.parameters, lr=0.05)
        self.path, self.key, self.n_builds = path, None, 0

    def loss(self):
        return (self.network(self.inputs) - 3).square().mean()

    def minimize(self):
        self.step.minimize(loss := self.loss())
        return loss.detach()

    def train(self):
        for _ in range(3):
            if self.path is None:
                self.optimizer.zero_grad()
                self.loss().backward()
                nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 0.5)
                self.optimizer.step()
                continue
            if self.key != (key := optimizer_fingerprint(self.optimizer)):
                self.key, self.step, self.n_builds = key, optimizer_step(self.optimizer), self.n_builds + 1
                self.function = self.minimize if optimizer_obstacle(self.optimizer) else self.path(self.minimize)
            self.step.prepare(0.5)
            self.function()

    @property
    def last(self):
        return self.optimizer.state[self.parameters[-2]]


def pop_and_put_back(fit):
    kept = fit.optimizer.state.pop(fit.parameters[2])
    fit.train()
    fit.optimizer.state[fit.parameters[2]] = kept


def go_back(fit):
    saved = copy.deepcopy(fit.optimizer.state_dict())
    fit.train()
    fit.optimizer.load_state_dict(saved)


OF_STATE = {
    "moment": lambda fit: fit.last.update(exp_avg=th.ones(1, 4)),
    "moment's data": lambda fit: setattr(fit.last["exp_avg"], "data", th.ones(1, 4)),
    "moment in place": lambda fit: fit.last["exp_avg"].fill_(1),
    "swapped": lambda fit: fit.last.update(exp_avg=fit.last["exp_avg_sq"], exp_avg_sq=fit.last["exp_avg"].abs()),
    "step": lambda fit: fit.last.update(step=th.tensor(100.0)),
    "popped": lambda fit: fit.optimizer.state.pop(fit.parameters[2]),
    "emptied": lambda fit: fit.last.clear(),
    "put back": pop_and_put_back,
    "cleared": lambda fit: fit.optimizer.state.clear(),
    "loaded": go_back,
    "no gradient": lambda fit: setattr(fit.parameters[2], "grad", None),
}
OF_SETUP = {
    "shortened": lambda fit: fit.optimizer.state.pop(fit.optimizer.param_groups[0]["params"].pop()),
    "frozen": lambda fit: fit.parameters[0].requires_grad_(False),
    "betas": lambda fit: fit.optimizer.param_groups[0].update(betas=[0.1, 0.5]),
    "decay": lambda fit: fit.optimizer.param_groups[0].update(weight_decay=0.5),
    "wrapped": lambda fit: setattr(fit.optimizer, "step", lambda step=fit.optimizer.step: (step(), step())),
    "gradient hook": lambda fit: fit.parameters[1].register_hook(th.neg),
    "new optimizer": lambda fit: setattr(fit, "optimizer", th.optim.SGD(fit.parameters, lr=0.1)),
}


def assert_as_stock(change, path):
    stock, ours = Fit(), Fit(path)
    for fit in (stock, ours):
        fit.train()
        change(fit)
        fit.train()
    found, expected = (
        (
            fit.parameters,
            fit.optimizer.state_dict()["state"],
            [parameter.grad for parameter in fit.optimizer.param_groups[0]["params"] if parameter.requires_grad],
        )
        for fit in (ours, stock)
    )
    th.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    return ours


@pytest.mark.parametrize("path", [lambda function: function, Recorded], ids=["eager", "recorded"])
@pytest.mark.parametrize("change", OF_STATE | OF_SETUP)
def test_a_change_has_the_effect_that_it_has_with_stock_torch(change, path):
    assert assert_as_stock((OF_STATE | OF_SETUP)[change], path).n_builds == 1 + (change in OF_SETUP)


def test_so_has_every_change_of_state_on_the_compiled_path():
    def change_all(fit):
        for change in OF_STATE.values():
            change(fit)
            fit.train()

    assert assert_as_stock(change_all, compile_function).n_builds == 1


def test_a_loaded_state_is_not_written_to():
    giver, taker = Fit(), Fit(Recorded)
    giver.train()
    before = copy.deepcopy(giver.last)
    taker.optimizer.load_state_dict(giver.optimizer.state_dict())
    taker.train()
    th.testing.assert_close(giver.last, before)
    assert taker.last["step"] == 6


@pytest.mark.parametrize("register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
def test_a_global_hook_is_called(register):
    fit, calls = Fit(Recorded), []
    fit.train()
    with register(lambda *_: calls.append(1)):
        fit.train()
    assert len(calls) == 3
    assert optimizer_obstacle(fit.optimizer) is None


def test_a_step_that_is_wrapped_on_the_class_is_called(monkeypatch):
    fit, calls, step = Fit(Recorded), [], th.optim.Adam.step
    fit.train()
    monkeypatch.setattr(th.optim.Adam, "step", functools.wraps(step)(lambda self: calls.append(step(self))))
    fit.train()
    assert len(calls) == 3


def test_the_optimizers_own_step_clips_the_parameters_that_it_has_now():
    first, second = nn.Parameter(th.zeros(())), nn.Parameter(th.zeros(()))
    step = EagerStep(th.optim.SGD([first], lr=1))
    step.optimizer.add_param_group({"params": [second]})
    step.prepare(1.0)
    step.minimize(30 * first + 40 * second)
    assert [first.item(), second.item()] == pytest.approx([-0.6, -0.8])
