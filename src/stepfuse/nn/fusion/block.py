"""Answers a module's calls: by its captured graph, or else by its own code, whose children then get a turn.

The choice depends on the module and its arguments alone, never on who calls it or whether autograd records.
So training, recomputation and evaluation round alike.
"""

import contextlib
import dis
import functools
import inspect
import weakref
from collections.abc import Collection
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from stepfuse import backends
from stepfuse.bridge.tensors import private, private_capture
from stepfuse.bridge.tensors.private_capture import CALL, REPLICATE
from stepfuse.nn.fused import PLAIN
from stepfuse.nn.fusion import caches
from stepfuse.nn.fusion.backend import Notes, SameMasks, is_torch_patched
from stepfuse.nn.fusion.capture import NO_GAIN, TURNED_OFF, Capture, Uncapturable
from stepfuse.nn.routing import has_kernels

_FEWEST = 1 << 14  # elements in an input; with fewer, calling a kernel costs what it saves
_MOST_MODULES = 200  # in one graph
_MOST_REMEMBERED = 64
_METHODS = frozenset({FunctionType, staticmethod, classmethod, property})
_FACTORIES = frozenset({"rand", "randn", "randint", "randperm", "tensor", "from_numpy", "zeros", "empty"})
_TORCHS_ERRORS = frozenset({"Exception", "RuntimeError", "LinAlgError", "OutOfMemoryError"})


def _is_large(input: Tensor) -> bool:
    """On a CPU, rows of under 512 need up to four times as many elements: they bring less other work."""
    width = 512 if input.is_cuda else max((128, *input.shape[-1:]))
    return input.numel() * min(width, 512) >= 512 * _FEWEST


class Captures(dict[Any, Capture]):
    """Those of one model, by the classes and the parameters' shapes of a block. A copy starts afresh."""

    def __missing__(self, key: Any) -> Capture:
        return self.setdefault(key, Capture())

    def __reduce__(self) -> tuple[Any, ...]:
        return Captures, ()


