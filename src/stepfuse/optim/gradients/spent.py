"""`in_backward=True` alone: each bucket updates its parameters, and only the gradients' norms are kept.

The first bucket begins the step, and `step()` ends it.
"""

from __future__ import annotations

import copy
import functools
import math
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.stand_in import Gradient, StandIn, gradients_of
from stepfuse.compiler.gradient_code import measuring
from stepfuse.integrations import trainers
from stepfuse.ir.dtypes import compute_dtype, dtype_name
from stepfuse.ir.graph import walk
from stepfuse.lang.gradients import NORM, group_grad_norm
from stepfuse.lang.rule_graph import Trace
from stepfuse.optim.core import graph
from stepfuse.optim.gradients.consumer import Bucket, GradientConsumer, launch, traces_of, unshared
from stepfuse.step.keywords import KEEP_GRADIENTS, needs_all_gradients
from stepfuse.step.request import Group, StepOptions
from stepfuse.step.totals import GradientStatistics

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

_CHECKS = ("isfinite", "isnan", "isinf")


def _spent_error() -> RuntimeError:
    return RuntimeError(
        "An optimizer with in_backward=True has spent this gradient, and kept only its norm. So it cannot be "
        "read, edited or clipped, nor used by a GradScaler, by another optimizer, or under DDP or FSDP1. "
        f"{KEEP_GRADIENTS} To clip within backward, use max_tensor_norm."
    )


def _too_late(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} between backward() and step(), but with in_backward=True that backward pass has updated "
        f"weights already. Run passes that must update nothing in `with optimizer.accumulating():`. "
        f"{KEEP_GRADIENTS}"
    )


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
        own = {**group.hypers, **group.inputs, "ema_decay": group.ema_decay}
        own = _pinned({**own, "max_tensor_norm": group.max_tensor_norm})
        own.update(params=list(map(id, group.params)), lazy=group.lazy, storage=group.storage)
        found.update({f"{name} of group {number}": value for name, value in own.items()})
    return found


@functools.lru_cache(maxsize=1024)
def _calls_library(trace: Trace) -> bool:
    """Whether a rule calls the array library. It refuses one that needs all gradients at once."""
    if trace.totals or trace.shared:
        raise needs_all_gradients("A rule that adds up all parameters")
    if group_grad_norm().node in walk(trace.updates.values()):
        raise needs_all_gradients("Clipping by a group's norm")
    return trace.has_arrays


@functools.cache
def _measuring(dtype: torch.dtype) -> Any:
    name = dtype_name(dtype.to_real())
    return measuring(name, compute_dtype(name))


def _local(param: Tensor, grad: Any) -> Any:
    """This rank's part of a gradient that has waited."""
    part = shards.local(TORCH.aligned(grad, param))
    return part.gradient.values() if isinstance(part, StandIn) else part


def _elements(grad: Any) -> Tensor:
    """The elements whose norm is the gradient's. A sparse one may name a row twice."""
    parts = TORCH.sparse_parts(grad, "a gradient")
    if parts is None:
        return grad
    return torch.sparse_coo_tensor(*parts[:2], check_invariants=False).coalesce().values()


