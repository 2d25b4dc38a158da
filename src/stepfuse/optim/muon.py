"""Muon, alone and with AdamW for the parameters that are not matrices."""

import functools
import warnings
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.calls import call
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import maximum, sqrt
from stepfuse.lang.rule import rule
from stepfuse.optim.core import ranges
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.ranges import ANY, COMMON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.optim.linalg.matrices import MatrixOptimizer
from stepfuse.optim.linalg.newton_schulz import orthogonalized
from stepfuse.rules.steps import shrink, toward
from stepfuse.step.request import Group

_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_SCALINGS = (None, "original", "match_rms_adamw", "spectral_unclamped")
_ITERATION: Ranges = {
    "ns_coefficients": [ANY, ANY, ANY],
    "ns_steps": Range(0, 100, "[)", "Number of steps must be less than 100, but ns_steps is"),
}


@rule(state=("momentum_buffer",), count_steps=False)
def muon(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value,
    weight_decay: Value,
    momentum: Value,
    nesterov: bool,
    ns_coefficients: tuple[Value, Value, Value],
    eps: Value,
    ns_steps: Value,
    adjust_lr_fn: str | None,
) -> Expr:
    """Muon (Jordan et al., 2024), with the rate scaled by shape as there or as in Liu et al. (2025)."""
    update = state.momentum_buffer = toward(state.momentum_buffer, grad, 1 - momentum)
    if nesterov:
        update = toward(update, grad, 1 - momentum)
    direction = call(orthogonalized, update, *ns_coefficients, ns_steps, eps, batched=True, dtype="bfloat16")
    rows, columns = param.shape[0], param.size / param.shape[0]
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * sqrt(maximum(rows, columns))
    elif adjust_lr_fn == "spectral_unclamped":
        scale = sqrt(rows / columns)
    else:
        scale = sqrt(maximum(1, rows / columns))
    return shrink(param, lr, weight_decay) - lr * scale * direction


def _check_iteration(group: dict[str, Any]) -> None:
    ranges.check(group, _ITERATION)
    if group["adjust_lr_fn"] not in _SCALINGS:
        raise ValueError(
            f"Adjust learning rate function {group['adjust_lr_fn']} is not supported. "
            f"Give adjust_lr_fn one of {_SCALINGS}."
        )


class Muon(MatrixOptimizer):
    """Muon (Jordan et al., 2024), as in `torch.optim.Muon`: momentum, orthogonalized in bfloat16.

    `m = momentum * m + (1 - momentum) * g`; `w = w * (1 - lr * weight_decay) - lr * scale * orthogonal(m)`,
    where `orthogonal` is a Newton-Schulz iteration.

    Example:
        >>> optimizer = Muon([torch.nn.Linear(4, 2).weight], lr=0.02)
    """

    _rule = muon
    _calls_library = True
    _ranges: ClassVar[Ranges] = {
        "lr": Range(complaint="Learning rate should be >= 0 but is"),
        "momentum": Range(complaint="momentum should be >= 0 but is"),
        "weight_decay": Range(complaint="weight decay should be >= 0 but is"),
        "eps": ANY,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = _COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    def _is_matrix(self, group: dict[str, Any], param: Tensor) -> bool:
        return True

    def _check_group(self, group: dict[str, Any]) -> None:
        _check_iteration(group)
        for param in group["params"]:
            if param.ndim != 2:
                raise ValueError(
                    f"Muon only supports 2D parameters, but one has shape {tuple(param.shape)}. "
                    "Use MuonAdamW, which gives the others to AdamW."
                )
        super()._check_group(group)


class MuonAdamW(MatrixOptimizer):
    """Muon on the matrices and AdamW on the rest, as one optimizer with one global clip.

    The default scaling matches the size of Muon's steps to AdamW's (Liu et al., 2025), so one rate and one
    decay serve both. Embeddings and the output layer usually train better with AdamW: `muon_groups(model)`
    puts them in a group with `"use_muon": False`. In a group with `"flatten_filters": True`, a parameter with
    more than two axes is a matrix too, with a row for each index of the first.

    Args:
        momentum, nesterov, ns_coefficients, ns_steps, adjust_lr_fn: Muon's. `ns_eps` is its `eps`.
        betas, eps: AdamW's.

    Example:
        >>> optimizer = MuonAdamW(torch.nn.Linear(4, 2).parameters(), lr=3e-4, max_grad_norm=1.0)
    """

    _rule = muon
    _calls_library = True
    _ranges: ClassVar[Ranges] = {**COMMON, "ns_eps": ANY}
    _warned = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = _COEFFICIENTS,
        ns_eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        use_muon: bool = True,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    def _is_matrix(self, group: dict[str, Any], param: Tensor) -> bool:
        has_shape = param.ndim == 2 or (param.ndim > 2 and bool(group.get("flatten_filters")))
        return has_shape and bool(group["use_muon"]) and TORCH.table(param) is None

    def _check_group(self, group: dict[str, Any]) -> None:
        _check_iteration(group)
        super()._check_group(group)

    def _check_params(self) -> None:
        super()._check_params()
        has_matrix = any(self._is_matrix(group, p) for group in self.param_groups for p in group["params"])
        if not (has_matrix or self._warned):
            self._warned = True
            warnings.warn(
                "MuonAdamW has no matrix for Muon, so it is plain AdamW. Give it 2-D parameters in a group "
                "with use_muon=True. FSDP1 and DeepSpeed flatten them: use DDP, or torch's ZeRO.",
                stacklevel=1,
            )

    def _groups(self) -> list[Group]:
        groups = []
        for group in self.param_groups:
            shared = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
            adamw = rules.adamw._complete(shared)
            whole = self._group(group, group["params"], {**self._hypers(group), "eps": group["ns_eps"]})
            kinds = map(functools.partial(self._is_matrix, group), whole.params)
            for is_matrix, part in whole.parts(kinds).items():
                groups.append(part if is_matrix else part._replace(rule=rules.adamw, hypers=adamw))
        return groups
