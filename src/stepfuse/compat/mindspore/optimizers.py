"""MindSpore's other optimizers. `params` and `learning_rate` take the forms that `Adam` describes."""

from __future__ import annotations

from typing import Any

from typing_extensions import Unpack

from stepfuse.compat.mindspore.arguments import NON_NEGATIVE, flag, moment_settings, strict_float
from stepfuse.compat.mindspore.base import Optimizer
from stepfuse.optim.core.ranges import ANY
from stepfuse.optim.core.step_keywords import KeywordsBesideLossScale, StepKeywords
from stepfuse.rules import mindspore


class AdamWeightDecay(Optimizer):
    """`mindspore.nn.AdamWeightDecay`: `w -= lr * (m / (sqrt(v) + eps) + weight_decay * w)`.

    Unlike AdamW, it has no bias correction. It never centralizes. It takes the step keywords too.

    Example:
        >>> import torch
        >>> optimizer = AdamWeightDecay(torch.nn.Linear(4, 2).named_parameters(), weight_decay=0.01)
    """

    _rule = mindspore.adam_weight_decay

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
        super().__init__(params, learning_rate, weight_decay, moment_settings(beta1, beta2, eps), keywords)


class AdaMax(Optimizer):
    """`mindspore.nn.AdaMax`: `u = max(b2 * u, |g|)`; `w -= lr / (1 - b1**t) * m / (u + eps)`.

    torch's Adamax puts `eps` inside the maximum. It takes the step keywords too.

    Example:
        >>> import torch
        >>> optimizer = AdaMax(torch.nn.Linear(4, 2).named_parameters(), loss_scale=128.0)
    """

    _rule = mindspore.adamax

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
        super().__init__(
            params,
            learning_rate,
            weight_decay,
            moment_settings(beta1, beta2, eps),
            {**keywords, "loss_scale": loss_scale},
        )


class ASGD(Optimizer):
    """`mindspore.nn.ASGD`: `w = w * (1 - lambd * eta) - eta * g`; `ax += mu * (w - ax)`.

    Then `eta = lr / (1 + lambd * lr * t) ** alpha` and `mu = 1 / max(1, t - t0)`, so a changing rate acts one
    step late. The average is `optimizer.state[p]["ax"]`. It takes the step keywords too.

    Example:
        >>> import torch
        >>> optimizer = ASGD(torch.nn.Linear(4, 2).named_parameters(), t0=100.0)
    """

    _rule = mindspore.asgd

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
        given = {"lambd": lambd, "alpha": alpha, "t0": t0}
        defaults = {name: strict_float(name, value, ANY) for name, value in given.items()}
        super().__init__(params, learning_rate, weight_decay, defaults, keywords)


class Momentum(Optimizer):
    """`mindspore.nn.Momentum`: `a = momentum * a + g`; `w -= lr * a`.

    With `use_nesterov`, `w -= lr * (g + momentum * a)`, as MindSpore documents; its own CPU kernel ignores
    the flag. It takes the step keywords too.

    Example:
        >>> import torch
        >>> optimizer = Momentum(torch.nn.Linear(4, 2).named_parameters(), 0.1, 0.9)
    """

    _rule = mindspore.momentum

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
        defaults = {
            "momentum": strict_float("momentum", momentum, NON_NEGATIVE),
            "use_nesterov": flag("use_nesterov", use_nesterov),
        }
        super().__init__(
            params, learning_rate, weight_decay, defaults, {**keywords, "loss_scale": loss_scale}
        )
