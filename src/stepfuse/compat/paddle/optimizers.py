"""Paddle's optimizers: the usual rules, after a clip that is part of the optimizer."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.compat.base import Named, require
from stepfuse.compat.paddle.base import Optimizer, Trait, settings
from stepfuse.compat.paddle.clip import Clip, ClipGradBase, clipped
from stepfuse.compat.paddle.lr import LRScheduler
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import sqrt
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.rules.moments import bias_corrections, uncorrected_adam
from stepfuse.rules.steps import Betas, decay, objective_grad

# Paddle keeps each beta's power as a running product. If the beta is a tensor, it starts at the default.
_POWERS = {"beta1_pow": State(0.9, scalar=True), "beta2_pow": State(0.999, scalar=True)}


def _required_name(name: str | None, argument: str) -> str:
    if name is None:
        raise ValueError(f"{argument} goes by name, but a parameter has none. Give (name, parameter) pairs.")
    return name


class Callback:
    """A caller's function, needed only when a group is added. A lambda does not stop a pickle."""

    def __init__(self, argument: str, function: Callable[[Any], Any] | None) -> None:
        require(function is None or callable(function), argument, function, "a function, or None", TypeError)
        self._argument, self._function = argument, function

    def __call__(self, value: Any) -> Any:
        if self._function is None:
            raise RuntimeError(
                f"{self._argument} could not be pickled with this optimizer, so a new group cannot be added. "
                "Use a function defined at the top of a module."
            )
        return self._function(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Callback":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self._function)
        except (pickle.PicklingError, AttributeError, TypeError):
            return Callback, (self._argument, None)
        return Callback, (self._argument, self._function)


@rule(state={**_POWERS, **rules.adam._state})
def adam(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value,
    betas: Betas,
    epsilon: Value,
    weight_decay: Value,
    decoupled: bool,
    amsgrad: bool,
    tensor_betas: tuple[bool, bool],
    clip: Clip,
) -> Expr:
    param, grad = decay(param, clipped(grad, clip), lr, weight_decay, decoupled, maximize=False)
    if not any(tensor_betas):
        return rules.adam(param, grad, state, lr=lr, betas=betas, eps=epsilon, amsgrad=amsgrad)
    corrections = list(bias_corrections(state, betas))
    for index, name in enumerate(_POWERS):
        if tensor_betas[index]:
            corrections[index] = 1 - state[name]
            state[name] = state[name] * betas[index]
    first, root = corrections[0], sqrt(corrections[1])
    return uncorrected_adam(param, grad, state, lr * root / first, betas, epsilon * root, amsgrad)


class _AdamFamily(Optimizer):
    _rule = adam
    _decoupled: bool

    def _trait(self, member: Named) -> Trait:
        return Trait(float32_state=member.param.dtype in (torch.float16, torch.bfloat16))

    def _hypers(self, group: Mapping[str, Any]) -> dict[str, Any]:
        betas = group["beta1"], group["beta2"]
        tensors = isinstance(betas[0], torch.Tensor), isinstance(betas[1], torch.Tensor)
        derived = {"betas": betas, "tensor_betas": tensors, "decoupled": self._decoupled}
        return {**super()._hypers(group), **derived}


class Adam(_AdamFamily):
    """`paddle.optimizer.Adam`: `w -= lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + epsilon)`.

    The moments average the clipped gradient plus `weight_decay * w`. The arguments are as in `AdamW`;
    `use_multi_tensor` changes nothing, since every step is one.

    Example:
        >>> import torch
        >>> optimizer = Adam(0.01, parameters=torch.nn.Linear(4, 2).parameters())
    """

    _decoupled = False

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        beta1: float | torch.Tensor = 0.9,
        beta2: float | torch.Tensor = 0.999,
        epsilon: float | torch.Tensor = 1e-8,
        parameters: Any = None,
        weight_decay: float | None = None,
        grad_clip: ClipGradBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(own_arguments(locals()), keywords)


class AdamW(_AdamFamily):
    """`paddle.optimizer.AdamW`: `w *= 1 - lr * weight_decay`, then Adam's update.

    Args:
        learning_rate: A float or a scheduler. A group's `learning_rate` multiplies it.
        beta1, beta2: Floats, or tensors that are read at every step. As in Paddle, the power of a tensor
            starts at 0.9 or 0.999 whatever the tensor holds.
        parameters: Parameters, `(name, parameter)` pairs, or groups.
        weight_decay: A number, or a tensor that is read once.
        use_lowprecision_moment: Keep a 16-bit parameter's moments in 16 bits, unless it has a master.
        lr_ratio: Gives a parameter's factor on the rate. It is called once for each.
        apply_decay_param_fun: Says whether the parameter of a name decays. It is called once for each.
        lazy_mode: Update only the rows that a sparse gradient lists.
        multi_precision: Give 16-bit parameters float32 masters.
        name: Accepted and unused.

    Example:
        >>> import torch
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = AdamW(0.5, parameters=[("weight", weight)], weight_decay=0.5)
        >>> _ = optimizer.minimize(weight.sum())
        >>> [round(value, 4) for value in weight.tolist()]
        [0.25, 0.25]
    """

    _decoupled = True
    _persistent = (*Optimizer._persistent, "_lr_ratio", "_decays", "_low_precision_moments")

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        beta1: float | torch.Tensor = 0.9,
        beta2: float | torch.Tensor = 0.999,
        epsilon: float | torch.Tensor = 1e-8,
        parameters: Any = None,
        weight_decay: float | torch.Tensor = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[torch.Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: ClipGradBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        arguments = own_arguments(locals())
        require(weight_decay is not None, "weight_decay", None, "a number, or 0.0 for no decay", TypeError)
        del arguments["lr_ratio"]  # here it is a function, and no setting
        self._lr_ratio = None if lr_ratio is None else Callback("lr_ratio", lr_ratio)
        decays = apply_decay_param_fun
        self._decays = None if decays is None else Callback("apply_decay_param_fun", decays)
        self._low_precision_moments = use_lowprecision_moment
        super().__init__(arguments, keywords)

    def _trait(self, member: Named) -> Trait:
        trait = Trait() if self._low_precision_moments else super()._trait(member)
        if self._lr_ratio is not None:
            ratio = settings({"lr_ratio": self._lr_ratio(member.param)})["lr_ratio"]
            trait = trait._replace(lr_ratio=float(ratio))
        if self._decays is not None:
            name = _required_name(member.name, "apply_decay_param_fun")
            trait = trait._replace(exempt=not self._decays(name))
        return trait


@rule(state=rules.sgd._state, count_steps=False)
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
    grad = objective_grad(param, clipped(grad, clip) * rescale_grad, weight_decay)
    return rules.sgd(param, grad, state, lr=lr, momentum=momentum, nesterov=use_nesterov)


class Momentum(Optimizer):
    """`paddle.optimizer.Momentum`: `a = momentum * a + g`; `w -= lr * a`.

    `g` is the clipped gradient times `rescale_grad`, plus `weight_decay * w`. Paddle documents `rescale_grad`
    but ignores it on a CPU. With `use_nesterov`, `w -= lr * (g + momentum * a)`.

    Example:
        >>> import torch
        >>> optimizer = Momentum(0.1, parameters=torch.nn.Linear(4, 2).parameters(), use_nesterov=True)
    """

    _rule = momentum

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        momentum: float = 0.9,
        parameters: Any = None,
        use_nesterov: bool = False,
        weight_decay: float | None = None,
        grad_clip: ClipGradBase | None = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        if learning_rate is None or momentum is None:
            raise ValueError(f"learning_rate={learning_rate} and momentum={momentum}. Give both, not None.")
        super().__init__(own_arguments(locals()), keywords)


@rule(state=rules.lars._state, count_steps=False)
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
    grad = objective_grad(param, clipped(grad, clip), weight_decay)
    trust = {"lars_coeff": lars_coeff, "weight_decay": lars_weight_decay, "eps": epsilon}
    return rules.lars(param, grad, state, lr=lr, momentum=momentum, rescale_grad=rescale_grad, **trust)


class LarsMomentum(Optimizer):
    """`paddle.incubate.optimizer.LarsMomentumOptimizer`: `a = momentum * a + r * (g + d * w)`; `w -= a`.

    `g` is the clipped gradient plus `regularization * w`, times `rescale_grad`, and `d = lars_weight_decay`.
    `r = lr * lars_coeff * |w| / (|g| + d * |w| + epsilon)`, or `lr` if `d` or either norm is 0.

    Args:
        exclude_from_weight_decay: `d` is 0 for a parameter whose name contains one of these strings.

    Example:
        >>> import torch
        >>> pairs = torch.nn.Linear(4, 2).named_parameters()
        >>> optimizer = LarsMomentum(2.0, 0.9, parameter_list=pairs, exclude_from_weight_decay=["bias"])
    """

    _rule = lars_momentum
    _exemptable = "lars_weight_decay"
    _persistent = (*Optimizer._persistent, "_excluded")

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        momentum: float,
        lars_coeff: float = 1e-3,
        lars_weight_decay: float = 5e-4,
        parameter_list: Any = None,
        regularization: float | None = None,
        grad_clip: ClipGradBase | None = None,
        name: str | None = None,
        exclude_from_weight_decay: Iterable[str] | None = None,
        epsilon: float = 0,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        arguments = {**own_arguments(locals()), "parameters": parameter_list, "weight_decay": regularization}
        given = exclude_from_weight_decay
        self._excluded = list(given or ())
        is_list = not isinstance(given, str) and all(isinstance(part, str) for part in self._excluded)
        require(is_list, "exclude_from_weight_decay", given, "a list of strings", TypeError)
        super().__init__(arguments, keywords)

    def _trait(self, member: Named) -> Trait:
        name = _required_name(member.name, "exclude_from_weight_decay") if self._excluded else ""
        return Trait(exempt=any(part in name for part in self._excluded))
