"""SOAP."""

import operator
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse.lang.calls import call
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import mean, sqrt
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.published import CountingOptimizer, check_counts, check_optional
from stepfuse.optim.core.ranges import COMMON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.optim.linalg.eigenbases import Axes, accumulated, eigenbases, refreshed, rotated
from stepfuse.optim.linalg.matrices import MatrixOptimizer
from stepfuse.rules.steps import Betas, average, average_square, objective_grad, shrink

_FORMATS = ("channels_first", "channels_last")


def _axes(max_precondition_dim: Any, merge_dims: bool, data_format: str) -> Axes:
    return Axes(operator.index(max_precondition_dim), merge_dims, data_format == "channels_last")


def _packed_shape(shape: Any, max_precondition_dim: int, merge_dims: bool, data_format: str) -> tuple[int]:
    return (_axes(max_precondition_dim, merge_dims, data_format).packed_size(shape),)


def _has_bases(ndim: int, precondition_1d: bool) -> bool:
    return ndim > 1 or (ndim == 1 and precondition_1d)


def _refresh(state: Any, axes: Axes) -> None:
    """Moves the bases toward the Gram matrices' eigenvectors, and the momentum with them."""
    momentum = call(rotated, state.rotated_exp_avg, state.Q, axes, True, batched=True)
    state.Q, state.exp_avg_sq = call(
        refreshed, state.GG, state.Q, state.exp_avg_sq, axes, results=2, batched=True
    )
    state.rotated_exp_avg = call(rotated, momentum, state.Q, axes, batched=True)


@rule(
    state={
        **dict.fromkeys(("rotated_exp_avg", "exp_avg_sq"), State()),
        **dict.fromkeys(("GG", "Q"), State(shape=_packed_shape)),
    },
    count_steps=False,
)
def soap(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    step: Value,
    lr: Value,
    betas: Betas,
    shampoo_beta: Value | None,
    weight_decay: Value,
    precondition_frequency: Value,
    max_precondition_dim: Value,
    merge_dims: bool,
    precondition_1d: bool,
    correct_bias: bool,
    normalize_gradient: bool,
    data_format: str,
    eps: Value,
    maximize: bool,
) -> Expr:
    """SOAP (Vyas et al., 2024). Momentum is kept in the eigenbases, which saves a quarter of the products."""
    grad, updates = objective_grad(param, grad, maximize=maximize), step - 1
    axes = _axes(max_precondition_dim, merge_dims, data_format)
    beta = betas[1] if shampoo_beta is None else shampoo_beta
    has_bases = _has_bases(param.ndim, precondition_1d)
    if has_bases and (updates == 0 or state.fresh("Q")):
        state.GG = call(accumulated, state.GG, grad, beta, axes, batched=True)
        state.Q = call(eigenbases, state.GG, grad, axes, batched=True)
        if updates > 0 and updates % precondition_frequency == 0:
            _refresh(state, axes)
    if updates == 0:
        state.rotated_exp_avg = state.exp_avg_sq = 0.0
        return param

    seen = call(rotated, grad, state.Q, axes, batched=True) if has_bases else grad
    state.rotated_exp_avg = average(state.rotated_exp_avg, seen, betas[0])
    state.exp_avg_sq = average_square(state.exp_avg_sq, seen, betas[1])
    direction = state.rotated_exp_avg / (sqrt(state.exp_avg_sq) + eps)
    if has_bases:
        direction = call(rotated, direction, state.Q, axes, True, batched=True)
        state.GG = call(accumulated, state.GG, grad, beta, axes, batched=True)
        if updates % precondition_frequency == 0:
            _refresh(state, axes)

    rate = lr * sqrt(1 - betas[1] ** updates) / (1 - betas[0] ** updates) if correct_bias else lr
    if normalize_gradient:
        rate = rate / (sqrt(mean(direction * direction)) + eps)
    return shrink(param - rate * direction, lr, weight_decay)


class SOAP(MatrixOptimizer, CountingOptimizer):
    """SOAP (Vyas et al., 2024): Adam in the eigenbases of Shampoo's preconditioners.

    The first step only finds the bases, and moves no weight. Arguments are those of pytorch-optimizer 4.1.0,
    and its checkpoints load.

    Args:
        shampoo_beta: For the averages of the gradient's Gram matrices. The default is the second beta.
        precondition_frequency: The number of steps between refreshes of the bases.
        max_precondition_dim: A longer axis gets no basis. An axis of length n costs `2 * n * n` floats.
        merge_dims: Treat neighbouring axes as one, up to that length.
        precondition_1d: Give vectors a basis too. Otherwise they get Adam.
        normalize_gradient: Scale each tensor's update to a root mean square of 1.
        data_format: With `"channels_last"`, the last of four axes goes second before they are merged.

    Example:
        >>> optimizer = SOAP(torch.nn.Linear(4, 2).parameters(), precondition_frequency=20)
    """

    _rule = soap
    _calls_library = True
    _ranges: ClassVar[Ranges] = {
        **COMMON,
        **dict.fromkeys(("precondition_frequency", "max_precondition_dim", "step"), Range()),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        weight_decay: float = 1e-2,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        correct_bias: bool = True,
        normalize_gradient: bool = False,
        data_format: str = "channels_first",
        eps: float = 1e-8,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, {**own_arguments(locals()), "step": 0}, keywords)

    def _is_matrix(self, group: dict[str, Any], param: Tensor) -> bool:
        return _has_bases(param.ndim, group["precondition_1d"])

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_optional(group, {"shampoo_beta": Range(0, 1)})
        check_counts(group, "precondition_frequency", "max_precondition_dim")
        group["max_precondition_dim"] = int(group["max_precondition_dim"])
        if group["data_format"] not in _FORMATS:
            raise ValueError(f"data_format={group['data_format']!r} is unknown. Give one of {_FORMATS}.")

    def _adapted_state(
        self, group: Mapping[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        """The package keeps lists of matrices, and its momentum in the parameter's own basis."""
        if not (isinstance(state.get("Q"), list) and {"GG", "exp_avg", "exp_avg_sq"} <= state.keys()):
            return state
        ours = {"rotated_exp_avg": state["exp_avg"], "exp_avg_sq": state["exp_avg_sq"]}
        if not self._is_matrix(dict(group), param):
            return ours
        axes = _axes(int(group["max_precondition_dim"]), group["merge_dims"], group["data_format"])
        lengths = [length for length in axes.lengths(param.shape) if 0 < length <= axes.longest]
        momentum = state["exp_avg"].to(torch.promote_types(param.dtype, torch.float32))
        for name in ("GG", "Q"):
            # Merging puts an axis of length 1 before a first axis that is too long.
            spare = axes.merged and param.ndim > 1 and param.shape[0] > axes.longest
            matrices = [matrix for matrix in state[name][int(spare) :] if len(matrix)]
            if list(map(len, matrices)) != lengths or momentum.shape != param.shape:
                raise ValueError(
                    f"The checkpoint has {name} of sizes {list(map(len, matrices))}, where shape "
                    f"{tuple(param.shape)} needs {lengths}. Load this model's own, with its data_format."
                )
            flat = [(matrix.T if name == "Q" else matrix).flatten().to(momentum) for matrix in matrices]
            ours[name] = torch.cat([momentum.new_empty(0), *flat])
        return {**ours, "rotated_exp_avg": rotated(momentum[None], ours["Q"][None], axes)[0]}
