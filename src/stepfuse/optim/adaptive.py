"""Optimizers that divide by a root of accumulated squared gradients, kept for each element or by rows."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.private import untraced
from stepfuse.optim.core import ranges
from stepfuse.optim.core.base import FusedOptimizer, own_arguments
from stepfuse.optim.core.published import PublishedOptimizer
from stepfuse.optim.core.ranges import COMMON, EPSILON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.optim.linalg.matrices import MatrixOptimizer
from stepfuse.step.checkpoints import initial_state
from stepfuse.step.request import Group

_EPSILONS: Ranges = {f"epsilon{n}": Range(complaint=f"epsilon{n} should be >= 0 but is") for n in (1, 2)}


def _is_unused(state: dict[str, Any]) -> bool:
    """Whether Adagrad's state has taken no step, and no other process may be using it."""
    total = state.get("sum")
    is_shared = type(total) is Tensor and total.is_cpu and total.is_shared()
    return not is_shared and float(state.get("step", 0)) == 0


class Adagrad(FusedOptimizer):
    """Adagrad (Duchi et al., 2011), as in `torch.optim.Adagrad`.

    `s += g ** 2`; `w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)`.

    Example:
        >>> optimizer = Adagrad(torch.nn.Linear(4, 2).parameters(), lr=0.1)
    """

    _rule = rules.adagrad
    _ranges: ClassVar[Ranges] = {**COMMON, "lr_decay": Range(), "initial_accumulator_value": Range()}
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)
        self._settle_state()

    @untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.state:
            self._settle_state()

    @untraced
    def state_dict(self) -> dict[str, Any]:
        self._follow_swaps()
        return super().state_dict()

    def _check_params(self) -> None:
        super()._check_params()
        self._follow_swaps()

    def _follow_swaps(self) -> None:
        """Drops the unused state of parameters that a trainer has swapped out, which it would keep alive."""
        held = {id(param) for group in self.param_groups for param in group["params"]}
        states = self._held_state()
        stale = [param for param in states if id(param) not in held and _is_unused(states[param])]
        for param in stale:
            del self.state[param]
        if stale:
            self._settle_state()

    def _set_keyword(self, name: str, value: Any) -> None:
        super()._set_keyword(name, value)
        if name == "ema_decay" and value is not None:
            self._settle_state()

    def _settle_state(self) -> None:
        """Makes all the state or none, since distributed checkpoints take any state to be all of it.

        torch makes this optimizer's state at once, but a weight average must wait for the first step.
        """
        if not any(group.storage.ema for group in self._groups()):
            self._create_state()
        elif all(map(_is_unused, self._held_state().values())):
            for param in self._held_state():
                del self.state[param]

    def _create_state(self) -> None:
        offload = self._keywords.step_options.offload
        for position, (group, param) in enumerate(self._members()):
            is_float = param.is_floating_point() or param.is_complex()
            if is_float and param.layout is torch.strided and not (param.is_meta or self.state.get(param)):
                self._store(param, initial_state(TORCH, group, param, position, offload))

    def _hypers(self, group: Mapping[str, Any]) -> dict[str, Any]:
        start = self.defaults["initial_accumulator_value"]  # torch ignores a group's own
        return {**super()._hypers(group), "initial_accumulator_value": start}

    def share_memory(self) -> None:
        """Moves the accumulators to shared memory, for training from several processes."""
        self._create_state()
        for state in self._held_state().values():
            for name, value in state.items():
                if name != "step" and isinstance(value, Tensor):
                    value.share_memory_()


class RowwiseAdagrad(FusedOptimizer):
    """Adagrad with one accumulator for each row, which suits large embedding tables.

    `s += mean(g ** 2, axis=-1)`; `w -= lr * g / (sqrt(s) + eps)`. A vector is one row. With `lazy=True` or a
    hashed table it visits only the rows that a gradient names.

    Example:
        >>> optimizer = RowwiseAdagrad(torch.nn.Embedding(10, 4, sparse=True).parameters(), lazy=True)
    """

    _rule = rules.rowwise_adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class Adadelta(FusedOptimizer):
    """Adadelta (Zeiler, 2012), as in `torch.optim.Adadelta`.

    `d = sqrt(u + eps) / sqrt(v + eps) * g`; `w -= lr * d`. `v` averages `g ** 2`, and `u` averages `d ** 2`.

    Example:
        >>> optimizer = Adadelta(torch.nn.Linear(4, 2).parameters(), rho=0.95)
    """

    _rule = rules.adadelta
    _ranges: ClassVar[Ranges] = {**COMMON, "rho": Range(0, 1)}
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class RMSprop(FusedOptimizer):
    """RMSprop (Tieleman and Hinton, 2012), as in `torch.optim.RMSprop`.

    `w -= lr * g / (sqrt(v) + eps)`, where `v` averages `g ** 2`, less `g`'s squared average if `centered`.

    Example:
        >>> optimizer = RMSprop(torch.nn.Linear(4, 2).parameters(), momentum=0.9)
    """

    _rule = rules.rmsprop
    _ranges: ClassVar[Ranges] = {**COMMON, "alpha": Range()}
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)


