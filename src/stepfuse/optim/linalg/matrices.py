"""What the optimizers that work on whole matrices share."""

from typing import Any, ClassVar

from torch import Tensor

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.optim.core.base import FusedOptimizer


class MatrixOptimizer(FusedOptimizer):
    """An optimizer whose rule looks at all the rows of each matrix."""

    _torch_scalars = True
    _calls_library: ClassVar[bool] = False

    def _is_matrix(self, group: dict[str, Any], param: Tensor) -> bool:
        """Whether the rule treats the parameter as a matrix. A hashed table's rows are not one."""
        return param.ndim > 1 and TORCH.table(param) is None

    def _conflicts(self, group: dict[str, Any], matrices: list[Tensor]) -> dict[str, Any]:
        """The options that cannot apply, each with whether the group has it."""
        return {
            "lazy=True": self._keywords_of(group).lazy and matrices,
            "a hashed table": any(TORCH.table(param) is not None for param in matrices),
            "differentiable=True": self._calls_library and group.get("differentiable"),
        }

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        matrices = [param for param in group["params"] if self._is_matrix(group, param)]
        for conflict, found in self._conflicts(group, matrices).items():
            if found:
                raise ValueError(
                    f"{type(self).__name__} cannot be combined with {conflict}: it updates each matrix as a "
                    "whole. Use an element-wise optimizer, such as AdamW, there."
                )

    def _check_gradients(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        super()._check_gradients(params, grads)
        for position, (param, grad) in enumerate(zip(params, grads)):
            if grad is not None and param.is_complex():
                raise RuntimeError(
                    f"{type(self).__name__} does not support complex parameters, such as parameter "
                    f"{position}. Use AdamW for it."
                )
