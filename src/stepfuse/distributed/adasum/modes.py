"""AdaSum's two modes.

In "grad", every `.grad` becomes the combination of all ranks'. In "delta", each rank steps alone, and the
changes to the weights are combined.
"""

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
from stepfuse.ir.dtypes import SIXTEEN_BIT, dtype_name
from stepfuse.lang.state import WEIGHT_KEYS
from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.rules.adasum import adopt
from stepfuse.runtime.batches import Launch
from stepfuse.runtime.tasks import Task
from stepfuse.step.keywords import Keywords
from stepfuse.step.request import StepOptions
from stepfuse.step.updater import Updater

Tensors = Sequence[torch.Tensor]
_PLAIN = Keywords(stochastic_rounding=False)
ABSENT, DENSE = -1, 1000


def form_of(grad: torch.Tensor | None) -> int:
    """A gradient's number of sparse dimensions, or one of the two above. The largest of all ranks' counts."""
    return ABSENT if grad is None else DENSE if grad.layout is torch.strided else grad.sparse_dim()


def _new_gradient(param: torch.Tensor, combined: torch.Tensor, form: int, group: Any) -> torch.Tensor:
    dtype = getattr(param, "grad_dtype", param.dtype) or combined.dtype
    if form == DENSE:
        return torch.empty_like(param, dtype=dtype).copy_(combined)
    # It has the rows that any rank names. A lazy optimizer updates those, even if they are zero.
    named = torch.zeros(param.shape[:form], dtype=torch.int32, device=param.device)
    if param.grad is not None:
        named[tuple(param.grad.to_sparse_coo()._indices())] = 1
    named = shards.all_reduce(named, "sum", (group,)) > 0
    return torch.sparse_coo_tensor(
        named.nonzero().T, combined[named].to(dtype), param.shape, check_invariants=False, is_coalesced=True
    )


@torch.no_grad()
def combine_gradients(
    buckets: Sequence[Bucket], params: Sequence[torch.Tensor], forms: Sequence[int], factor: float, group: Any
) -> None:
    """Combines the gradients, each multiplied by `factor`. One that is None counts as zero."""
    grads: list[Any] = [param.grad for param in params]
    # A gradient is overwritten if it is dense, is no broadcast of fewer elements, and is not shared.
    addresses = [g.data_ptr() if form_of(g) == DENSE and 0 not in g.stride() else None for g in grads]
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


class Deltas:
    """Keeps the weights from before a local step in some buckets' `results`, and adds the changes there.

    It reads and writes weights as the optimizer keeps them: with masters and an average, if it has those.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, buckets: Sequence[Bucket]) -> None:
        self._optimizer, self._buckets, self._updater = optimizer, buckets, Updater(TORCH)
        self._steps: dict[int, torch.Tensor] = {}
        # The state that stands for the weights, and so must be the same on every rank. The rest stays local.
        self._names = WEIGHT_KEYS if isinstance(optimizer, FusedOptimizer) else ()

    @contextlib.contextmanager
    def combining(self, now: int) -> Iterator[None]:
        """Replaces the step that is taken inside the block by the combination of all ranks' steps."""
        optimizer = self._optimizer
        groups = [_keywords(optimizer, own).group(adopt, own["params"], {}) for own in optimizer.param_groups]
        self._groups = [group._replace(scalar_dtype="float64", max_tensor_norm=None) for group in groups]
        self._owned = [(group.storage, param) for group in groups for param in group.params]
        for bucket in self._buckets:
            self._read(bucket.positions, bucket.results)
        with _average_held(optimizer):
            yield
        for bucket in self._buckets:
            self._read(bucket.positions, bucket.parts, minus=bucket.results)
            bucket.combine()
        self._write(now)

    def _state(self, position: int) -> dict[str, Any]:
        found = self._optimizer.state.get(self._owned[position][1], {})
        return {name: found[name] for name in self._names if name in found}

    def _store(self, position: int, arrays: dict[str, Any]) -> None:
        for name in arrays.keys() & self._names:
            self._optimizer.state[self._owned[position][1]][name] = arrays[name]

    @torch.no_grad()
    def _read(self, positions: Sequence[int], parts: Tensors, minus: Tensors | None = None) -> None:
        """Fills `parts` with the weights, in all the precision that they are kept in, or with differences."""
        work = []
        for index, (position, part) in enumerate(zip(positions, parts)):
            (storage, param), master = self._owned[position], None
            if storage.master_weights and dtype_name(param.dtype) in SIXTEEN_BIT:
                form = param_format(dtype_name(param.dtype), storage)
                master = self._state(position).get(form.slots[1].name)  # the first step makes one
            if master is not None:
                arrays = {"part": part, "param": param, form.slots[1].name: master.to(param.device)}
                value = form.load()
                if minus is not None:
                    arrays["minus"], value = minus[index], value - Format("minus", "float32").load()
                buffers = {name: TORCH.describe(array, name) for name, array in arrays.items()}
                program = assignment(Format("part", "float32"), value.node, "float32")
                work.append(Task(program, tuple(part.shape), buffers))
            elif minus is None:
                part.copy_(param)
            else:
                torch.sub(param, minus[index], out=part)
        Launch(TORCH, work).run()

    @torch.no_grad()
    def _write(self, now: int) -> None:
        offload = _keywords(self._optimizer, self._optimizer.param_groups[0]).step_options.offload
        values: list[Any] = [None] * len(self._owned)
        states = [self._state(position) for position in range(len(values))]
        for bucket in self._buckets:
            for position, part in zip(bucket.positions, bucket.results):
                values[position] = part
                storage, param = self._owned[position]
                if storage.stochastic_rounding and dtype_name(param.dtype) in SIXTEEN_BIT:
                    if position not in self._steps:
                        device = "cpu" if offload else part.device
                        self._steps[position] = torch.zeros((), dtype=torch.float64, device=device)
                    # Noise is keyed on the step. The local step's own noise, used twice, would be a bias.
                    states[position]["step"] = self._steps[position].fill_(now % 2**30 - 2**30)
        self._updater.step(self._groups, values, states, self._store, StepOptions(offload=offload))
