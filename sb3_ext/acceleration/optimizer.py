"""Backward pass, gradient clipping and optimizer step, as a part of a tensor function where that is possible."""

import math
from operator import itemgetter

import torch as th
from torch import nn
from torch.optim.adam import adam

from sb3_ext.acceleration.modules import has_gradient_hooks
from sb3_ext.acceleration.staging import Staged
from sb3_ext.acceleration.tracing import is_fusing, no_autograd

_ADAM_OPTIONS = ("eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")
_adam_constants = itemgetter("betas", *_ADAM_OPTIONS)
# Adam's tensor form divides by the learning rate, so the 0 at the end of a schedule would give NaN.
_SMALLEST_LEARNING_RATE = 1e-30


class EagerStep:
    """Any optimizer, through its own ``step``."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._max_grad_norm: float | None = None

    def constants(self) -> tuple:
        """What ``minimize`` takes as fixed. When this changes, build the step anew."""
        return ()

    def prepare(self, max_grad_norm: float | None) -> None:
        """Read, on the host, what may have changed since the last step."""
        self._max_grad_norm = max_grad_norm

    def minimize(self, loss: th.Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        if self._max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
        self.optimizer.step()


class AdamStep(EagerStep):
    """torch's functional Adam on the optimizer's own state, with the learning rate as a tensor."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        super().__init__(optimizer)
        self._trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        device = self._trained[0].device
        self._scalars = Staged.zeros(2, device)
        moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if optimizer.param_groups[0]["amsgrad"] else [])]
        self._states = [
            {"step": th.zeros((), device=device), **{name: th.zeros_like(parameter) for name in moments}}
            for parameter in self._trained
        ]
        self._gradients = [th.zeros_like(parameter) for parameter in self._trained]
        self._adopt_state()

    def constants(self) -> tuple:
        groups = self.optimizer.param_groups
        return len(groups), _adam_constants(groups[0]), [parameter.requires_grad for parameter in self._parameters]

    def prepare(self, max_grad_norm: float | None) -> None:
        if self.optimizer.state.get(self._trained[0]) is not self._states[0]:
            self._adopt_state()
        learning_rate = max(float(self.optimizer.param_groups[0]["lr"]), _SMALLEST_LEARNING_RATE)
        self._scalars.set((learning_rate, math.inf if max_grad_norm is None else max_grad_norm))

    def _adopt_state(self) -> None:
        """Move the optimizer's state, which ``load_state_dict`` replaces, into the tensors that ``minimize`` uses."""
        for parameter, state, gradient in zip(self._trained, self._states, self._gradients, strict=True):
            loaded = self.optimizer.state.get(parameter, {})
            for name, tensor in state.items():
                tensor.copy_(th.as_tensor(loaded.get(name, 0)))
            self.optimizer.state[parameter] = state
            parameter.grad = gradient

    def minimize(self, loss: th.Tensor) -> None:
        found = th.autograd.grad(loss, self._trained, allow_unused=True)
        used = [index for index, gradient in enumerate(found) if gradient is not None]
        raw = [found[index] for index in used]
        group = self.optimizer.param_groups[0]
        states = [self._states[index] for index in used]
        with no_autograd():
            learning_rate, max_norm = self._scalars.tensor.unbind()
            # Inductor cannot compile the list form.
            norms = [part.norm() for part in raw] if is_fusing() else th._foreach_norm(raw)
            norm = th.linalg.vector_norm(th.stack(norms))
            scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            # Writing into ``.grad`` also gives each gradient its parameter's layout, which fused Adam assumes.
            gradients = [th.mul(found[index], scale, out=self._gradients[index]) for index in used]
            adam(
                [self._trained[index] for index in used],
                gradients,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
                [state["step"] for state in states],
                foreach=False,
                fused=not is_fusing(),
                # The one form that reads no value on the host and is allowed on a CPU.
                differentiable=is_fusing(),
                lr=learning_rate,
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                **{name: group[name] for name in _ADAM_OPTIONS},
            )


def optimizer_obstacle(optimizer: th.optim.Optimizer) -> str | None:
    """Why the optimizer's step cannot be captured, if it cannot."""
    parameters = optimizer.param_groups[0]["params"]
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW):
        return f"the optimizer is {type(optimizer).__name__}, not Adam or AdamW"
    if len(optimizer.param_groups) > 1:
        return "the optimizer has several parameter groups"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer):
        return "the optimizer has hooks"
    if has_gradient_hooks(parameters):
        return "a parameter has a gradient hook"
    if parameters[0].device.type not in ("cpu", "cuda"):
        return f"there is no fast path for {parameters[0].device.type} devices"
    return None


def optimizer_step(optimizer: th.optim.Optimizer) -> EagerStep:
    """The quickest step that does all that ``loss.backward()``, clipping and ``optimizer.step()`` would."""
    return EagerStep(optimizer) if optimizer_obstacle(optimizer) else AdamStep(optimizer)
