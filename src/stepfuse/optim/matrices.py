"""What the optimizers that work on whole matrices share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from stepfuse.bridge.tensors import shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.optim.base import FusedOptimizer

Kind = TypeVar("Kind")


class MatrixOptimizer(FusedOptimizer):
    """An optimizer whose rule needs each matrix whole, and in one place."""

    _torch_scalars = True

    @staticmethod
    def _runs(
        params: Sequence[Tensor], kind: Callable[[Tensor], Kind]
    ) -> Iterator[tuple[Kind, list[Tensor]]]:
        """Runs of neighbouring parameters of one kind, which keeps every parameter's position."""
        return ((key, list(run)) for key, run in itertools.groupby(params, kind))

    def _matrices(self, group: dict[str, Any]) -> list[Tensor]:
        """The parameters that the rule treats as matrices."""
        return [param for param in group["params"] if param.ndim > 1]

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        name, keywords, matrices = type(self).__name__, self._keywords_of(group), self._matrices(group)
        conflicts = {
            "lazy=True": keywords.lazy and matrices,
            "offload='cpu'": keywords.offload is not None,
            "differentiable=True": group.get("differentiable"),
            "a hashed table": any(TORCH.generations(param) is not None for param in matrices),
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
                    f"{position}. "
                    "Use AdamW for it."
                )
