"""MindSpore's Adam, under its three names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from stepfuse.compat.mindspore.arguments import flag, moment_settings
from stepfuse.compat.mindspore.rows import RowSparseOptimizer
from stepfuse.optim.core.step_keywords import KeywordsBesideLossScale
from stepfuse.rules import mindspore
from stepfuse.step.keywords import NAMES
from stepfuse.step.request import StepOptions


class Adam(RowSparseOptimizer):
    """`mindspore.nn.Adam`: `w -= lr * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + eps)`.

    The moments average `g / loss_scale + weight_decay * w`. Unlike torch's, `eps` meets the uncorrected `v`.

    Args:
        params: Parameters, `(name, parameter)` pairs, or groups. Without groups, a name that contains
            `beta` or `gamma` is exempt from decay.
        learning_rate: A number, a 0-d tensor, a rate for each step, or a schedule.
        use_locking: Concurrent steps take turns, whatever its value.
        use_nesterov: Use `b1 * m + (1 - b1) * g` in place of `m`. It is ignored with `use_amsgrad`.
        use_amsgrad: Use the running maximum of `v`.
        **kwargs: `use_lazy`, to update only the rows that a sparse gradient lists; `use_offload`, to keep
            the moments on the host; and the step keywords.

    Example:
        >>> import torch
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = Adam([("weight", weight)], learning_rate=[0.5, 0.25])
        >>> optimizer((torch.tensor([1.0, -1.0]),))
        >>> [round(value, 4) for value in weight.tolist()]
        [0.5, 1.5]
    """

    _rule = mindspore.adam

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
        use_amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        lazy, offload = (flag(name, kwargs.pop(name, False)) for name in ("use_lazy", "use_offload"))
        for name in (name for name in kwargs if name not in NAMES):
            raise KeyError(f"Adam has no keyword {name!r}. Use use_lazy, use_offload or one of {NAMES}.")
        flag("use_locking", use_locking)
        defaults = {
            **moment_settings(beta1, beta2, eps),
            "use_nesterov": flag("use_nesterov", use_nesterov),
            "use_amsgrad": flag("use_amsgrad", use_amsgrad),
        }
        modes = {"use_lazy": lazy, "use_offload": offload, "use_amsgrad": use_amsgrad}
        if sum(modes.values()) > 1:
            chosen = " and ".join(f"{name}=True" for name, value in modes.items() if value)
            raise ValueError(f"MindSpore's Adam cannot combine {chosen}. Keep one of them.")
        if lazy:
            kwargs["lazy"] = True
        if offload:
            kwargs["offload"] = kwargs.get("offload") or "cpu"
        defaults["use_offload"] = offload
        super().__init__(params, learning_rate, weight_decay, defaults, {**kwargs, "loss_scale": loss_scale})

    def _centralizes(self, group: Mapping[str, Any]) -> bool:
        return group["grad_centralization"] and not group["use_offload"]

    def _step_options(self) -> StepOptions:
        options = super()._step_options()
        if self.offload == "cpu" and all(param.is_cpu for param in self._parameters()):
            return options._replace(offload=None)  # all is on the host already, so nothing need be copied
        return options


class _AdamVariant(Adam):
    _mode: str

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
        **keywords: Unpack[KeywordsBesideLossScale],
    ) -> None:
        self._require_step_keywords(keywords)
        arguments = learning_rate, beta1, beta2, eps, use_locking, use_nesterov, weight_decay, loss_scale
        options: dict[str, Any] = {**keywords, self._mode: True}
        super().__init__(params, *arguments, **options)


class LazyAdam(_AdamVariant):
    """`Adam(use_lazy=True)`: rows that a sparse gradient does not list keep their weights and moments.

    Example:
        >>> import torch
        >>> table = torch.nn.Embedding(10, 4, sparse=True)
        >>> optimizer = LazyAdam(table.named_parameters(), learning_rate=0.01)
    """

    _mode = "use_lazy"


class AdamOffload(_AdamVariant):
    """`Adam(use_offload=True)`: the moments and the update stay on the host. It never centralizes.

    Example:
        >>> import torch
        >>> optimizer = AdamOffload(torch.nn.Linear(4, 2).named_parameters(), learning_rate=0.01)
    """

    _mode = "use_offload"