class Block:
    """Stands where `Module.compile` would put its function. It holds its module weakly, so `del` frees that.

    Attributes:
        outcome: What the last call's graph did, or why there was none.
    """

    def __init__(self, module: nn.Module, captures: Captures) -> None:
        self._module, self._captures = weakref.ref(module), captures
        self.outcome: Notes | str = "it has not run yet, and is captured when it does"
        self._has_opened = self._is_checkpointed = False
        self._shapes: list[torch.Size] = []
        self._past: dict[Any, Capture | str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self._module(), self._captures)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if torch.compiler.is_dynamo_compiling():
            return private_capture.call_with_hooks(module, args, kwargs)
        own = vars(module)
        if "forward" in own:
            self._open(module, "its forward has been replaced")
        elif not (private_capture.has_hooks(module) or private_capture.has_global_hooks()):
            return self._forward(*args, **kwargs)
        # The module's own hooks, such as FSDP's, stay outside the graph. torch runs them round `forward`.
        own.setdefault("forward", self._forward)
        try:
            return private_capture.call_with_hooks(module, args, kwargs)
        finally:
            self._restore_forward(module)

    def _restore_forward(self, module: nn.Module) -> None:
        if vars(module).get("forward") == self._forward:
            vars(module).pop("forward", None)

    def _open(self, module: nn.Module, reason: str) -> str:
        """Gives the module's children a turn, if they could gain from one."""
        if not self._has_opened and reason not in (NO_GAIN, TURNED_OFF):
            self._has_opened = True
            for child in module.children():
                place(child, self._captures)
        self.outcome = reason
        return reason

    def _unsuitable(self, module: nn.Module, inputs: list[Tensor]) -> str | None:
        """Why these inputs are for torch, if they are."""
        if not inputs:
            return self._open(module, "it is given no activations")
        if not (any(map(_is_large, inputs)) or backends.forced()):
            return "its inputs are too small for kernels to pay"
        first = inputs[0]
        if not private.is_plain(first) or first.dtype is torch.float64:
            return "its input is not ordinary memory of 16 or 32 bits"
        if not (first.is_cpu or (first.is_cuda and has_kernels(first.device))):
            return f"our kernels do not run on {first.device}"
        return None

    def _as_before(self, call: Any) -> Capture | str | None:
        """A checkpoint's second run must save and draw what its first did, though a hook has come or gone."""
        if private.backward_pass() < 0 or private_capture.has_function_mode():
            return None
        return self._past.get(call) or self._past.get(None, "it ran in backward alone")

    def _remember(self, call: Any, choice: Any) -> Any:
        """Once there have been checkpoints, other calls are not kept, since they might hide one."""
        may_be_recomputed = private_capture.may_be_recomputed()
        self._is_checkpointed |= may_be_recomputed
        if may_be_recomputed or not self._is_checkpointed:
            if len(self._past) > _MOST_REMEMBERED:
                self._past.clear()
            self._past[call] = self._past[None] = choice
        return choice

    def _choose(self, within: list[nn.Module], values: list[Any]) -> Capture | str:
        """The graphs for this call, or the reason that it has none."""
        module, *parts = within
        if private.has_dispatch_mode() or private.has_forward_mode() or private_capture.has_function_mode():
            return "a mode, such as a FLOP counter, was watching its operators"
        if is_torch_patched():
            return "one of torch's layers has been replaced"
        if any(map(private_capture.has_hooks, parts)) or (parts and private_capture.has_global_hooks()):
            return self._open(module, "a module within it has a hook")
        if (cache := caches.find_cache(values)) is not None and not caches.can_wait(cache, module):
            return self._open(module, "it reads from a cache")
        self._shapes = self._shapes or [param.shape for param in module.parameters()]
        capture = self._captures[(*map(type, within), *self._shapes)]
        failure = capture.failures and capture.failures.get(_kind(module, values))
        return self._open(module, failure) if failure else capture

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        self._restore_forward(module)
        if private.is_in_compiled_code() or private.is_jit_tracing() or private.has_transform():
            return module.forward(*args, **kwargs)
        values = [*args, *kwargs.values()]
        inputs = [value for value in values if type(value) in PLAIN and value.is_floating_point()]
        if reason := self._unsuitable(module, inputs):
            self.outcome = reason
            return module.forward(*args, **kwargs)
        within = private_capture.modules_within(module)
        call = inputs[0].data_ptr(), *[value for value in values if type(value) in (bool, str)]
        before = self._as_before(call)
        choice = before or self._remember(call, self._choose(within, values))
        if isinstance(choice, str):
            self.outcome = choice
            return module.forward(*args, **kwargs)
        run, cache = functools.partial(self._run, choice, within), caches.find_cache(values)
        try:
            return run(args, kwargs) if cache is None else caches.filled_afterwards(cache, run, args, kwargs)
        except Uncapturable as error:
            reason = self._open(module, str(error))
        if before is None:
            self._remember(call, reason)
        # A reentrant checkpoint's first run records no gradients, so it may have had a graph.
        with contextlib.nullcontext() if before is None else SameMasks():
            output = module.forward(*args, **kwargs)  # if the call is wrong, this raises, and that is all
        if reason != TURNED_OFF:
            choice.failures[_kind(module, values)] = reason
        return output

    def _run(self, capture: Capture, within: list[nn.Module], args: Any, kwargs: Any) -> Any:
        classes = {base: None for kind in dict.fromkeys(map(type, within)) for base in kind.__mro__}
        del classes[nn.Module], classes[object]
        methods = [item for kind in classes for item in vars(kind).values() if type(item) in _METHODS]
        output, notes = capture.run(within[0], methods, args, kwargs)
        self.outcome = notes or "Dynamo found no work in it"
        return output


def _kind(module: nn.Module, values: list[Any]) -> tuple[Any, ...]:
    """Calls of one kind are taken to fail alike."""
    tensors = [(value.dtype, value.device) for value in values if isinstance(value, Tensor)]
    return module.training, *map(type, values), *tensors