class SpentGradient(Gradient):
    """A gradient that is applied or about to be. With neither of these attributes, it is zero.

    Attributes:
        waiting: Its values, until its bucket goes.
        measured: Its norm after that, over all ranks' parts.
    """

    mark: object  # of the parameter, as the update left it

    def __init__(self, plain: Tensor, consumer: Spender, param: Tensor) -> None:
        super().__init__(plain, consumer)
        self.key = id(param)
        self.waiting: Tensor | None = None
        self.measured: Tensor | None = None
        self.parts = 1 if type(param) is torch.nn.Parameter else shards.count(param)

    @property
    def is_zero(self) -> bool:
        return self.waiting is None and self.measured is None

    def become(self, plain: Tensor) -> None:
        self.plain, self.waiting, self.measured = plain, None, None

    def wait(self) -> None:
        self.plain, self.waiting, self.is_lent = None, self.plain, False

    def read(self) -> Tensor:
        if not self.is_zero:
            raise _spent_error()
        return self.blank().zero_()

    def add(self, other: Tensor) -> None:
        is_in_step = self.waiting is not None or self.consumer.applied.get(self.key) is self
        if private.backward_pass() < 0:
            self.become(self.read().add_(other))
        elif is_in_step and self.consumer.optimizer() is not None and not self.is_zero:
            raise self.consumer.second_gradient(self.key)
        else:  # a step has ended since, and what it spent is no part of the next
            self.become(self.blank().copy_(other))

    def zero(self) -> None:
        self.waiting = self.measured = None

    def norm(self) -> Tensor:
        if self.waiting is not None:
            return self.waiting.to(torch.promote_types(self.dtype, torch.float32)).norm()
        # Each rank gives an equal share, so that a DTensor's norm comes to the whole.
        return torch.zeros(()) if self.measured is None else self.measured / math.sqrt(self.parts)

    def factors(self, numbers: list[Any]) -> Tensor | None:
        """A clip that changes nothing may pass, as trainers measure the norm with an infinite limit."""
        if self.is_zero:
            return None
        if not all(value == 1 or math.isnan(value) for value in map(float, numbers)):
            raise _spent_error()
        return torch.empty(0, dtype=self.dtype, device=self.device)


class SpentStandIn(StandIn):
    """It says for all its elements at once whether they were finite."""

    gradient: SpentGradient

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_subclass_dispatch():
            name = getattr(function, "__name__", "")
            if name in _CHECKS and args and args[0].gradient.plain is None:
                return getattr(args[0].gradient.norm(), name)().to(args[0].device).expand(args[0].shape)
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is not torch.ops.aten._to_copy.default or args[0].gradient.plain is not None:
            return super().__torch_dispatch__(op, types, args, kwargs)
        # `model.cpu()` converts the gradients too, and a log may take a norm in float32.
        converted = copy.copy(args[0].gradient)
        converted.dtype = kwargs.get("dtype") or converted.dtype
        converted.device = kwargs.get("device") or converted.device
        return cls(converted, args[0].is_sealed)

    def __repr__(self) -> str:  # type: ignore[override]
        if self.gradient.plain is not None:
            return super().__repr__()
        return f"<spent gradient of shape {tuple(self.shape)} and norm {float(self.gradient.norm()):.4g}>"


