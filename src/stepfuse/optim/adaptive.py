"""Adagrad, its row-wise form, Adadelta and RMSprop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.private import untraced
from stepfuse.optim.core.base import FusedOptimizer, own_arguments
from stepfuse.optim.core.ranges import COMMON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.step.checkpoints import initial_state


def _is_unused(state: dict[str, Any]) -> bool:
    """Whether Adagrad's state has taken no step, and no other process may be using it."""
    total = state.get("sum")
    is_shared = type(total) is Tensor and total.is_cpu and total.is_shared()
    return not is_shared and float(state.get("step", 0)) == 0


class Adagrad(FusedOptimizer):
    """Adagrad (Duchi et al., 2011).

    `s += g ** 2`; `w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)`.
    Arguments and checkpoints are those of `torch.optim.Adagrad`, plus the step keywords.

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
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)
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
        # torch ignores a group's own start value.
        return {
            **super()._hypers(group),
            "initial_accumulator_value": self.defaults["initial_accumulator_value"],
        }

    def share_memory(self) -> None:
        """Moves the accumulators to shared memory, for training from several processes."""
        self._create_state()
        for state in self._held_state().values():
            for name, value in state.items():
                if name != "step" and isinstance(value, Tensor):
                    value.share_memory_()


class RowwiseAdagrad(FusedOptimizer):
    """Adagrad with one accumulator for each row, which suits large embedding tables.

    `s += mean(g ** 2, axis=-1)`; `w -= lr * g / (sqrt(s) + eps)`. A vector is one row. It takes the step
    keywords too, and with `lazy=True` or a hashed table it visits only the rows that a gradient names.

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
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)


class Adadelta(FusedOptimizer):
    """Adadelta (Zeiler, 2012).

    `d = sqrt(u + eps) / sqrt(v + eps) * g`; `w -= lr * d`, where `v` averages `g ** 2`
    and `u` averages `d ** 2`.
    Arguments and checkpoints are those of `torch.optim.Adadelta`, plus the step keywords.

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
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)


class RMSprop(FusedOptimizer):
    """RMSprop (Tieleman and Hinton, 2012).

    `w -= lr * g / (sqrt(v) + eps)`, where `v` averages `g ** 2`, less the squared
    average of `g` if `centered`.
    Arguments and checkpoints are those of `torch.optim.RMSprop`, plus the step keywords.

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
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)
