"""`in_backward=True`: each gradient is consumed as soon as autograd has finished it.

Without `offload`, the first gradient begins the step, each one updates its parameter, and `step()` ends it.
With `offload`, gradients move to the host and add up there, and `step()` is an ordinary one.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import pages, private, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.ir.graph import walk
from stepfuse.lang.gradients import group_grad_norm
from stepfuse.optim.core import graph
from stepfuse.optim.gradients import claims, surroundings
from stepfuse.optim.gradients.held_gradients import HeldGradients
from stepfuse.step.keywords import needs_all_gradients
from stepfuse.step.request import Group, StepOptions, TracedGroup

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer


def _pinned(value: Any) -> Any:
    """A value in a form that compares equal until it is changed, even in place."""
    if isinstance(value, Tensor):
        return float(value) if value.is_cpu and value.numel() == 1 else (id(value), private.version(value))
    if isinstance(value, dict):
        return {name: _pinned(item) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [_pinned(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _settings(groups: Sequence[Group], options: StepOptions) -> dict[str, Any]:
    """All that a step reads at its start, by the name that an error gives it."""
    found = {"loss_scale": _pinned(options.loss_scale)}
    for number, group in enumerate(groups):
        own = {**group.hypers, **group.inputs, "params": list(map(id, group.params)), "lazy": group.lazy}
        own.update(ema_decay=group.ema_decay, max_tensor_norm=group.max_tensor_norm, storage=group.storage)
        found.update({f"{name} of group {number}": _pinned(value) for name, value in own.items()})
    return found


def require_separable(groups: Sequence[Group]) -> None:
    """Refuses a rule that cannot update one parameter without the others' gradients."""
    for group in groups:
        traced = TracedGroup(TORCH, group._replace(inputs=dict.fromkeys(group.rule._inputs, ())))
        for trace in map(traced.trace, {param.ndim for param in group.params}):
            if trace.totals or trace.shared:
                raise needs_all_gradients(f"{group.rule.__name__}, which adds up all parameters,")
            if group_grad_norm().node in walk(trace.updates.values()):
                raise needs_all_gradients("Clipping by a group's norm")