class _Copier:
    """Looks after a fused module's copies. `copy.copy` and `DataParallel` give unfused ones, of their own."""

    def __init__(self, module: nn.Module | None, captures: Captures) -> None:
        self._captures = captures
        self._module: Any = type(None) if module is None else weakref.ref(module)
        if module is not None:  # a shallow copy can outlive the module
            vars(module).update({CALL: Block(module, captures), REPLICATE: self})

    def __reduce__(self) -> tuple[Any, ...]:
        """torch leaves the block out of a deep copy or a pickle, so this puts a new one in."""
        return _Copier, (self._module(), self._captures)

    def __call__(self) -> nn.Module:
        module = self._module()
        replica = getattr(type(module), REPLICATE)(module)
        remove(replica)
        return replica


def block_of(module: nn.Module) -> Block | None:
    block = vars(module).get(CALL)
    return block if isinstance(block, Block) else None


def remove(module: nn.Module) -> None:
    if block_of(module) is not None:
        del vars(module)[CALL]
    if isinstance(vars(module).get(REPLICATE), _Copier):
        del vars(module)[REPLICATE]


def _is_stack(module: nn.Module) -> bool:
    """Whether this is a container of blocks, which can share one graph."""
    if not isinstance(module, (nn.ModuleList, nn.Sequential, nn.ModuleDict)):
        return False
    kinds = [type(child) for child in module.children() if next(child.children(), None) is not None]
    is_list_of_one = isinstance(module, nn.ModuleList) and len(kinds) == len(module) == 1
    return len(set(kinds)) < len(kinds) or is_list_of_one


@functools.lru_cache(maxsize=1024)
def _obstacle(owner: Any, function: Any, depth: int = 3) -> str | None:
    """What a method, or a function that it names, does that Dynamo would capture but a graph would change."""
    is_cached, function = hasattr(function, "cache_info"), inspect.unwrap(function)
    if not (inspect.isfunction(function) and depth) or str(function.__module__).startswith("torch."):
        return None
    names, steps = function.__code__.co_names, {step.opname for step in dis.get_instructions(function)}
    if ("range" in names or "unbind" in names) and "FOR_ITER" in steps:
        return "it loops in Python, which a graph would unroll"
    if is_cached and _FACTORIES.intersection(names):
        return f"a graph would ignore the cache of {function.__name__}"
    if "environ" in names or "getenv" in names:
        return "it reads the environment, which a graph would do only once"
    if _TORCHS_ERRORS.intersection(names) and steps & {"CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"}:
        return "it catches torch's errors, which a graph cannot"
    named = filter(
        inspect.isroutine, [getattr(owner, name, function.__globals__.get(name)) for name in names]
    )
    return next(filter(None, [_obstacle(owner, item, depth - 1) for item in named]), None)


def why_not_whole(module: nn.Module, heads: Collection[nn.Module] = ()) -> str | None:
    """Why only parts of a module are captured, or None if all of it can be."""
    within = list(module.modules())
    is_container = type(module).forward is nn.Module.forward
    if is_container or any(map(_is_stack, within)) or len(within) > _MOST_MODULES:
        return "its own code runs as written, round its blocks"
    if any(item in heads for item in within):
        return "its own code runs as written, round the loss head"
    if any(map(_is_compiled_elsewhere, within)):
        return "torch compiles it, or a part of it"
    kinds: list[Any] = list(map(type, within))
    return next(filter(None, [_obstacle(kind, kind.forward) for kind in kinds]), None)


def _is_compiled_elsewhere(module: nn.Module) -> bool:
    has_own_call = vars(module).get(CALL) is not None and block_of(module) is None
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return has_own_call or is_scripted or private_capture.is_compiled_wrapper(module)


def place(module: nn.Module, captures: Captures, heads: Collection[nn.Module] = ()) -> None:
    """Makes blocks of the largest parts of a module that can be captured whole."""
    if _is_compiled_elsewhere(module) or block_of(module) is not None:
        return
    if why_not_whole(module, heads) is None:
        _Copier(module, captures)
    else:
        for child in module.children():
            place(child, captures, heads)
