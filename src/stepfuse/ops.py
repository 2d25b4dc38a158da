"""In-place operators on NumPy, torch, Paddle and MindSpore arrays.

They take float16, bfloat16, float32 and float64. A scalar is a number or a one-element array. Every argument
is checked before anything is written, and autograd does not see the update.
"""

import math
import re
from collections.abc import Iterable, Mapping, Set
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from stepfuse import rules
from stepfuse.bridge import adapter_for
from stepfuse.bridge.arrays import NUMPY
from stepfuse.bridge.foreign import as_numpy
from stepfuse.ir.dtypes import compute_dtype
from stepfuse.kernels import kernel, run_together
from stepfuse.lang.expr import Expr, Value
from stepfuse.runtime.gradients import describe_floats

__all__ = ["apply_momentum", "apply_power_sign", "assign_add", "lars_momentum"]

# As each library prints them: int32, torch.uint8, paddle.int64, Int32.
_INTEGER = re.compile(r"(?:\w+\.)?(u?int(?:8|16|32|64))")
# `lars_momentum`'s name for each of the rule's hyper-parameters.
_LARS_HYPERS = {
    "lr": "learning_rates",
    "weight_decay": "weight_decays",
    "momentum": "mu",
    "lars_coeff": "lars_coeff",
    "eps": "epsilon",
    "rescale_grad": "rescale_grad",
}


def _scalar(name: str, value: Any) -> Any:
    """The value, if it is a number or an array. The kernel checks that an array has one element."""
    if isinstance(value, Real):
        return float(value)
    if not hasattr(value, "shape"):
        raise TypeError(f"{name}={value!r} is not a number. Give a number, or an array of one element.")
    return value


def _scalars(**values: Any) -> dict[str, Any]:
    return {name: _scalar(name, value) for name, value in values.items()}


def _listed(name: str, values: Any, count: int | None = None) -> list[Any]:
    """A list with an item for each tensor."""
    is_ordered = isinstance(values, Iterable) and not isinstance(values, (str, Mapping, Set))
    if hasattr(values, "shape") or not is_ordered:
        raise TypeError(f"{name} is a {type(values).__name__}. Give a list, even for one tensor.")
    values = list(values)
    if count is not None and len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} params. Give one for each.")
    return values


def _per_tensor(name: str, values: Any, count: int) -> list[Any]:
    """A scalar for each tensor, from a list, a vector, or one scalar for all."""
    if len(getattr(values, "shape", ())) == 1 and values.shape[0] != 1:
        values = [values[index] for index in range(values.shape[0])]
    if not isinstance(values, (list, tuple)):
        return [_scalar(name, values)] * count
    return [_scalar(f"{name}[{index}]", value) for index, value in enumerate(_listed(name, values, count))]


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
    numbers = _scalars(lr=lr, momentum=momentum, grad_scale=grad_scale)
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
    numbers = _scalars(lr=lr, logbase=logbase, sign_decay=sign_decay, beta=beta)
    run_together([_power_sign._request({**arrays, **numbers}, alike=arrays)])
    return var


def _lars_update(param: Expr, velocity: Expr, grad: Expr, hypers: tuple[Value, ...]) -> tuple[Expr, Expr]:
    state = SimpleNamespace(momentum_buffer=velocity)
    return rules.lars(param, grad, state, **dict(zip(_LARS_HYPERS, hypers))), state.momentum_buffer


@kernel(inplace=((0, 0), (1, 1)))
def _lars(params: Expr, velocities: Expr, grads: Expr, *, hypers: tuple[Value, ...]) -> tuple[Expr, Expr]:
    return _lars_update(params, velocities, grads, hypers)


