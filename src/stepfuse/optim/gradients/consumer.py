"""Takes each gradient as autograd finishes it, and leaves a stand-in in `.grad`.

Gradients wait in a bucket, so that one launch serves many. A full bucket goes when the next gradient comes,
and the last one when backward ends. By then autograd has let go of them, and DDP has read them.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepfuse import backends
from stepfuse.bridge.tensors import pages, private, private_sharded, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.stand_in import Gradient, StandIn, gradients_of
from stepfuse.compiler.program import Program
from stepfuse.lang.rule_graph import Trace
from stepfuse.runtime.adapter import IRREGULAR
from stepfuse.runtime.batches import Launch
from stepfuse.runtime.cache import Cache
from stepfuse.runtime.tasks import Task
from stepfuse.step.request import Group, TracedGroup

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

SMALLEST_BUCKET = 8 << 20  # bytes
_MOST_BUCKETS = 64  # in a large model they grow, since a launch costs the same whatever its size

Bucket = list[tuple[Tensor, Any]]  # parameters, each with what its `.grad` stands for


class _Hook:
    """Each parameter has one, which it keeps alive. A weak reference to a tensor would forbid swapping it."""

    def __init__(self, param: Tensor) -> None:
        self.consumer: weakref.ref[GradientConsumer] | None = None
        self.identity = private.identity(param)
        param.register_post_accumulate_grad_hook(self)

    @private.untraced_once_imported
    def __call__(self, param: Tensor) -> None:
        consumer = None if self.consumer is None else self.consumer()
        if consumer is not None and consumer.optimizer() is not None and param.grad is not None:
            consumer.take(param)


_hooks: weakref.WeakValueDictionary[int, _Hook] = weakref.WeakValueDictionary()  # by the parameters' ids
_prepared: Cache[Launch] = Cache(1024)


def release(params: Iterable[Tensor]) -> None:
    """Leaves these parameters' gradients in `.grad` again."""
    for param in params if _hooks else ():
        if (hook := _hooks.get(id(param))) is not None:
            hook.consumer = None


def traces_of(groups: Sequence[Group]) -> dict[int, Trace]:
    """The rule's trace for each parameter, by its id."""
    found: dict[int, Trace] = {}
    for group in groups:
        traced = TracedGroup(TORCH, group._replace(inputs=dict.fromkeys(group.rule._inputs, ())))
        by_ndim = {ndim: traced.trace(ndim) for ndim in {param.ndim for param in group.params}}
        found.update({id(param): by_ndim[param.ndim] for param in group.params})
    return found


def _task(program: Program, arrays: Mapping[str, Tensor]) -> Task:
    buffers = {name: TORCH.describe(array, "a gradient", write=False) for name, array in arrays.items()}
    values = buffers["values"]
    return Task(program, values.shape, buffers, shard=buffers.get("param", values).shard)


def launch(work: Sequence[tuple[Program, Mapping[str, Tensor]]], numbers: Mapping[str, Any]) -> None:
    """Runs each program on its arrays, which are named as its slots. A "param" says how they are sharded."""
    values = [array for _, arrays in work for array in arrays.values()]
    addresses, fingerprints = TORCH.fingerprints(values)
    key = (backends.forced(), *[program for program, _ in work], fingerprints.tobytes())
    prepared = _prepared.take(key)
    if prepared is None:
        prepared = Launch(TORCH, [_task(program, arrays) for program, arrays in work], lasting=True)
        if IRREGULAR in fingerprints:  # it reads a copy, as of a conjugated view
            return prepared.run([numbers])
        del prepared.arrays
    prepared.run([numbers], arrays=(values, addresses))
    _prepared.put(key, prepared)


def unshared(bucket: Bucket) -> Bucket:
    """The ordinary tensors in a bucket, but for those that someone else can write, as in a flat buffer."""
    bucket = [(param, own) for param, own in bucket if own.plain is not None and not own.is_lent]
    found = zip(bucket, private.is_shared([own.plain for _, own in bucket]))
    # FSDP2 holds on to its own buffer for a while, but never writes it again.
    return [(param, own) for (param, own), shared in found if not shared or shards.is_distributed(param)]


