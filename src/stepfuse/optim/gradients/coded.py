"""`grad_dtype="int8"`: gradients stay on their device as codes, and the update reads those in place."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepfuse import forks
from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.stand_in import Gradient, StandIn, gradients_of
from stepfuse.compiler.gradient_code import GradientCode, decoding, encoding
from stepfuse.interrupts import uninterrupted
from stepfuse.ir.dtypes import FLOATS
from stepfuse.ir.extents import Shape
from stepfuse.ir.graph import REDUCTIONS, walk
from stepfuse.lang.functions import is_debugging
from stepfuse.lang.gradients import NORM
from stepfuse.lang.rule_graph import Trace
from stepfuse.optim.core import graph
from stepfuse.optim.gradients.consumer import Bucket, GradientConsumer, launch, traces_of, unshared
from stepfuse.step.request import Group

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

_SMALL = 1 << 20  # bytes; a larger gradient is worth a launch of its own
_NAMES = {getattr(torch, name): name for name in FLOATS}


@functools.lru_cache(maxsize=4096)
def _layout(whole: Shape, shape: Shape, is_contiguous: bool, trace: Trace | None) -> tuple[Any, str, Shape]:
    """The format for a part of a tensor, and the name and shape of its scales."""
    # Kernels read blocks in row-major order, and could reduce them along an axis only through a copy.
    values = walk(trace.roots) if trace else []
    has_axes = any(value.op in REDUCTIONS and not value.is_scalar for value in values)
    form = GradientCode.for_shape(whole, by_row=has_axes or not is_contiguous)
    return form, form.slots[1].name, form.shape(form.slots[1], shape)


class CodedGradient(Gradient):
    """Codes, their scales and the norm.

    Attributes:
        addend: A small gradient that waits for its bucket, to be added to the codes.
        roundings: How often the sum has been rounded. Each time takes other noise.
    """

    def __init__(self, plain: Tensor, consumer: Coder, param: Tensor) -> None:
        super().__init__(plain, consumer)
        known = tuple(param.shape), tuple(plain.shape), param.is_contiguous(), consumer.traces.get(id(param))
        self.form, self._scales, self._scales_shape = _layout(*known)
        self._is_captured = False
        self.become(plain)

    def become(self, plain: Tensor) -> None:
        if self._is_captured and not TORCH.capturing():
            raise RuntimeError(
                "A CUDA graph writes this gradient as grad_dtype='int8' codes, so it cannot become an "
                "ordinary tensor for a view or a copy_. Read it through clone(), or drop grad_dtype."
            )
        self.plain, self.roundings = plain, 0
        self.addend: Any = None
        self._numbers: Any = None  # the scales and then the norm, so that one product changes both
        self._arrays: dict[str, Tensor] = {}

    def work(self) -> tuple[Any, dict[str, Tensor]]:
        """The program and the arrays that code what waits."""
        values, adds = (self.addend, True) if self.plain is None else (self.plain, False)
        if not self._arrays:
            with private.outside_inference_mode():
                self._numbers = values.new_empty(math.prod(self._scales_shape) + 1, dtype=torch.float32)
                codes = torch.empty_like(values, dtype=torch.int8)
                scales, norm = self._numbers[:-1].view(self._scales_shape), self._numbers[-1]
            self._arrays = {"grad": codes, self._scales: scales, NORM: norm}
        self._is_captured = values.is_cuda and TORCH.capturing()
        return encoding(self.form, _NAMES[self.dtype], adds), {"values": values, **self._arrays}

    def _settled(self) -> dict[str, Tensor]:
        if self.addend is not None:
            self.consumer.encode([self])
        return self._arrays

    def arrays(self, on_host: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """What the update reads: the codes, and the arrays beside them."""
        beside = {name: array.cpu() if on_host else array for name, array in self._settled().items()}
        return beside.pop("grad"), beside

    def read(self) -> Tensor:
        arrays = {"values": self.blank(), **self._settled()}
        launch([(decoding(self.form, _NAMES[self.dtype]), arrays)], {})
        return arrays["values"]

    def write(self, values: Tensor, is_exact: bool) -> None:
        # DDP copies the mean in. A rank that left the parameter unused gets it exact, so the others must too.
        if is_exact:
            self.become(values)
        else:
            self.plain = values
            self.consumer.encode([self])

    def add(self, other: Tensor) -> None:
        self._settled()
        if other.nbytes < _SMALL:
            self.addend = other.clone()  # its owner may write it before the bucket goes
        else:
            self.addend = other
            self._settled()

    def zero(self) -> None:
        self.addend, self.roundings = None, 0
        self._arrays["grad"].zero_()
        self._numbers.zero_()

    def norm(self) -> Tensor:
        return self._settled()[NORM]

    def factors(self, numbers: list[Any]) -> Tensor:
        self._settled()
        return self._numbers


class Coder(GradientConsumer):
    """Codes each bucket."""

    kind, heap_holes = CodedGradient, 2

    @forks.cached_property
    def traces(self) -> dict[int, Trace]:
        optimizer = self.optimizer()
        return {} if optimizer is None or is_debugging() else traces_of(optimizer._groups())

    def wants(self, param: Tensor) -> bool:
        return param.dtype in _NAMES and super().wants(param)

    def consume(self, optimizer: FusedOptimizer, bucket: Bucket) -> None:
        sums = [own for _, own in bucket if own.addend is not None]
        self.encode(sums + [own for _, own in unshared(bucket)])

    def step(self, optimizer: FusedOptimizer, groups: list[Group], params: list[Tensor], grads: Any) -> None:
        # Ranks must run the same programs, though only some may have made a view of their shard.
        sharded = gradients_of([grad for grad in grads if not isinstance(grad, StandIn)])
        self.encode([own for own in sharded if type(own) is CodedGradient and own.plain is not None])
        super().step(optimizer, groups, params, grads)

    def encode(self, gradients: Iterable[CodedGradient]) -> None:
        """Codes what waits. The noise follows from the step count, so replicas and resumed runs agree."""
        by_roundings = defaultdict(list)
        for gradient in gradients:
            by_roundings[gradient.roundings].append(gradient)
        for roundings, own in by_roundings.items():
            numbers = {"step": self._step_count(), "roundings": roundings}
            with uninterrupted:
                launch([gradient.work() for gradient in own], numbers)
                for gradient in own:
                    gradient.plain, gradient.addend, gradient.roundings = None, None, roundings + 1

    def _step_count(self) -> Any:
        """That of the first parameter that has one."""
        optimizer: Any = self.optimizer()
        for param in graph.parameters(optimizer) if optimizer is not None and optimizer.state else ():
            if "step" in (state := optimizer.state.get(param, ())):
                return TORCH.number("The step count", torch.as_tensor(state["step"]))[0]
        return 0.0