@kernel(inplace=((0, 0), (1, 1), (3, 2)), mixed_dtypes=True)
def _lars_with_master(
    params: Expr, velocities: Expr, grads: Expr, master_params: Expr, *, hypers: tuple[Value, ...]
) -> tuple[Expr, Expr, Expr]:
    master, velocity = _lars_update(master_params, velocities, grads, hypers)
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
    params = _listed("params", params)
    count = len(params)
    given = {"params": params, "velocities": velocities, "grads": grads}
    given["master_params"] = [None] * count if master_params is None else master_params
    columns = {name: _listed(name, column, count) for name, column in given.items()}
    rates = _per_tensor("learning_rates", learning_rates, count)
    decays = _per_tensor("weight_decays", weight_decays, count)
    shared = _scalars(mu=mu, lars_coeff=lars_coeff, epsilon=epsilon, rescale_grad=rescale_grad)
    requests = []
    for index in range(count):
        arrays = {name: column[index] for name, column in columns.items()}
        labels = {name: f"{name}[{index}]" for name in arrays}
        for place, name in enumerate(_LARS_HYPERS.values()):
            labels[f"hypers[{place}]"] = name if name in shared else f"{name}[{index}]"
        if arrays["master_params"] is None:
            del arrays["master_params"]
        else:
            _check_master(arrays, labels)
        chosen = _lars_with_master if "master_params" in arrays else _lars
        hypers = rates[index], decays[index], *shared.values()
        requests.append(chosen._request({**arrays, "hypers": hypers}, alike=arrays, labels=labels))
    run_together(requests)


def _integer_type(array: Any) -> str | None:
    found = _INTEGER.fullmatch(str(getattr(array, "dtype", "")).lower())
    return None if found is None else found[1]


def _addend(value: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    """The value as an int or an array, if it can be added exactly to data of this type and shape."""
    if _integer_type(value) and math.prod(value.shape) == 1:
        is_tensor = adapter_for([value]) is not NUMPY
        value = (value if is_tensor else as_numpy(value, "value", write=False)).item()
    if isinstance(value, Integral):
        limits = np.iinfo(dtype)
        if not limits.min <= int(value) <= limits.max:
            raise ValueError(f"value={value} does not fit in data's dtype, {dtype}. Give data a wider type.")
        return int(value)
    if _integer_type(value) != dtype:
        given = f"has dtype {value.dtype}" if hasattr(value, "dtype") else f"is {value!r}"
        raise TypeError(f"value {given}, but data has dtype {dtype}. Give an int, or an array of {dtype}.")
    if any(size not in (1, full) for size, full in zip(reversed(value.shape), reversed(shape))):
        raise ValueError(
            f"value has shape {tuple(value.shape)}, which does not broadcast to data's {shape}. Reshape it."
        )
    return value


def _add_integers(data: Any, addend: Any) -> None:
    """Kernels compute in floats, which would round, so the array library adds. It wraps on overflow."""
    adapter = adapter_for([data])
    if adapter is NUMPY:
        target: Any = as_numpy(data, "data", write=True)
        if not target.flags.writeable:
            raise ValueError("data is read-only, so it cannot be updated in place. Give a writable array.")
        strides = target.strides
    else:
        target, strides = data, data.stride()
    if 0 not in target.shape and any(size > 1 and not stride for size, stride in zip(target.shape, strides)):
        raise ValueError("data's elements overlap in memory. Make a contiguous copy of it.")
    if not isinstance(addend, int) and (adapter is NUMPY or adapter_for([addend]) is NUMPY):
        addend = adapter.xp.asarray(as_numpy(addend, "value", write=False).copy())
    target[...] = target + addend  # the sum comes first, since the addend may be a view of `data`
    adapter.mark_written([data])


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
    checked = _scalar("value", value)
    if hasattr(data, "shape") and len(getattr(checked, "shape", ())) > len(data.shape):
        raise ValueError(
            f"data has shape {tuple(data.shape)} and is written in place, so it cannot broadcast to value's "
            f"{tuple(value.shape)}. Give a value with no more axes than data."
        )
    if dtype := _integer_type(data):
        _add_integers(data, _addend(value, dtype, tuple(data.shape)))
        return data
    return _assign_add(data, checked)
