"""MindSpore's Adam on row-sparse gradients, where each listed row brings its own decay."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compat.mindspore.base import Given, Optimizer
from stepfuse.kernels import Kernel
from stepfuse.rules import mindspore
from stepfuse.runtime.gradients import describe_gradient
from stepfuse.step.request import Group
from stepfuse.step.tables import HashedTable

_prepared_rows = Kernel(mindspore.listed_rows, inplace=(), mixed_dtypes=True)
_ALREADY_PREPARED = {"weight_decay": 0.0, "centralize": False}


def _is_sparse(grad: Any) -> bool:
    if isinstance(grad, torch.Tensor):
        return grad.layout is not torch.strided
    return isinstance(grad, (tuple, Mapping))


class RowSparseOptimizer(Optimizer):
    """Prepares a sparse gradient before its repeated rows are merged, which is too early for a rule."""

    def _restart(self) -> None:
        super()._restart()
        self._prepared: set[int] = set()

    def _groups(self) -> list[Group]:
        whole = super()._groups()
        if not self._prepared:
            return whole
        return [
            group._replace(params=list(run), hypers={**group.hypers, **(_ALREADY_PREPARED if done else {})})
            for group in whole
            for done, run in groupby(group.params, lambda param: id(param) in self._prepared)
        ]

    def _apply(self, given: Given | None) -> None:
        scaled, groups = self._keywords.scale is not None, self.param_groups
        if not (scaled or any(group["weight_decay"] or group["grad_centralization"] for group in groups)):
            return super()._apply(given)
        params = self._parameters()
        grads = [param.grad for param in params] if given is None else [given[id(p)][1] for p in params]
        if not any(map(_is_sparse, grads)):
            return super()._apply(given)
        pairs = dict(given or {id(param): (param, grad) for param, grad in zip(params, grads)})
        try:
            for group in self._groups():
                decay, centralize = group.hypers["weight_decay"], group.hypers["centralize"]
                for param in group.params:
                    (weight, grad), table = pairs[id(param)], TORCH.table(param)
                    if _is_sparse(grad) and (decay or centralize or (table is not None and scaled)):
                        pairs[id(param)] = weight, self._prepare(weight, grad, decay, centralize, table)
                        self._prepared.add(id(param))
            return super()._apply(pairs)
        finally:
            self._prepared.clear()

    @torch.no_grad()
    def _prepare(
        self, weight: torch.Tensor, grad: Any, decay: float, centralize: bool, table: HashedTable | None
    ) -> Any:
        """The gradient that gives MindSpore's, once the step has divided it by the loss scale."""
        if self.max_grad_norm is not None:
            raise ValueError(
                f"max_grad_norm={self.max_grad_norm} cannot apply to a sparse gradient that MindSpore "
                "changes first, by decay, centralization or a table's loss scale. Give that parameter a "
                "group without them, or clip before the step."
            )
        name, hashed = "a sparse gradient", table is not None
        if table is not None:
            table.before_step({})  # the rows are read below, ahead of the step itself
            grad = table.by_slots(grad, name)
        parts = TORCH.sparse_parts(grad, name)
        if parts is None:
            raise TypeError(f"A gradient is a {type(grad).__name__}. Give a tensor, or (indices, values).")
        # Only for its checks, which must come before the indices are used.
        describe_gradient(TORCH, grad, TORCH.describe(weight, "its parameter"), name, True, hashed)
        indices, values = parts[0], TORCH.describe(parts[1], name, write=False).array
        if centralize and len(indices) != 1:
            raise ValueError(
                f"A sparse gradient has {len(indices)} index dimensions, but grad_centralization needs whole "
                "rows. Use to_sparse(1), or a dense gradient."
            )
        # 16 bits could overflow on a scaled decay, or lose it beside the gradient.
        rows = weight[tuple(indices)].to(torch.promote_types(weight.dtype, torch.float32))
        options = {"weight_decay": decay, "centralize": centralize, "loss_scale": self.loss_scale}
        values = _prepared_rows(rows, values, **options, table=hashed)
        return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)
