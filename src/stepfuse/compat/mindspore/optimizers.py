"""MindSpore's other optimizers. `params` and `learning_rate` take the forms that `Adam` describes."""

from typing import Any

from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.compat.mindspore.base import Optimizer, prepared
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import abs, maximum
from stepfuse.lang.rule import rule
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.step_keywords import KeywordsBesideLossScale, StepKeywords
from stepfuse.rules.moments import MOMENTS, bias_corrections, uncorrected_adam
from stepfuse.rules.steps import AtStep, Betas, average, shrink


@rule(state=MOMENTS, count_steps=False)
def adam_weight_decay(
    param: Expr, grad: Expr, state: Any, *, lr: Value, betas: Betas, eps: Value, weight_decay: Value
) -> Expr:
    """Adam with decoupled decay and no bias correction, as BERT was trained."""
    return uncorrected_adam(shrink(param, lr, weight_decay), grad, state, lr, betas, eps)


class AdamWeightDecay(Optimizer):
    """`mindspore.nn.AdamWeightDecay`: `w -= lr * (m / (sqrt(v) + eps) + weight_decay * w)`.

    Unlike AdamW, it has no bias correction. It never centralizes.

    Example:
        >>> import torch
        >>> optimizer = AdamWeightDecay(torch.nn.Linear(4, 2).named_parameters(), weight_decay=0.01)
    """

    _rule = adam_weight_decay

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: Any = 0.0,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


@rule(state=("exp_avg", "exp_inf"), count_steps=False)
def adamax(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    step: Value,
    lr: Value,
    betas: Betas,
    eps: Value,
    weight_decay: Value,
    centralize: bool,
) -> Expr:
    grad = prepared(param, grad, weight_decay, centralize)
    state.exp_avg = average(state.exp_avg, grad, betas[0])
    state.exp_inf = maximum(betas[1] * state.exp_inf, abs(grad))
    first, _ = bias_corrections(AtStep(state, step), betas)
    return param - lr / first * state.exp_avg / (state.exp_inf + eps)


class AdaMax(Optimizer):
    """`mindspore.nn.AdaMax`: `u = max(b2 * u, |g|)`; `w -= lr / (1 - b1**t) * m / (u + eps)`.

    torch's Adamax puts `eps` inside the maximum.

    Example:
        >>> import torch
        >>> optimizer = AdaMax(torch.nn.Linear(4, 2).named_parameters(), loss_scale=128.0)
    """

    _rule = adamax

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
        **keywords: Unpack[KeywordsBesideLossScale],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


@rule(state=rules.asgd._state, count_steps=False)
def asgd(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    step: Value,
    lr: Value,
    lambd: Value,
    alpha: Value,
    t0: Value,
    weight_decay: Value,
    centralize: bool,
) -> Expr:
    grad = prepared(param, grad, weight_decay, centralize)
    return rules.asgd(param, grad, AtStep(state, step), lr=lr, lambd=lambd, alpha=alpha, t0=t0)


class ASGD(Optimizer):
    """`mindspore.nn.ASGD`: `w = w * (1 - lambd * eta) - eta * g`; `ax += mu * (w - ax)`.

    Then `eta = lr / (1 + lambd * lr * t) ** alpha` and `mu = 1 / max(1, t - t0)`, so a changing rate acts one
    step late. The average is `optimizer.state[p]["ax"]`.

    Example:
        >>> import torch
        >>> optimizer = ASGD(torch.nn.Linear(4, 2).named_parameters(), t0=100.0)
    """

    _rule = asgd

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 0.1,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: Any = 0.0,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


@rule(state=rules.sgd._state, count_steps=False)
def momentum(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value,
    momentum: Value,
    weight_decay: Value,
    centralize: bool,
    use_nesterov: bool,
) -> Expr:
    grad = prepared(param, grad, weight_decay, centralize)
    return rules.sgd(param, grad, state, lr=lr, momentum=momentum, nesterov=use_nesterov)


class Momentum(Optimizer):
    """`mindspore.nn.Momentum`: `a = momentum * a + g`; `w -= lr * a`.

    With `use_nesterov`, `w -= lr * (g + momentum * a)`, as MindSpore documents; its own CPU kernel ignores
    the flag.

    Example:
        >>> import torch
        >>> optimizer = Momentum(torch.nn.Linear(4, 2).named_parameters(), 0.1, 0.9)
    """

    _rule = momentum

    def __init__(
        self,
        params: Any,
        learning_rate: Any,
        momentum: float,
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
        **keywords: Unpack[KeywordsBesideLossScale],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)
