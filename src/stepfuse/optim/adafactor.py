"""Adafactor."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.optim.core import ranges
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.ranges import Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.optim.linalg.matrices import MatrixOptimizer
from stepfuse.rules.matrices import adafactor
from stepfuse.step.request import Group

_EPSILONS: Ranges = {f"epsilon{n}": Range(complaint=f"epsilon{n} should be >= 0 but is") for n in (1, 2)}


class Adafactor(MatrixOptimizer):
    """Adafactor (Shazeer and Stern, 2018), which keeps a row and a column of state for each matrix.

    `u = g / sqrt(v)`, where `v` is the outer product of averages of `g ** 2` along the last two axes;
    `w -= max(eps[1], rms(w)) * min(lr, t ** -0.5) * u / max(1, rms(u) / d)`.
    Arguments and checkpoints are those of `torch.optim.Adafactor`, plus the step keywords.

    Example:
        >>> optimizer = Adafactor(torch.nn.Linear(4, 2).parameters(), max_grad_norm=1.0)
    """

    _rule = adafactor
    _ranges: ClassVar[Ranges] = {
        "lr": Range(complaint="Learning rate should be >= 0 but is"),
        "beta2_decay": Range(-float("inf"), 0, complaint="beta2_decay should be <= 0 but is"),
        "d": Range(1, complaint="Clipping threshold d should be >= 1 but is"),
        "weight_decay": Range(complaint="weight_decay should be >= 0 but is"),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        ranges.check({"epsilon1": eps[0] or 0.0, "epsilon2": eps[1]}, _EPSILONS)
        super().__init__(params, defaults, keywords)

    def _groups(self) -> list[Group]:
        groups = []
        for group in self.param_groups:
            (first, second), keywords = group["eps"], self._keywords_of(group)
            as_float32 = keywords.master_weights or keywords.stochastic_rounding
            whole = self._group(group, group["params"], self._hypers(group))
            # A hashed table's rows are no matrix.
            kinds = [(TORCH.table(param) is None, param.dtype) for param in whole.params]
            for (factored, dtype), part in whole.parts(kinds).items():
                # torch's default is the type's own epsilon, which in 16 bits damps all small gradients.
                if as_float32 or not dtype.is_floating_point:
                    dtype = torch.promote_types(dtype, torch.float32)
                floor = torch.finfo(dtype).eps if first is None else first
                hypers = {**whole.hypers, "eps": (floor, second), "factored": factored}
                groups.append(part._replace(hypers=hypers))
        return groups
