"""MindSpore's two AdaSum wrappers. Unlike its own, they combine all ranks, and take any number of them."""

from collections.abc import Iterable
from typing import Any

import torch

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compat.mindspore.base import one_for_each, step_on
from stepfuse.distributed.adasum import AdaSum
from stepfuse.runtime.gradients import describe_gradient


def _as_grad(param: torch.Tensor, given: Any, name: str) -> torch.Tensor | None:
    """A gradient in the form that `.grad` takes."""
    if given is None:
        return None
    describe_gradient(TORCH, given, TORCH.describe(param, "its parameter"), name, lazy=True, grows=False)
    parts = TORCH.sparse_parts(given, name)
    values = TORCH.describe(given if parts is None else parts[1], name, write=False).array
    values = (torch.view_as_complex(values) if param.is_complex() else values).detach().to(param.dtype)
    if parts is None:
        return values
    return torch.sparse_coo_tensor(parts[0], values, param.shape, check_invariants=False)


class _WrapCell(AdaSum):
    def __call__(self, grads: Iterable[Any]) -> None:
        """Steps on one gradient for each of the optimizer's parameters. `grads` and `.grad` are kept."""
        listed = [param for group in self.param_groups for param in group["params"]]
        params = getattr(self.optimizer, "parameters", listed)
        given = one_for_each("grads", grads, len(params))
        checked = [_as_grad(p, grad, f"grads[{index}]") for index, (p, grad) in enumerate(zip(params, given))]
        if self.mode == "grad":  # it combines them in place
            checked = [None if grad is None else grad.clone() for grad in checked]
        step_on(self, params, checked)


class AdaSumByGradWrapCell(_WrapCell):
    """Combines all ranks' gradients by AdaSum, and gives the result to the optimizer.

    It is `stepfuse.distributed.AdaSum(optimizer, mode="grad")`. `cell(grads)` steps, as does `cell.step()`.

    Example:
        >>> from stepfuse.compat.mindspore import Momentum
        >>> weight = torch.ones(2, requires_grad=True)
        >>> AdaSumByGradWrapCell(Momentum([weight], 0.25, 0.9))([torch.ones(2)])
        >>> weight.tolist()
        [0.75, 0.75]
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer, mode="grad")


class AdaSumByDeltaWeightWrapCell(_WrapCell):
    """Steps on local gradients, and sets `w = old - adasum(old - new)`. Optimizer state stays local.

    It is `stepfuse.distributed.AdaSum(optimizer, mode="delta")`. `cell(grads)` steps, as does `cell.step()`.

    Example:
        >>> from stepfuse.compat.mindspore import Momentum
        >>> weight = torch.ones(2, requires_grad=True)
        >>> AdaSumByDeltaWeightWrapCell(Momentum([weight], 0.25, 0.9))([torch.ones(2)])
        >>> weight.tolist()
        [0.75, 0.75]
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer, mode="delta")
