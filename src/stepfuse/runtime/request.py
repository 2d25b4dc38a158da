"""What a caller asks of one step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepfuse.lang.rule import Rule
from stepfuse.lang.storage import Storage, Treatment


class Group(NamedTuple):
    """Parameters that share a rule, its hyper-parameters and a way of being stored."""

    rule: Rule
    params: Sequence[Any]
    hypers: Mapping[str, Any]
    storage: Storage = Storage()
    ema_decay: Any = None
    lazy: bool = False
    differentiable: bool = False
    cell_dtype: str | None = None  # of per-tensor scalars; None for the type of element arithmetic
    scope: int = 0  # groups with one scope share their `group_grad_norm()`

    @property
    def layout(self) -> tuple[Any, ...]:
        """What, besides the trace, a work table for this group depends on."""
        return len(self.params), self.storage, self.lazy, self.differentiable, self.cell_dtype


class Controls(NamedTuple):
    """What applies to all groups together."""

    max_grad_norm: Any = None
    skip_nonfinite: bool = False
    loss_scale: Any = None
    found_inf: Any = None  # a gradient scaler's verdict: the step is skipped unless it is zero
    offload: bool = False
    norm_group: Any = None

    @property
    def measures(self) -> bool:
        """Whether the gradients are read once before the update."""
        return self.skip_nonfinite or self.max_grad_norm is not None

    @property
    def treatment(self) -> Treatment:
        return Treatment(
            unscale=self.loss_scale is not None,
            clip=self.max_grad_norm is not None,
            skip=self.skip_nonfinite or self.found_inf is not None,
        )
