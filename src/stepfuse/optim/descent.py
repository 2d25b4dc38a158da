"""Optimizers that keep no average of squares: descent with momentum, steps by signs, and LARS."""

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.optim.core.base import FusedOptimizer, own_arguments
from stepfuse.optim.core.ranges import ANY, COMMON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords

_ETAS = "Invalid eta values: {whole[0]}, {whole[1]}"


class SGD(FusedOptimizer):
    """Stochastic gradient descent, with optional momentum (Sutskever et al., 2013), as in `torch.optim.SGD`.

    `b = momentum * b + (1 - dampening) * g`, starting at `g`; then `w -= lr * b`, or with Nesterov
    `w -= lr * (g + momentum * b)`.

    Example:
        >>> optimizer = SGD(torch.nn.Linear(4, 2).parameters(), lr=0.1, momentum=0.9)
    """

    _rule = rules.sgd
    _ranges: ClassVar[Ranges] = {**COMMON, "dampening": ANY}
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"Nesterov momentum requires a momentum and zero dampening, but momentum={momentum} and "
                f"dampening={dampening}. Set those, or drop nesterov."
            )
        super().__init__(params, own_arguments(locals()), keywords)


class ASGD(FusedOptimizer):
    """Averaged stochastic gradient descent (Polyak and Juditsky, 1992), as in `torch.optim.ASGD`.

    `w = w * (1 - lambd * eta) - eta * g`, with `eta = lr / (1 + lambd * lr * t) ** alpha`. `state[p]["ax"]`
    averages the weights from step `t0`.

    Example:
        >>> optimizer = ASGD(torch.nn.Linear(4, 2).parameters(), t0=100)
    """

    _rule = rules.asgd
    _ranges: ClassVar[Ranges] = {**COMMON, "lambd": ANY, "alpha": ANY, "t0": ANY}
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class Rprop(FusedOptimizer):
    """Resilient backpropagation (Riedmiller and Braun, 1993), as in `torch.optim.Rprop`.

    `w -= sign(g) * s`. Each `s` starts at `lr`, grows by `etas[1]` while `g` keeps its sign, and shrinks by
    `etas[0]`, with no step, when it flips.

    Example:
        >>> optimizer = Rprop(torch.nn.Linear(4, 2).parameters(), lr=1e-3)
    """

    _rule = rules.rprop
    _ranges: ClassVar[Ranges] = {
        **COMMON,
        "etas": [Range(0, 1, "()", _ETAS), Range(1, ends="(]", complaint=_ETAS)],
        "step_sizes": [ANY, ANY],
    }
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class Lion(FusedOptimizer):
    """Lion (Chen et al., 2023).

    `w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)`; then
    `m = beta2 * m + (1 - beta2) * g`.

    Example:
        >>> optimizer = Lion(torch.nn.Linear(4, 2).parameters(), weight_decay=0.1)
    """

    _rule = rules.lion

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class PowerSign(FusedOptimizer):
    """PowerSign (Bello et al., 2017).

    `m = beta * m + (1 - beta) * g`; `w -= lr * exp(logbase * sign_decay * sign(g) * sign(m)) * g`.
    `logbase` is the natural logarithm of the paper's base.

    Example:
        >>> optimizer = PowerSign(torch.nn.Linear(4, 2).parameters(), lr=0.01)
    """

    _rule = rules.power_sign
    _ranges: ClassVar[Ranges] = {**COMMON, "logbase": ANY, "sign_decay": ANY, "beta": Range(0, 1)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        logbase: float = 1.0,
        sign_decay: float = 1.0,
        beta: float = 0.9,
        *,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class LARS(FusedOptimizer):
    """Layer-wise adaptive rate scaling (You et al., 2017), as Paddle computes it.

    `g *= rescale_grad`; `r = lr * lars_coeff * |w| / (|g| + weight_decay * |w| + eps)`;
    `b = momentum * b + r * (g + weight_decay * w)`; `w -= b`. If `weight_decay` or either norm is zero,
    `r = lr`.

    Example:
        >>> optimizer = LARS(torch.nn.Linear(4, 2).parameters(), lr=2.0)
    """

    _rule = rules.lars
    _ranges: ClassVar[Ranges] = {**COMMON, "lars_coeff": Range(), "rescale_grad": ANY}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        lars_coeff: float = 1e-3,
        weight_decay: float = 5e-4,
        eps: float = 0.0,
        rescale_grad: float = 1.0,
        *,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)
