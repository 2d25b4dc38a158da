"""MindSpore's operators, which update one tensor."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from stepfuse import rules
from stepfuse.kernels import kernel, run_together
from stepfuse.lang.expr import Expr, Value
from stepfuse.ops import integers
from stepfuse.ops.arguments import scalar, scalars


@kernel(inplace=((0, 0), (2, 1)))
def _momentum(
    weight: Expr, grad: Expr, accum: Expr, *, lr: Value, momentum: Value, nesterov: bool, grad_scale: Value
) -> tuple[Expr, Expr]:
    grad = grad * grad_scale
    state = SimpleNamespace(momentum_buffer=accum, fresh=lambda name: False)
    weight = rules.sgd(weight, grad, state, lr=lr, momentum=momentum, nesterov=nesterov)
    # The rule keeps no buffer when there is no momentum.
    return weight, state.momentum_buffer if momentum != 0 else grad


def apply_momentum(
    weight: Any,
    grad: Any,
    accum: Any,
    lr: Any,
    momentum: Any,
    use_nesterov: bool = False,
    grad_scale: Any = 1.0,
) -> Any:
    """`g = grad * grad_scale`; `accum = momentum * accum + g`; `weight -= lr * accum`. Returns `weight`.

    With `use_nesterov`, `weight -= lr * (g + momentum * accum)`. The three arrays have one shape and dtype.

    Example:
        >>> weight, accum = np.ones(2), np.ones(2)
        >>> apply_momentum(weight, np.array([1.0, 2.0]), accum, lr=0.5, momentum=0.5).tolist()
        [0.25, -0.25]
    """
    if not isinstance(use_nesterov, (bool, np.bool_)):
        raise TypeError(f"use_nesterov={use_nesterov!r} is not a flag. Give True or False.")
    arrays = {"weight": weight, "grad": grad, "accum": accum}
    numbers = scalars(lr=lr, momentum=momentum, grad_scale=grad_scale)
    run_together([_momentum._request({**arrays, **numbers, "nesterov": use_nesterov}, alike=arrays)])
    return weight


@kernel(inplace=((0, 0), (1, 1)))
def _power_sign(
    var: Expr, m: Expr, grad: Expr, *, lr: Value, logbase: Value, sign_decay: Value, beta: Value
) -> tuple[Expr, Expr]:
    state = SimpleNamespace(exp_avg=m)
    var = rules.power_sign(var, grad, state, lr=lr, logbase=logbase, sign_decay=sign_decay, beta=beta)
    return var, state.exp_avg


def apply_power_sign(var: Any, m: Any, grad: Any, lr: Any, logbase: Any, sign_decay: Any, beta: Any) -> Any:
    """`m = beta * m + (1 - beta) * grad`; `var -= lr * exp(logbase * sign_decay * sign(grad * m)) * grad`.

    This is PowerSign (Bello et al., 2017). The three arrays have one shape and dtype. Returns `var`.

    Example:
        >>> var, m = np.zeros(2), np.array([4.0, -4.0])
        >>> apply_power_sign(var, m, np.ones(2), 1.0, np.log(2), 1.0, 0.5).round(6).tolist()
        [-2.0, -0.5]
    """
    arrays = {"var": var, "m": m, "grad": grad}
    numbers = scalars(lr=lr, logbase=logbase, sign_decay=sign_decay, beta=beta)
    run_together([_power_sign._request({**arrays, **numbers}, alike=arrays)])
    return var


@kernel(inplace=((0, 0),))
def _assign_add(data: Expr, value: Expr) -> Expr:
    return data + value


def assign_add(data: Any, value: Any) -> Any:
    """`data += value`, where `value` is a scalar, or an array of the same dtype that broadcasts to `data`.

    Integers, such as a step count, are added exactly. Returns `data`.

    Example:
        >>> assign_add(np.zeros((2, 2)), np.array([1.0, 2.0])).tolist()
        [[1.0, 2.0], [1.0, 2.0]]
    """
    checked = scalar("value", value)
    if hasattr(data, "shape") and len(getattr(checked, "shape", ())) > len(data.shape):
        raise ValueError(
            f"data has shape {tuple(data.shape)} and is written in place, so it cannot broadcast to value's "
            f"{tuple(value.shape)}. Give a value with no more axes than data."
        )
    if integers.holds_integers(data):
        return integers.add_in_place(data, value)
    return _assign_add(data, checked)
