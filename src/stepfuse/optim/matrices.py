"""What the optimizers that work on whole matrices share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from stepfuse.bridge.tensors import shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.optim.base import FusedOptimizer


class MatrixOptimizer(FusedOptimizer):
    """An optimizer whose rule needs each matrix whole, and in one place."""

    _torch_scalars = True

    def _runs(self, group: dict[str, Any]) -> Iterator[tuple[bool, list[Tensor]]]:
        """Runs of neighbours of one dtype that all are, or are not, matrices. Positions are kept."""
        runs = itertools.groupby(group["params"], lambda param: (self._is_matrix(group, param), param.dtype))
        return ((is_matrix, list(run)) for (is_matrix, _), run in runs)

    def _is_matrix(self, group: dict[str, Any], param: Tensor) -> bool:
        """Whether the rule treats the parameter as a matrix. A hashed table's rows are not one."""
        return param.ndim > 1 and TORCH.table(param) is None

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        name, keywords = type(self).__name__, self._keywords_of(group)
        matrices = [param for param in group["params"] if self._is_matrix(group, param)]
        conflicts = {
            "lazy=True": keywords.lazy and matrices,
            "offload='cpu'": keywords.offload is not None,
            "differentiable=True": group.get("differentiable"),
            "a hashed table": any(TORCH.table(param) is not None for param in matrices),
            "a sharded parameter": any(shards.describe(param, "A parameter") for param in matrices),
        }
        for conflict in (conflict for conflict, found in conflicts.items() if found):
            raise ValueError(
                f"{name} cannot be combined with {conflict}: it updates each matrix as a whole, in place and "
                "on the matrix's own device. Use an element-wise optimizer, such as AdamW, there."
            )

    def _check_gradients(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        for position, (param, grad) in enumerate(zip(params, grads)):
            if grad is not None and param.is_complex():
                raise RuntimeError(
                    f"{type(self).__name__} does not support complex parameters, such as parameter "
                    f"{position}. Use AdamW for it."
                )