class GradientConsumer:
    """Takes one optimizer's gradients. Subclasses say what becomes of a bucket."""

    kind: ClassVar[type[Any]]  # of `Gradient`
    stand_in: ClassVar[Any] = StandIn
    # Whether other hooks meet the stand-in. If they could reduce a gradient unseen, replicas might part.
    runs_first: ClassVar[bool] = True
    heap_holes: ClassVar[int] = 0  # freed buckets that stay in the host's memory, to spare page faults

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.optimizer = weakref.ref(optimizer)  # a dropped optimizer must stop at once
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._claimed: dict[int, weakref.ref[_Hook]] = {}  # by the parameters' ids
        self._heap = pages.HeapLimit(self.heap_holes)
        self._passes: set[int] = set()  # the backward passes that have not ended
        self._bucket: dict[Gradient, Tensor] = {}  # with their parameters
        self._filled = self._total = 0  # bytes
        self._place: tuple[torch.device, torch.Stream] | None = None  # of the bucket, unless that is the host
        self._storage: int | None = None  # of the bucket's last gradient

    def claim(self, params: Sequence[Tensor]) -> None:
        """Hooks the parameters that are new to this optimizer. Until then, gradients wait for `step()`."""
        for param in params:
            hook = self._claimed[id(param)]() if id(param) in self._claimed else None
            if hook and hook.consumer and hook.consumer():  # this one, or a newer optimizer's
                continue
            if param.requires_grad and param.is_leaf and not is_lazy(param) and TORCH.table(param) is None:
                hook = _hooks[id(param)] = _hooks.get(id(param)) or _Hook(param)
                hook.consumer, self._claimed[id(param)] = weakref.ref(self), weakref.ref(hook)
                if self.runs_first:
                    private.put_accumulate_hook_first(param, hook)
                self._total += param.numel() * param.element_size()

    def restore_hook(self, param: Tensor) -> bool:
        """Hooks a parameter again if `torch.utils.swap_tensors` has unhooked it, and says whether it had."""
        hook = _hooks.get(id(param))
        if hook is None or hook.identity == private.identity(param):
            return False
        hook.identity = private.identity(param)
        private.reattach_accumulate_hooks(param)
        return True

    def take(self, param: Tensor) -> None:
        """Puts a parameter's gradient in the bucket."""
        with self._lock:
            number = private.backward_pass()
            if number not in self._passes:
                self.begin_pass()
                if number >= 0:  # a pipeline may call FSDP2's hooks by itself
                    self._passes.add(number)
                    private.after_backward(functools.partial(self._end_pass, number))
            gradient = self.adopt(param) if self.wants(param) else None
            if gradient is None:
                return
            device = gradient.device
            place = None if device.type == "cpu" else (device, torch.accelerator.current_stream(device.index))
            is_whole = gradient.plain is not None and type(param) is torch.nn.Parameter
            storage = id(gradient.plain.untyped_storage()) if is_whole else None
            is_full = self._filled >= max(SMALLEST_BUCKET, self._total // _MOST_BUCKETS)
            # Parts of one buffer stay together, since it is freed only when all of them are.
            if place != self._place or (is_full and (storage is None or storage != self._storage)):
                self.flush()
            self._place, self._storage = place, storage
            self._filled += param.numel() * param.element_size()  # of all ranks, so that they agree
            self._bucket[gradient] = param
            gradient.wait()

    def adopt(self, param: Tensor) -> Any:
        """Puts a stand-in in place of a dense gradient, and returns what it stands for."""
        grad: Any = param.grad
        part = grad if type(grad) is Tensor or isinstance(grad, StandIn) else shards.arrived(grad, param)
        if part is None or grad.requires_grad:
            return None
        is_whole = part is grad
        if isinstance(part, StandIn):
            if part.gradient.consumer is self:
                return part.gradient
            part = part.gradient.ordinary()
        if not private.is_plain(part):
            return None
        gradient = self.kind(part.detach(), self, param)
        if is_whole:
            param.grad = self.stand_in(gradient)
        else:
            private_sharded.set_local_part(grad, self.stand_in(gradient))
        return gradient

    @private.untraced_once_imported
    def _end_pass(self, number: int) -> None:
        with self._lock:
            self.flush()
            self._passes.discard(number)

    def flush(self) -> None:
        """Consumes the bucket on the stream that it came on, which under FSDP2 is not the caller's."""
        optimizer = self.optimizer()
        if optimizer is None or not self._bucket:
            return
        with optimizer._updater.turn, TORCH.recording(False):
            found = gradients_of([param.grad for param in self._bucket.values()])  # unless they were dropped
            bucket = [(param, own) for (own, param), now in zip(self._bucket.items(), found) if own is now]
            filled, self._filled, self._bucket = self._filled, 0, {}
            if self._place is None:
                self.consume(optimizer, bucket)
                self._heap.note_freed(filled)
                return
            device, stream = self._place
            with stream:
                self.consume(optimizer, bucket)
            if (current := torch.accelerator.current_stream(device.index)) != stream:
                current.wait_stream(stream)

    def step(self, optimizer: FusedOptimizer, groups: list[Group], params: list[Tensor], grads: Any) -> None:
        """Takes an ordinary step, which reads the gradients where they are kept."""
        self.flush()
        self._passes.clear()
        optimizer._check_gradients(params, grads)
        beside: list[dict[str, Tensor]] = [{}] * len(grads)
        for position, gradient in enumerate(gradients_of(grads)):
            if type(gradient) is self.kind and gradient.plain is None:
                grads[position], beside[position] = gradient.arrays(on_host=bool(optimizer.offload))
            elif grads[position] is not None:
                self.restore_hook(params[position])
        optimizer._updater.step(groups, grads, *optimizer._step_arguments(params), beside)

    def wants(self, param: Tensor) -> bool:
        """Whether to take this parameter's gradient. FSDP1 moves its own out of `.grad` at once."""
        return not private_sharded.is_managed_by_fsdp1(param)

    def consume(self, optimizer: FusedOptimizer, bucket: Bucket) -> None:
        raise NotImplementedError

    def begin_pass(self) -> None:
        """Called at the first gradient of a backward pass."""

    def before(self, action: str) -> None:
        """Called before something that belongs between steps."""