class GradientConsumer:
    """Takes one optimizer's gradients during backward.

    Attributes:
        accumulating: Whether backward passes must update nothing.
    """

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer = weakref.ref(optimizer)  # a dropped optimizer must stop at once
        self._claimed: set[int] = set()
        offload = optimizer._keywords.step_options.offload
        self._held = HeldGradients(offload.directory) if offload else None
        self._had_gradient: set[int] = set()  # the parameters whose `.grad` would not be None by now
        self._zeroed: set[int] = set()  # those whose `.grad` would be zeros
        self._checked: list[int] = []
        self._heap = pages.HeapLimit()
        self.accumulating = False
        self._close()

    def _close(self) -> None:
        self._positions: dict[int, int] = {}
        self._begun_with: dict[str, Any] | None = None
        self._updated: set[int] = set()
        self._has_looked = False
        self._trainer: surroundings.Trainer | None = None

    @property
    def has_gradients(self) -> bool:
        """Whether a gradient has been consumed since the last step."""
        return bool(self._updated or self._held)

    def claim(self, params: Sequence[Tensor]) -> None:
        """Hooks the parameters that are new to this optimizer. The others' gradients wait for `step()`."""
        for param in params:
            is_free = id(param) not in self._claimed or claims.consumer_of(param) is None
            if is_free and param.requires_grad and param.is_leaf and TORCH.table(param) is None:
                claims.claim(param, self)
                self._claimed.add(id(param))

    def has_consumed(self, param: Tensor) -> bool:
        return id(param) in self._updated or (self._held is not None and self._held.has(param))

    def serves(self, optimizer: Any) -> bool:
        """Whether this is the consumer's optimizer, or a wrapper that shares its groups."""
        own = self._optimizer()
        groups = set(map(id, optimizer.param_groups))
        return own is None or not groups.isdisjoint(map(id, own.param_groups))

    def clips_within(self, max_norm: float) -> bool:
        """Whether the optimizer's own clipping makes another one needless."""
        own = self._optimizer()
        limit = None if own is None else own._keywords.max_grad_norm
        return limit is not None and limit <= max_norm

    def require_between_steps(self, action: str) -> None:
        if self._updated:
            raise RuntimeError(
                f"{action} came between backward() and step(), but with in_backward=True that backward pass "
                "has updated weights already. Call step() first. For passes that must update nothing, use "
                "`with optimizer.accumulating():`."
            )

    def consume(self, param: Tensor) -> None:
        length = self._take(param)
        self._heap.note_freed(length)

    def _take(self, param: Tensor) -> int:
        """Consumes a gradient if it may, and returns the bytes of the heap that this frees."""
        optimizer, grad = self._optimizer(), param.grad
        assert grad is not None
        if optimizer is None or (grad.layout is not torch.strided and optimizer._prepares_sparse_gradients):
            return 0
        with optimizer._updater.turn, torch.no_grad():
            if not self._has_looked:
                self._look_around(optimizer)
            if id(param) not in self._positions:  # it has been taken out of the groups
                return 0
            if self._held is not None:
                if grad.layout is not torch.strided or shards.is_distributed(grad):
                    return 0
                self._held.add(param, grad)
            elif self.accumulating or (self._trainer is not None and self._trainer.is_accumulating()):
                return 0
            else:
                self._update(optimizer, param)
            self._had_gradient.add(id(param))
            param.grad = None
            return shards.local(grad).nbytes if grad.is_cpu and grad.layout is torch.strided else 0

    def _look_around(self, optimizer: FusedOptimizer) -> None:
        """Refuses the trainers and wrappers that need the gradients after backward."""
        params = graph.parameters(optimizer)
        if (ids := list(map(id, params))) != self._checked:
            surroundings.require_no_replicas(params)
            self._checked = ids
        self._trainer = surroundings.find_trainer()
        if self._trainer is not None:
            self._trainer.require_no_use_of_gradients(optimizer._keywords.max_grad_norm)
        self._positions, self._has_looked = dict.fromkeys(ids, 0), True

    def _update(self, optimizer: FusedOptimizer, param: Tensor) -> None:
        if self._begun_with is None:
            groups, params = optimizer._prepare_step()
            require_separable(groups)
            options = optimizer._step_options()
            optimizer._updater.begin(groups, optimizer._states(params), optimizer._saver(params), options)
            self._positions = {id(own): position for position, own in enumerate(params)}
            self._begun_with = _settings(groups, options)
        if id(param) in self._updated:
            param.grad = None
            raise self._second_gradient(optimizer, param)
        try:
            optimizer._check_gradients([param], [param.grad])
            optimizer._updater.apply([self._positions[id(param)]], [param.grad])
        except BaseException:
            if not self._updated:  # nothing has changed, so the caller may mend the cause and start again
                optimizer._updater.abandon()
                self._close()
            raise
        self._updated.add(id(param))

    def _second_gradient(self, optimizer: FusedOptimizer, param: Tensor) -> RuntimeError:
        position = self._positions[id(param)]
        label = optimizer._members()[position][0].group.label(param, position)
        return RuntimeError(
            f"A second gradient reached {label} "
            "before step(), but with in_backward=True its first has been applied. Run all but the "
            "last backward pass inside `with optimizer.accumulating():`, and checkpoint shared weights with "
            "use_reentrant=False; or add offload='cpu'. Call step() to end this step."
        )

    def step(self, groups: list[Group], params: list[Tensor], grads: list[Any]) -> None:
        """Applies what backward has left, and ends the step."""
        optimizer = self._optimizer()
        assert optimizer is not None
        options, updater = optimizer._step_options(), optimizer._updater
        try:
            self._require_sole_user(params, options)
            grads = [self._completed(param, grad) for param, grad in zip(params, grads)]
            optimizer._check_gradients(params, grads)
            if self._begun_with is None:
                updater.step(groups, grads, optimizer._states(params), optimizer._saver(params), options)
            else:
                self._require_unchanged(_settings(groups, options))
                positions = [position for position, grad in enumerate(grads) if grad is not None]
                for position in positions:
                    if id(params[position]) in self._updated:
                        raise self._second_gradient(optimizer, params[position])
                if positions:
                    updater.apply(positions, [grads[position] for position in positions])
                updater.end()
        finally:
            updater.abandon()
            self._close()
        self._had_gradient.update(id(param) for param, grad in zip(params, grads) if grad is not None)
        self._zeroed.clear()
        if self._held is not None:
            self._held.clear()
        for param in params:
            if id(param) in self._claimed:
                param.grad = None
        self.claim(params)

    def _completed(self, param: Tensor, grad: Any) -> Any:
        """The gradient that an ordinary step would find, unless it has been applied."""
        if self._held is not None and (held := self._held.get(param)) is not None:
            return held if grad is None else held + grad.cpu()
        if grad is None and id(param) in self._zeroed and id(param) not in self._updated:
            return torch.zeros_like(param)
        return grad

    def _require_sole_user(self, params: Sequence[Tensor], options: StepOptions) -> None:
        if options.found_inf is not None and self.has_gradients:
            raise surroundings.scaler_error()
        for position, param in enumerate(params):
            if id(param) in self._claimed and claims.consumer_of(param) not in (self, None):
                raise RuntimeError(
                    f"A newer optimizer with in_backward=True takes the gradients of parameter {position}. "
                    "Give each parameter to one such optimizer, and delete the other."
                )

    def _require_unchanged(self, now: dict[str, Any]) -> None:
        assert self._begun_with is not None
        for name in {**now, **self._begun_with}:
            if now.get(name) != self._begun_with.get(name):
                raise RuntimeError(
                    f"The {name} changed between backward() and step(), but with in_backward=True the "
                    "weights were updated during backward(). Set it before backward(), or after step()."
                )

    def zero_grad(self, params: Sequence[Tensor], set_to_none: bool) -> None:
        """Drops the held gradients. Zeros are only remembered, for a parameter that then gets no gradient."""
        self.require_between_steps("zero_grad()")
        if self._held is not None:
            self._held.clear()
        if set_to_none:
            self._had_gradient.clear()
        self._zeroed = set(self._had_gradient)
        self.claim(params)
