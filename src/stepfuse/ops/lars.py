"""Paddle's multi-tensor LARS operator."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from stepfuse import rules
from stepfuse.bridge import adapter_for
from stepfuse.ir.dtypes import compute_dtype
from stepfuse.kernels import kernel, run_together
from stepfuse.lang.expr import Expr, Value
from stepfuse.ops.arguments import listed, per_tensor, scalars
from stepfuse.runtime.gradients import describe_floats

# The operator's name for each of the rule's hyper-parameters.
_HYPERS = {
    "lr": "learning_rates",
    "weight_decay": "weight_decays",
    "momentum": "mu",
    "lars_coeff": "lars_coeff",
    "eps": "epsilon",
    "rescale_grad": "rescale_grad",
}


def _update(param: Expr, velocity: Expr, grad: Expr, hypers: tuple[Value, ...]) -> tuple[Expr, Expr]:
    state = SimpleNamespace(momentum_buffer=velocity)
    return rules.lars(param, grad, state, **dict(zip(_HYPERS, hypers))), state.momentum_buffer


@kernel(inplace=((0, 0), (1, 1)))
def _lars(params: Expr, velocities: Expr, grads: Expr, *, hypers: tuple[Value, ...]) -> tuple[Expr, Expr]:
    return _update(params, velocities, grads, hypers)


@kernel(inplace=((0, 0), (1, 1), (3, 2)), mixed_dtypes=True)
def _lars_with_master(
    params: Expr, velocities: Expr, grads: Expr, master_params: Expr, *, hypers: tuple[Value, ...]
) -> tuple[Expr, Expr, Expr]:
    master, velocity = _update(master_params, velocities, grads, hypers)
    return master, velocity, master


def _check_master(arrays: Mapping[str, Any], labels: Mapping[str, str]) -> None:
    dtypes = {
        name: describe_floats(adapter_for([array]), array, labels[name], write=False).dtype
        for name, array in arrays.items()
    }
    wide, either = {compute_dtype(dtypes["params"]), "float64"}, {dtypes["params"], dtypes["master_params"]}
    allowed = {"master_params": wide, "velocities": either, "grads": either}
    for name, wanted in allowed.items():
        if dtypes[name] not in wanted:
            raise TypeError(
                f"{labels[name]} has dtype {dtypes[name]}, but {labels['params']} has {dtypes['params']}. "
                f"Convert it to {' or '.join(sorted(wanted))}."
            )


def lars_momentum(
    params: Iterable[Any],
    velocities: Iterable[Any],
    learning_rates: Any,
    grads: Iterable[Any],
    weight_decays: Any,
    mu: Any,
    lars_coeff: Any,
    epsilon: Any = 0.0,
    rescale_grad: Any = 1.0,
    master_params: Iterable[Any] | None = None,
) -> None:
    """One step of LARS (You et al., 2017) on many tensors: `v = mu * v + r * (g + d * w)`; `w -= v`.

    `g = grad * rescale_grad`, `d` is the tensor's decay, and `r = lr * lars_coeff * |w| / (|g| + d * |w| +
    epsilon)`. If `d` or either norm is 0, `r = lr`.

    Args:
        params, velocities, grads: Lists of arrays. The three at one index have one shape and dtype.
        learning_rates, weight_decays: A scalar for each tensor, in a list or a vector, or one for all.
        master_params: For each parameter a float32 or float64 copy, or None. The copy is `w`, and the
            parameter receives its rounded value. The velocity and gradient may have the dtype of either.

    Example:
        >>> import numpy as np
        >>> weight, velocity = np.array([3.0, 4.0]), np.zeros(2)
        >>> lars_momentum([weight], [velocity], [1.0], [np.array([3.0, 4.0])], [1.0], mu=0.9, lars_coeff=0.5)
        >>> weight.tolist()
        [1.5, 2.0]
    """
    params = listed("params", params)
    count = len(params)
    given = {"params": params, "velocities": velocities, "grads": grads}
    given["master_params"] = [None] * count if master_params is None else master_params
    columns = {name: listed(name, column, count) for name, column in given.items()}
    rates = per_tensor("learning_rates", learning_rates, count)
    decays = per_tensor("weight_decays", weight_decays, count)
    shared = scalars(mu=mu, lars_coeff=lars_coeff, epsilon=epsilon, rescale_grad=rescale_grad)
    requests = []
    for index in range(count):
        arrays = {name: column[index] for name, column in columns.items()}
        labels = {name: f"{name}[{index}]" for name in arrays}
        for place, name in enumerate(_HYPERS.values()):
            labels[f"hypers[{place}]"] = name if name in shared else f"{name}[{index}]"
        if arrays["master_params"] is None:
            del arrays["master_params"]
        else:
            _check_master(arrays, labels)
        chosen = _lars_with_master if "master_params" in arrays else _lars
        hypers = rates[index], decays[index], *shared.values()
        requests.append(chosen._request({**arrays, "hypers": hypers}, alike=arrays, labels=labels))
    run_together(requests)
