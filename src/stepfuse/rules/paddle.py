"""Paddle's rules: the usual ones, after a clip that is part of the optimizer."""

from __future__ import annotations

from typing import Any

from stepfuse.lang import functions
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import minimum, norm, sqrt
from stepfuse.lang.gradients import group_grad_norm
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules import descent, layerwise, moments
from stepfuse.rules.counting import uncorrected_adam
from stepfuse.rules.steps import bias_corrections, decay, objective_grad

# None, ("value", low, high), ("norm", limit) or ("global_norm", limit).
Clip = tuple[Any, ...] | None
# Paddle keeps each beta's power as a running product. If the beta is a tensor, it starts at the default.
_POWERS = {"beta1_pow": State(0.9, scalar=True), "beta2_pow": State(0.999, scalar=True)}


def clipped(grad: Expr, clip: Clip) -> Expr:
    """The gradient after one of Paddle's clips."""
    if clip is None:
        return grad
    kind, *limits = clip
    if kind == "value":
        return functions.clip(grad, *limits)
    return grad * minimum(limits[0] / (norm(grad) if kind == "norm" else group_grad_norm()), 1.0)


@rule(state={**_POWERS, **moments.adam._state})
def adam(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value,
    betas: moments.Betas,
    epsilon: Value,
    weight_decay: Value,
    decoupled: bool,
    amsgrad: bool,
    tensor_betas: tuple[bool, bool],
    clip: Clip,
) -> Expr:
    """Adam or AdamW."""
    param, grad = decay(param, clipped(grad, clip), lr, weight_decay, decoupled, maximize=False)
    if not any(tensor_betas):
        return moments.adam(param, grad, state, lr=lr, betas=betas, eps=epsilon, amsgrad=amsgrad)
    corrections = list(bias_corrections(state, betas))
    for index, name in enumerate(_POWERS):
        if tensor_betas[index]:
            corrections[index] = 1 - getattr(state, name)
            setattr(state, name, getattr(state, name) * betas[index])
    first, root = corrections[0], sqrt(corrections[1])
    return uncorrected_adam(param, grad, state, lr * root / first, betas, epsilon * root, amsgrad)


@rule(state=descent.sgd._state, count_steps=False)
def momentum(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value,
    momentum: Value,
    weight_decay: Value,
    use_nesterov: bool,
    rescale_grad: Value,
    clip: Clip,
) -> Expr:
    """Descent with momentum. The decay is added after rescaling."""
    grad = objective_grad(param, clipped(grad, clip) * rescale_grad, weight_decay)
    return descent.sgd(param, grad, state, lr=lr, momentum=momentum, nesterov=use_nesterov)


@rule(state=layerwise.lars._state, count_steps=False)
def lars_momentum(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value,
    momentum: Value,
    lars_coeff: Value,
    lars_weight_decay: Value,
    weight_decay: Value,
    epsilon: Value,
    rescale_grad: Value,
    clip: Clip,
) -> Expr:
    """LARS. `weight_decay` is an L2 term of its own, added before rescaling."""
    return layerwise.lars(
        param,
        objective_grad(param, clipped(grad, clip), weight_decay),
        state,
        lr=lr,
        momentum=momentum,
        lars_coeff=lars_coeff,
        weight_decay=lars_weight_decay,
        eps=epsilon,
        rescale_grad=rescale_grad,
    )