class Spender(GradientConsumer):
    """Applies each bucket.

    Attributes:
        applied: The gradients that this step has applied, by their parameters' ids.
        discards: Whether gradients are dropped, since the weights have had this batch's already.
        is_idle: Whether a trainer is between its steps, or has ended. Gradients are then left alone.
    """

    # Sealing would take a third more of the host's time, which is what this mode is short of.
    kind, stand_in = SpentGradient, staticmethod(functools.partial(SpentStandIn, is_sealed=False))
    runs_first = False  # an earlier hook may still read and edit the gradient

    def __init__(self, optimizer: FusedOptimizer) -> None:
        super().__init__(optimizer)
        self._check_rule(optimizer._groups())
        self.applied: dict[int, SpentGradient] = {}
        self._updated: set[int] = set()  # the ids of the parameters whose state is known to exist
        self._begun_with: dict[str, Any] | None = None
        self.discards = self.is_idle = self._keeps_gradients = self._may_be_replicated = False

    @property
    def has_spent(self) -> bool:
        """Whether backward has spent a gradient since the last step."""
        return bool(self.applied or self._bucket)

    def _check_rule(self, groups: Sequence[Group]) -> None:
        self._calls_library = any(list(map(_calls_library, set(traces_of(groups).values()))))

    def begin_pass(self) -> None:
        optimizer: Any = self.optimizer()
        self._keeps_gradients = self.is_idle or optimizer._accumulating or trainers.is_accumulating(optimizer)
        # DDP shows itself only by reading a gradient, which may be a pass late. So the first step waits.
        if not self._updated and shards.has_other_ranks():
            self._may_be_replicated = not any(map(shards.is_distributed, graph.parameters(optimizer)))

    def wants(self, param: Tensor) -> bool:
        if id(param) in self.applied:  # its stand-in has been dropped or zeroed, unseen
            self.before("zero_grad()")
        if self.discards:
            param.grad = None
        return not (self._keeps_gradients or self.discards)

    def flush(self) -> None:
        if not self._may_be_replicated:
            super().flush()

    def _begin(self, optimizer: FusedOptimizer) -> None:
        groups, params = optimizer._prepare_step()
        self._check_rule(groups)
        states, save, options = optimizer._step_arguments(params)
        optimizer._updater.begin(groups, states, save, options)
        self._positions = {id(param): position for position, param in enumerate(params)}
        self._norms: dict[torch.device, Tensor] = {}  # on each device, one for every position
        self._begun_with = _settings(groups, options)

    def consume(self, optimizer: FusedOptimizer, bucket: Bucket) -> None:
        for _, own in bucket:  # any that is not applied now waits for `step()`, as an ordinary tensor
            if own.waiting is not None:
                own.plain, own.waiting = own.waiting, None
        try:
            if (bucket := unshared(bucket)) and self._begun_with is None:
                self._begin(optimizer)
            bucket = [(param, own) for param, own in bucket if id(param) in self._positions]
            params = [param for param, _ in bucket]
            norms = self._apply(optimizer, params, [own.plain for _, own in bucket])
            for (param, own), norm, mark in zip(bucket, norms, private.marks(params)):
                own.plain, own.measured, own.mark, self.applied[id(param)] = None, norm, mark, own
        finally:
            if not self.applied:  # nothing has changed, so the caller may mend the cause and start again
                self._close(optimizer)

    def _apply(self, optimizer: FusedOptimizer, params: list[Tensor], grads: list[Any]) -> list[Tensor]:
        """Measures some gradients, and updates the parameters of those that are finite."""
        if not params:
            return []
        optimizer._check_gradients(params, grads)
        work, norms = [], []
        for param, grad in zip(params, grads):
            if param.device not in self._norms:
                wide = TORCH.wide_device(str(param.device))
                self._norms[param.device] = TORCH.zeros((len(self._positions),), "float64", wide)
            norms.append(self._norms[param.device][self._positions[id(param)]])
            values = grad if type(grad) is Tensor and grad.layout is torch.strided else _elements(grad)
            work.append((_measuring(values.dtype), {"values": values, NORM: norms[-1], "param": param}))
        launch(work, {})
        keys = list(map(id, params))
        chosen = list(zip(keys, grads, [{NORM: norm} for norm in norms]))
        # On a device the kernels skip by themselves. The host waits only if it has work to hold back.
        has_work = self._calls_library or not self._updated.issuperset(keys)
        if (has_work or norms[0].is_cpu) and not TORCH.capturing():
            chosen = list(compress(chosen, map(math.isfinite, norms)))
        if chosen:
            keys, grads, beside = map(list, zip(*chosen))
            optimizer._updater.apply([self._positions[key] for key in keys], grads, beside)
            self._updated.update(keys)
        return norms

    def second_gradient(self, key: int) -> RuntimeError:
        optimizer: Any = self.optimizer()
        members = enumerate(optimizer._members())
        labels = [traced.group.label(param, at) for at, (traced, param) in members if id(param) == key]
        return RuntimeError(
            f"A second gradient reached {next(iter(labels), 'a parameter')} before step(), but with "
            "in_backward=True its first is spent. Run all but the last backward pass inside "
            "`with optimizer.accumulating():`, checkpoint shared weights with use_reentrant=False, and use "
            f"FSDP2 in place of DDP. {KEEP_GRADIENTS} Call step() to end this step."
        )

    def step(self, optimizer: FusedOptimizer, groups: list[Group], params: list[Tensor], grads: Any) -> None:
        """Applies what backward has left, and ends the step."""
        options = optimizer._step_options()
        try:
            self._may_be_replicated = False
            if options.found_inf is not None and self.has_spent:
                raise _spent_error()
            self.flush()
            if self._begun_with is None:
                self._begin(optimizer)
            elif (now := _settings(groups, options)) != (then := self._begun_with):
                name = next(name for name in {**now, **then} if now.get(name) != then.get(name))
                raise _too_late(f"The {name} changed")
            left = self._left(params, grads)
            norms = self._apply(optimizer, [param for param, _ in left], [_local(*pair) for pair in left])
            optimizer._updater.end()
            self._record(optimizer, len(self.applied) + len(left))
        finally:
            self._close(optimizer)
            self._passes.clear()
        self._mark_spent(left, norms)

    def _left(self, params: list[Tensor], grads: list[Any]) -> list[tuple[Tensor, Any]]:
        """The gradients that have waited for `step()`, with their parameters. It checks the others."""
        left = []
        for param, grad, own in zip(params, grads, gradients_of(grads)):
            is_spent = type(own) is SpentGradient and own.consumer is self and own.measured is not None
            if id(param) not in self.applied:
                if grad is not None and not is_spent:  # an earlier step may have spent it
                    left.append((param, grad))
            elif grad is not None and own is not self.applied[id(param)]:
                raise self.second_gradient(id(param))
            elif not is_spent:
                self._require_reason("A gradient was dropped")
        updated = [param for param in params if id(param) in self.applied]
        if private.marks(updated) != [self.applied[id(param)].mark for param in updated]:
            raise _too_late("A weight was written")
        if [param for param, _ in left if self.restore_hook(param)]:
            raise RuntimeError(
                "torch.utils.swap_tensors took the hooks of in_backward=True off the parameters, so this "
                "pass kept their gradients. They are hooked again: call step() once more. To spare that "
                "memory, load and move the model before you make the optimizer."
            )
        return left

    def _mark_spent(self, left: list[tuple[Tensor, Any]], norms: list[Tensor]) -> None:
        """Frees the gradients that `step()` has applied, but for those in a buffer of the caller's."""
        dense = {
            id(param): _local(param, grad)
            for param, grad in left
            if not shards.is_distributed(grad) and getattr(grad, "layout", None) is torch.strided
        }
        shared = set(compress(dense, private.is_shared(list(dense.values()))))
        for (param, grad), norm in zip(left, norms):
            if grad is param.grad and id(param) in self._claimed and id(param) not in shared:
                if (own := self.adopt(param)) is None:
                    param.grad = None
                else:
                    own.plain, own.measured = None, norm

    def _record(self, optimizer: FusedOptimizer, count: int) -> None:
        """Tells the optimizer what its `count` gradients came to."""
        first, *others = self._norms.values() or [TORCH.zeros((0,), "float64", "cpu")]
        norms, options = sum((own.to(first.device) for own in others), first), optimizer._step_options()
        norm = torch.linalg.vector_norm(norms)
        if options.norm_group is not None:
            norm = TORCH.all_reduce(norm.square(), "sum", (options.norm_group,)).sqrt()
        if (scale := options.loss_scale) is not None:
            norm = norm / (TORCH.number("loss_scale", scale)[0] if hasattr(scale, "shape") else float(scale))
        finite = (norms < math.inf).sum()
        statistics = GradientStatistics(norm, finite < len(norms), str(norm.device), norms.expand(2, -1))
        optimizer._updater.skips.add(statistics, has_scaler=False)
        # The groups' counts stand still only if every tensor has.
        optimizer._updater.statistics = statistics._replace(skip=finite <= len(norms) - max(count, 1))

    def _close(self, optimizer: FusedOptimizer) -> None:
        if self._begun_with is not None:
            optimizer._updater.abandon()
        self.applied, self._begun_with = {}, None

    def _require_reason(self, what: str) -> None:
        """Updates cannot be taken back. A loop may still give up a step that failed or was not finite."""
        was_cut_short = self._passes - {private.backward_pass()}
        if not was_cut_short and all(norms.isfinite().all() for norms in self._norms.values()):
            raise _too_late(what)

    def before(self, action: str) -> None:
        if action == "load_state_dict()":
            self._updated.clear()
        elif action == "state_dict()":
            if self.applied and self._passes:
                warnings.warn(
                    "A backward pass was cut short, so with in_backward=True only some weights have had this "
                    "step's update. The checkpoint is good to resume from.",
                    stacklevel=1,
                )
            return
        optimizer: Any = self.optimizer()
        try:
            if self.applied:
                self._record(optimizer, len(self.applied))
                self._require_reason(f"{action} came")
        finally:
            self._close(optimizer)
            self._passes &= {private.backward_pass()}
