"""AdaSum's two modes.

In "grad", every `.grad` becomes the combination of all ranks'. In "delta", each rank steps alone, and the
changes to the weights are combined.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from stepfuse.bridge.tensors import shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.recipe import assignment
from stepfuse.compiler.storage import Format, param_format
from stepfuse.distributed.adasum.buckets import Bucket
from stepfuse.distributed.adasum.rank_agreement import DENSE
from stepfuse.ir.dtypes import SIXTEEN_BIT, dtype_name
from stepfuse.lang.state import WEIGHT_KEYS
from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.rules.adasum import adopt
from stepfuse.runtime.executor import Launch
from stepfuse.runtime.tasks import Buffer, Task
from stepfuse.step.keywords import Keywords
from stepfuse.step.request import Group, StepOptions
from stepfuse.step.updater import Updater

Tensors = Sequence[torch.Tensor]

_PLAIN = Keywords(stochastic_rounding=False)


def _named_rows(param: torch.Tensor, dims: int, group: Any) -> torch.Tensor:
    """Which rows any rank's sparse gradient names. A lazy optimizer updates those, even if they are zero."""
    named = torch.zeros(param.shape[:dims], dtype=torch.int32, device=param.device)
    if param.grad is not None:
        named[tuple(param.grad.to_sparse_coo()._indices())] = 1
    return shards.all_reduce(named, "sum", (group,)) > 0


def _new_gradient(param: torch.Tensor, combined: torch.Tensor, form: int, group: Any) -> torch.Tensor:
    dtype = getattr(param, "grad_dtype", param.dtype) or combined.dtype
    if form == DENSE:
        return torch.empty_like(param, dtype=dtype).copy_(combined)
    named = _named_rows(param, form, group)
    return torch.sparse_coo_tensor(
        named.nonzero().T, combined[named].to(dtype), param.shape, check_invariants=False, is_coalesced=True
    )


def _is_writable(grad: torch.Tensor | None) -> bool:
    """Whether a gradient is dense, and is no broadcast of fewer elements."""
    return grad is not None and grad.layout is torch.strided and 0 not in grad.stride()


@torch.no_grad()
def combine_gradients(
    buckets: Sequence[Bucket], params: Sequence[torch.Tensor], forms: Sequence[int], factor: float, group: Any
) -> None:
    """Combines the gradients, each multiplied by `factor`. One that is None counts as zero."""
    grads: list[Any] = [param.grad for param in params]
    addresses = [grad.data_ptr() if _is_writable(grad) else None for grad in grads]
    users = Counter(addresses)
    for bucket in buckets:
        for position, part in zip(bucket.positions, bucket.parts):
            grad = grads[position]
            if grad is None:
                part.zero_()
            else:
                part.copy_(grad if grad.layout is torch.strided else grad.to_dense())
        if factor != 1:
            bucket.vector.mul_(factor)
        bucket.combine()
        for position, part in zip(bucket.positions, bucket.parts):
            if addresses[position] is not None and users[addresses[position]] == 1:
                grads[position].copy_(part)
            else:
                params[position].grad = _new_gradient(params[position], part, forms[position], group)