class Adafactor(MatrixOptimizer):
    """Adafactor (Shazeer and Stern, 2018), as in `torch.optim.Adafactor`: a matrix keeps a row and a column.

    `u = g / sqrt(v)`, where `v` is the outer product of averages of `g ** 2` along the last two axes;
    `w -= max(eps[1], rms(w)) * min(lr, t ** -0.5) * u / max(1, rms(u) / d)`.

    Example:
        >>> optimizer = Adafactor(torch.nn.Linear(4, 2).parameters(), max_grad_norm=1.0)
    """

    _rule = rules.adafactor
    _ranges: ClassVar[Ranges] = {
        "lr": Range(complaint="Learning rate should be >= 0 but is"),
        "beta2_decay": Range(-math.inf, 0, complaint="beta2_decay should be <= 0 but is"),
        "d": Range(1, complaint="Clipping threshold d should be >= 1 but is"),
        "weight_decay": Range(complaint="weight_decay should be >= 0 but is"),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        ranges.check({"epsilon1": eps[0] or 0.0, "epsilon2": eps[1]}, _EPSILONS)
        super().__init__(params, defaults, keywords)

    def _groups(self) -> list[Group]:
        groups = []
        for group in self.param_groups:
            (first, second), keywords = group["eps"], self._keywords_of(group)
            as_float32 = keywords.master_weights or keywords.stochastic_rounding
            whole = self._group(group, group["params"], self._hypers(group))
            # A hashed table's rows are no matrix.
            kinds = [(TORCH.table(param) is None, param.dtype) for param in whole.params]
            for (factored, dtype), part in whole.parts(kinds).items():
                # torch's default is the type's own epsilon, which in 16 bits damps all small gradients.
                if as_float32 or not dtype.is_floating_point:
                    dtype = torch.promote_types(dtype, torch.float32)
                floor = torch.finfo(dtype).eps if first is None else first
                hypers = {**whole.hypers, "eps": (floor, second), "factored": factored}
                groups.append(part._replace(hypers=hypers))
        return groups


class CAME(MatrixOptimizer, PublishedOptimizer):
    """CAME (Luo et al., 2023): Adafactor's momentum, divided by how far the updates stray from it.

    Both divisors of a matrix are kept as a row and a column. Arguments are those of came-pytorch 0.1.3, and
    its checkpoints load. As there, `lr` must be given, and 16-bit parameters have float32 state.

    Args:
        eps: Added to the squared gradient, and to the squared difference between update and momentum.
        clip_threshold: The largest root mean square of a tensor's update, before momentum.
        betas: For the momentum, and for the averages of those two squares.

    Example:
        >>> optimizer = CAME(torch.nn.Linear(4, 2).parameters(), lr=2e-4)
    """

    _rule = rules.came
    _ranges: ClassVar[Ranges] = {
        **COMMON,
        "eps": [EPSILON, EPSILON],
        "clip_threshold": Range(ends="(]"),
        "betas": [Range(0, 1, complaint=f"Invalid beta parameter at index {index}") for index in range(3)],
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    def _is_matrix(self, group: dict[str, Any], param: Tensor) -> bool:
        return param.ndim > 1

    def _groups(self) -> list[Group]:
        groups = []
        for group in super()._groups():
            is_plain = group.storage.state_dtype is None and not group.differentiable
            widened = group.storage._replace(state_dtype="float32") if is_plain else group.storage
            for is_narrow, part in group.parts([param.element_size() == 2 for param in group.params]).items():
                groups.append(part._replace(storage=widened) if is_narrow else part)
        return groups

    def _adapted_state(
        self, group: Mapping[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        if state.pop("RMS", None) is None:  # the package computes it, and never reads it
            return state
        axes = {"_row": -1, "_col": -2}
        return {k: v.unsqueeze(axes[k[-4:]]) if k[-4:] in axes else v for k, v in state.items()}
