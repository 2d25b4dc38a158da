"""MindSpore's Adam, under its three names.

On a row-sparse gradient each listed row brings its own decay. That is added before repeated rows are merged,
which is too early for a rule, so a kernel of its own does it.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from typing_extensions import Unpack

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compat.mindspore.base import Optimizer, prepared
from stepfuse.compat.mindspore.schedules import flag
from stepfuse.kernels import kernel
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import sqrt
from stepfuse.lang.rule import rule
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.graph import Given
from stepfuse.optim.core.step_keywords import KeywordsBesideLossScale
from stepfuse.rules.moments import MOMENTS, bias_corrections, uncorrected_adam, update_moments
from stepfuse.rules.steps import AtStep, Betas, average
from stepfuse.runtime.gradients import describe_gradient
from stepfuse.step.keywords import NAMES
from stepfuse.step.request import Group, StepOptions
from stepfuse.step.tables import HashedTable

_ALREADY_PREPARED = {"weight_decay": 0.0, "centralize": False}


@rule(state=(*MOMENTS, "max_exp_avg_sq"), count_steps=False)
def adam(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    step: Value,
    lr: Value,
    betas: Betas,
    eps: Value,
    weight_decay: Value,
    centralize: bool,
    use_nesterov: bool,
    use_amsgrad: bool,
) -> Expr:
    """Adam with `eps` added before the bias correction. AMSGrad overrides Nesterov."""
    grad = prepared(param, grad, weight_decay, centralize)
    first, second = bias_corrections(AtStep(state, step), betas)
    lr = lr * sqrt(second) / first
    if use_amsgrad or not use_nesterov:
        return uncorrected_adam(param, grad, state, lr, betas, eps, use_amsgrad)
    update_moments(state, grad, betas)
    return param - lr * average(state.exp_avg, grad, betas[0]) / (sqrt(state.exp_avg_sq) + eps)


@kernel(mixed_dtypes=True)
def _prepared_rows(
    rows: Expr, values: Expr, *, weight_decay: Value, centralize: bool, loss_scale: Value, table: bool
) -> Expr:
    """A sparse gradient's values, prepared with their rows and still scaled. A table's are never unscaled."""
    return prepared(rows, values * loss_scale if table else values, weight_decay * loss_scale, centralize)


def _is_sparse(grad: Any) -> bool:
    if isinstance(grad, torch.Tensor):
        return grad.layout is not torch.strided
    return isinstance(grad, (tuple, Mapping))


class Adam(Optimizer):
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

    _rule = adam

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
        arguments = own_arguments(locals())
        lazy, offload = (flag(name, kwargs.pop(name, False)) for name in ("use_lazy", "use_offload"))
        for name in (name for name in kwargs if name not in NAMES):
            raise KeyError(f"Adam has no keyword {name!r}. Use use_lazy, use_offload or one of {NAMES}.")
        modes = {"use_lazy": lazy, "use_offload": offload, "use_amsgrad": flag("use_amsgrad", use_amsgrad)}
        if sum(modes.values()) > 1:
            chosen = " and ".join(f"{name}=True" for name, value in modes.items() if value)
            raise ValueError(f"MindSpore's Adam cannot combine {chosen}. Keep one of them.")
        if lazy:
            kwargs["lazy"] = True
        if offload:
            kwargs["offload"] = kwargs.get("offload") or "cpu"
        super().__init__(params, {**arguments, "use_offload": offload}, kwargs)

    def _centralizes(self, group: Mapping[str, Any]) -> bool:
        return group["grad_centralization"] and not group["use_offload"]

    def _step_options(self) -> StepOptions:
        options = super()._step_options()
        if self.offload == "cpu" and all(param.is_cpu for param in self._parameters()):
            return options._replace(offload=None)  # all is on the host already, so nothing need be copied
        return options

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
        super().__init__(params, **{**own_arguments(locals()), **keywords, self._mode: True})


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
