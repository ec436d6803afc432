"""Scores ∇θ log π of single steps and of whole episodes, and their norms."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_ext.acceleration import has_hooks, is_listed

#: From a range of steps to their (steps,) terms, such as log π(aₜ|sₜ). A term depends on its own step only.
Terms = Callable[[slice], th.Tensor]

# One batched backward pass over n steps costs n² steps' work, which pays only while call overhead dominates.
_MAX_BATCHED_STEPS = 64
_MAX_BATCHED_GRADIENT_SIZE = 2**18


def actor_parameters(policy: ActorCriticPolicy) -> dict[str, nn.Parameter]:
    """θ: the trainable parameters that are not the baseline's alone."""
    # A shared extractor is listed under its first name, ``features_extractor``.
    critic = ("value_net.", "mlp_extractor.value_net.", "vf_features_extractor.")
    return {name: p for name, p in policy.named_parameters() if p.requires_grad and not name.startswith(critic)}


def _pack(lengths: np.ndarray, first_step: int, max_steps: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Split consecutive groups into runs of at most ``max_steps`` steps; a longer group comes alone."""
    bounds = first_step + np.concatenate([[0], np.cumsum(lengths)])
    first = 0
    while first < len(lengths):
        last = max(int(np.searchsorted(bounds, bounds[first] + max_steps, side="right")) - 1, first + 1)
        yield slice(int(bounds[first]), int(bounds[last])), lengths[first:last]
        first = last


def _flat_gradients(terms: th.Tensor, parameters: list[nn.Parameter], lengths: np.ndarray) -> th.Tensor:
    """(groups, Σ sizes): the gradient of each group's sum of terms."""
    n = len(lengths)
    if n == 1:
        parts = th.autograd.grad(terms.sum(), parameters, allow_unused=True)
    else:
        members = th.as_tensor(np.repeat(np.eye(n, dtype=np.float32), lengths, axis=1), device=terms.device)
        parts = th.autograd.grad(terms, parameters, members, allow_unused=True, is_grads_batched=True)
    pairs = zip(parts, parameters, strict=True)
    return th.cat([p.new_zeros(n, p.numel()) if part is None else part.reshape(n, -1) for part, p in pairs], dim=1)


def group_gradients(
    terms: Terms, parameters: list[nn.Parameter], lengths: np.ndarray, max_steps: int, first_step: int = 0
) -> Iterator[th.Tensor]:
    """∇ Σₜ termₜ for each group of consecutive steps, for any network, a few (groups, Σ sizes) rows at a time.

    :param lengths: (groups,), the number of steps in each
    :param max_steps: the most steps that may go through the network at once
    """
    size = sum(parameter.numel() for parameter in parameters)
    together = min(_MAX_BATCHED_GRADIENT_SIZE // size, _MAX_BATCHED_STEPS, max_steps)
    for steps, packed in _pack(lengths, first_step, together):
        pieces = (
            slice(start, min(start + max_steps, steps.stop)) for start in range(steps.start, steps.stop, max_steps)
        )
        gradients = _flat_gradients(terms(next(pieces)), parameters, packed)
        for piece in pieces:
            gradients = gradients + _flat_gradients(terms(piece), parameters, packed)
        yield gradients


def linear_layer_norms(inputs: th.Tensor, output_gradients: th.Tensor, has_bias: bool) -> th.Tensor:
    """‖Σₜ gₜ xₜᵀ‖² + ‖Σₜ gₜ‖²: the squared norm of each group's gradient for a layer y = W x + b.

    For short groups the first term is Σₜᵤ (gₜ·gᵤ)(xₜ·xᵤ), which never forms the gradient (Goodfellow 2015).

    :param inputs: (groups, steps, in), x
    :param output_gradients: (groups, steps, out), g, zero where a group is padded
    """
    x, g = inputs, output_gradients
    if x.shape[1] ** 2 <= x.shape[2] * g.shape[2]:
        norms = ((x @ x.mT) * (g @ g.mT)).sum(dim=(1, 2))
    else:
        norms = (g.mT @ x).square().sum(dim=(1, 2))
    return norms + g.sum(dim=1).square().sum(dim=1) if has_bias else norms


def _plain_linear_layers(policy: ActorCriticPolicy) -> list[nn.Linear]:
    """The trainable linear layers whose weights are known to be used by their own ``forward`` only."""
    parts = (policy.pi_features_extractor, policy.mlp_extractor, policy.action_net)
    owners = [id(parameter) for part in parts for _, parameter in part.named_parameters(remove_duplicate=False)]
    theta = {id(parameter) for parameter in actor_parameters(policy).values()}
    return [
        layer
        for part in parts
        if is_listed(part) and not has_hooks(part)
        for layer in part.modules()
        if type(layer) is nn.Linear and all(id(p) in theta and owners.count(id(p)) == 1 for p in layer.parameters())
    ]


def _norms_of_linear_layers(layers: list[nn.Linear], terms: Terms, steps: slice, lengths: np.ndarray) -> np.ndarray:
    """(groups,): the layers' share of each squared norm, from one forward and one backward pass."""
    calls: dict[nn.Module, list[tuple[th.Tensor, th.Tensor]]] = defaultdict(list)

    def record(layer: nn.Module, inputs: tuple[th.Tensor, ...], output: th.Tensor) -> th.Tensor:
        calls[layer].append((inputs[0].detach(), output))
        # An in-place activation must not overwrite what was recorded.
        return output.clone()

    hooks = [layer.register_forward_hook(record) for layer in layers]
    try:
        total = terms(steps).sum()
    finally:
        for hook in hooks:
            hook.remove()
    outputs = [output for records in calls.values() for _, output in records]
    gradients = iter(th.autograd.grad(total, outputs, materialize_grads=True) if outputs else ())

    # Groups are padded to a power of two, so that a few batched products cover any mix of lengths.
    starts = np.cumsum(lengths) - lengths
    widths = 2 ** np.ceil(np.log2(lengths)).astype(int)
    norms = np.zeros(len(lengths))
    n_steps = steps.stop - steps.start
    for layer, records in calls.items():
        # (steps, uses, features): a layer may be applied several times in a step, as θ is to each action.
        x = th.cat([inputs.reshape(n_steps, -1, inputs.shape[-1]) for inputs, _ in records], dim=1)
        g = th.cat([next(gradients).reshape(n_steps, -1, output.shape[-1]) for _, output in records], dim=1)
        g = th.cat([g, th.zeros_like(g[:1])])
        for width in np.unique(widths):
            groups, offsets = np.flatnonzero(widths == width), np.arange(width)
            padded = np.where(offsets < lengths[groups, None], starts[groups, None] + offsets, n_steps)
            rows = th.as_tensor(padded, device=x.device)
            padded_x, padded_g = x[rows.clamp(max=n_steps - 1)].flatten(1, 2), g[rows].flatten(1, 2)
            norms[groups] += linear_layer_norms(padded_x, padded_g, layer.bias is not None).cpu().numpy()
    return norms


def squared_gradient_norms(policy: ActorCriticPolicy, terms: Terms, lengths: np.ndarray, max_steps: int) -> np.ndarray:
    """‖∇θ Σₜ termₜ‖² for each group of consecutive steps. The gradients are never all in memory.

    :param lengths: (groups,), the number of steps in each
    :param max_steps: the most steps that may go through the network at once
    """
    theta = list(actor_parameters(policy).values())
    layers = _plain_linear_layers(policy)
    covered = {id(parameter) for layer in layers for parameter in layer.parameters()}
    results = []
    for steps, packed in _pack(lengths, 0, max_steps):
        norms, others = np.zeros(len(packed)), theta
        if layers and steps.stop - steps.start <= max_steps:
            norms += _norms_of_linear_layers(layers, terms, steps, packed)
            others = [parameter for parameter in theta if id(parameter) not in covered]
        if others:
            gradients = group_gradients(terms, others, packed, max_steps, steps.start)
            norms += th.cat([rows.square().sum(dim=1) for rows in gradients]).cpu().numpy()
        results.append(norms)
    # Rounding can take a sum of products of either sign just below zero.
    return np.concatenate(results).clip(min=0.0)