def _keywords(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Keywords:
    return optimizer._keywords_of(group) if isinstance(optimizer, FusedOptimizer) else _PLAIN


def clock(optimizer: torch.optim.Optimizer) -> int:
    """A count that grows with each step that rounds stochastically, and that checkpoints already hold."""
    groups = [group for group in optimizer.param_groups if _keywords(optimizer, group).stochastic_rounding]
    params = [p for group in groups for p in group["params"] if dtype_name(p.dtype) in SIXTEEN_BIT]
    states = [optimizer.state.get(param, {}) for param in params]
    return int(sum(torch.as_tensor(state["step"]).long() for state in states if "step" in state))


@contextlib.contextmanager
def _average_held(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Keeps a step from moving the weight average, which a decay of 1 does."""
    groups = [group for group in optimizer.param_groups if _keywords(optimizer, group).storage.ema]
    own = [{name: group[name] for name in group.keys() & {"ema_decay"}} for group in groups]
    for group in groups:
        group["ema_decay"] = 1.0
    try:
        yield
    finally:
        for group, entry in zip(groups, own):
            del group["ema_decay"]
            group.update(entry)


class _Weights:
    """An optimizer's weights as it keeps them: with their masters and their average, if it has those."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.options = StepOptions(
            offload=_keywords(optimizer, optimizer.param_groups[0]).step_options.offload
        )
        self.groups = [
            _keywords(optimizer, group)
            .group(adopt, group["params"], {})
            ._replace(scalar_dtype="float64", max_tensor_norm=None)
            for group in optimizer.param_groups
        ]
        self.owned: list[tuple[Group, torch.Tensor]] = [(g, p) for g in self.groups for p in g.params]
        # The state that stands for the weights, and so must be the same on every rank. The rest stays local.
        self._names = WEIGHT_KEYS if isinstance(optimizer, FusedOptimizer) else ()

    def state(self, position: int) -> dict[str, Any]:
        found = self._optimizer.state.get(self.owned[position][1], {})
        return {name: found[name] for name in self._names if name in found}

    def store(self, position: int, arrays: dict[str, Any]) -> None:
        for name in arrays.keys() & self._names:
            self._optimizer.state[self.owned[position][1]][name] = arrays[name]

    def _master(self, position: int) -> tuple[Format, dict[str, Buffer]] | None:
        """The form and memory of a weight that has a master. The first step makes one."""
        group, param = self.owned[position]
        if not (group.storage.master_weights and dtype_name(param.dtype) in SIXTEEN_BIT):
            return None
        form = param_format(dtype_name(param.dtype), group.storage)
        name = form.slots[1].name
        if (master := self.state(position).get(name)) is None:
            return None
        return form, {
            "param": TORCH.describe(param, "a parameter"),
            name: TORCH.describe(master.to(param.device), name),
        }

    def read(self, positions: Sequence[int], parts: Tensors, minus: Tensors | None = None) -> None:
        """Fills `parts` with the weights, in all the precision that they are kept in, or with differences."""
        work = []
        for index, (position, part) in enumerate(zip(positions, parts)):
            param, master = self.owned[position][1], self._master(position)
            if master is not None:
                form, buffers = master
                named = {"part": part} if minus is None else {"part": part, "minus": minus[index]}
                ours = {name: TORCH.describe(array, "a bucket") for name, array in named.items()}
                value = form.load() if minus is None else form.load() - Format("minus", "float32").load()
                program = assignment(Format("part", "float32"), value.node, "float32")
                work.append((program, Task(tuple(part.shape), {**ours, **buffers})))
            elif minus is None:
                part.copy_(param)
            else:
                torch.sub(param, minus[index], out=part)
        Launch(TORCH, work).run()


class Deltas:
    """Keeps the weights from before a local step in some buckets' `results`, and adds the changes there."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self._updater = Updater(TORCH)
        self._steps: dict[int, torch.Tensor] = {}

    @contextlib.contextmanager
    def combining(self, optimizer: torch.optim.Optimizer, now: int) -> Iterator[None]:
        """Replaces the step that is taken inside the block by the combination of all ranks' steps."""
        weights = _Weights(optimizer)
        with torch.no_grad():
            for bucket in self._buckets:
                weights.read(bucket.positions, bucket.results)
        with _average_held(optimizer):
            yield
        with torch.no_grad():
            for bucket in self._buckets:
                weights.read(bucket.positions, bucket.parts, minus=bucket.results)
                bucket.combine()
            self._write(weights, now)

    def _write(self, weights: _Weights, now: int) -> None:
        values: list[Any] = [None] * len(weights.owned)
        states = [weights.state(position) for position in range(len(values))]
        for bucket in self._buckets:
            for position, part in zip(bucket.positions, bucket.results):
                values[position] = part
                group, param = weights.owned[position]
                if group.storage.stochastic_rounding and dtype_name(param.dtype) in SIXTEEN_BIT:
                    if position not in self._steps:
                        device = "cpu" if weights.options.offload else part.device
                        self._steps[position] = torch.zeros((), dtype=torch.float64, device=device)
                    # Noise is keyed on the step. The local step's own noise, used twice, would be a bias.
                    states[position]["step"] = self._steps[position].fill_(now % 2**30 - 2**30)
        self._updater.step(weights.groups, values, states, weights.store, weights.options)
