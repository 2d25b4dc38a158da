"""Answers a module's calls: by its captured graph, or else by its own code, whose children then get a turn.

The choice depends on the module and its arguments alone, never on who calls it or whether autograd records.
So training, recomputation and evaluation round alike.
"""

from __future__ import annotations

import dis
import functools
import inspect
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from stepfuse import backends
from stepfuse.bridge.tensors import private, private_capture
from stepfuse.bridge.tensors.private_capture import CALL, REPLICATE
from stepfuse.nn.fused import PLAIN
from stepfuse.nn.fusion import caches
from stepfuse.nn.fusion.backend import Notes
from stepfuse.nn.fusion.capture import Capture, Uncapturable

_FEWEST = 1 << 14  # elements in a module's largest input; with fewer, calling a kernel costs what it saves
_MOST_GRAPHS = 24  # that one module may ask for
_MOST_MODULES = 200  # in one graph
_MOST_REMEMBERED = 64


class Captures(dict[Any, Capture]):
    """Those of one model, by the code and the parameters' shapes of a block. A copy starts afresh."""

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
        self._graphs, self._has_opened = 0, False
        self._shapes: list[torch.Size] = []
        self._past: dict[int | None, Capture | str] = {}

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
        """Gives the module's children a turn."""
        if not self._has_opened:
            self._has_opened = True
            for child in module.children():
                place(child, self._captures)
        self.outcome = reason
        return reason

    def _unsuitable(self, module: nn.Module, inputs: list[Tensor]) -> str | None:
        """Why these inputs are for torch, if they are."""
        if not inputs:
            return self._open(module, "it is given no activations")
        if max(map(Tensor.numel, inputs)) < _FEWEST and not backends.forced():
            return "its inputs are too small for kernels to pay"
        if not (private.is_plain(inputs[0]) and (inputs[0].is_cpu or inputs[0].is_cuda)):
            return "its input is not ordinary memory on a CPU or on CUDA"
        return None

    def _as_before(self, input: Tensor) -> Capture | str | None:
        """A checkpoint's second run must save and draw what its first did, though a hook has come or gone."""
        if private.backward_pass() < 0:
            return None
        return self._past.get(input.data_ptr()) or self._past.get(None, "it ran in backward alone")

    def _remember(self, input: Tensor, choice: Any) -> Any:
        if len(self._past) > _MOST_REMEMBERED:
            self._past.clear()
        self._past[input.data_ptr()] = self._past[None] = choice
        return choice

    def _choose(self, module: nn.Module, values: list[Any]) -> Capture | str:
        """The graphs for this call, or the reason that it has none."""
        if private.has_dispatch_mode() or private.has_forward_mode():
            return "a dispatch mode or forward mode was watching"
        if self._graphs >= _MOST_GRAPHS:
            return self._open(module, "it changes too often to be captured")
        forwards = private_capture.forwards_within(module)
        if forwards is None or (len(forwards) > 1 and private_capture.has_global_hooks()):
            return self._open(module, "a module within it has a hook")
        if (cache := caches.find_cache(values)) is not None and not caches.can_wait(cache, module):
            return self._open(module, "it reads from a cache")
        self._shapes = self._shapes or [param.shape for param in module.parameters()]
        capture = self._captures[(*forwards, *self._shapes)]
        failure = capture.failures and capture.failures.get(_kind(module, values))
        return self._open(module, failure) if failure else capture

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        self._restore_forward(module)
        if private.is_in_compiled_code() or private.is_jit_tracing() or private.has_transform():
            return module.forward(*args, **kwargs)
        values = [*args, *kwargs.values()]
        inputs = [value for value in values if type(value) in PLAIN and value.is_floating_point()]
        choice = self._unsuitable(module, inputs) or self._as_before(inputs[0])
        choice = choice or self._remember(inputs[0], self._choose(module, values))
        if isinstance(choice, str):
            self.outcome = choice
            return module.forward(*args, **kwargs)
        run, cache = functools.partial(self._run, choice, module), caches.find_cache(values)
        try:
            return run(args, kwargs) if cache is None else caches.filled_afterwards(cache, run, args, kwargs)
        except Uncapturable as error:
            reason = self._remember(inputs[0], self._open(module, str(error)))
        output = module.forward(*args, **kwargs)  # if the call itself is wrong, this raises, and that is all
        choice.failures[_kind(module, values)] = reason
        return output

    def _run(self, capture: Capture, module: nn.Module, args: Any, kwargs: Any) -> Any:
        output, notes, is_new = capture.run(module, args, kwargs)
        self.outcome = "Dynamo found no work in it" if notes is None else notes
        self._graphs += is_new
        return output


def _kind(module: nn.Module, values: list[Any]) -> tuple[Any, ...]:
    """Calls of one kind are taken to fail alike."""
    return module.training, *map(type, values)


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
    return len(set(kinds)) < len(kinds) or (
        isinstance(module, nn.ModuleList) and len(kinds) == len(module) == 1
    )


@functools.lru_cache(maxsize=1024)
def _counts_steps(function: Any, depth: int = 3) -> bool:
    """Whether a function, or one that it names, loops over a `range`, as a recurrence over time does."""
    function = inspect.unwrap(function)
    if not (inspect.isfunction(function) and depth) or function.__module__.startswith("torch."):
        return False
    names = function.__code__.co_names
    if {"range", "unbind"}.intersection(names) and any(
        op.opname == "FOR_ITER" for op in dis.get_instructions(function)
    ):
        return True
    owner = function.__globals__.get(function.__qualname__.partition(".")[0])
    named = [getattr(owner, name, None) or function.__globals__.get(name) for name in names]
    return any(_counts_steps(item, depth - 1) for item in named if inspect.isfunction(item))


def why_not_whole(module: nn.Module, heads: Collection[nn.Module] = ()) -> str | None:
    """Why only parts of a module are captured, or None if all of it can be."""
    within = list(module.modules())
    if (
        type(module).forward is nn.Module.forward
        or any(map(_is_stack, within))
        or len(within) > _MOST_MODULES
    ):
        return "its own code runs as written, round its blocks"
    if any(item in heads for item in within):
        return "its own code runs as written, round the loss head"
    if any(map(is_compiled_elsewhere, within)):
        return "torch compiles it, or a part of it"
    if any(_counts_steps(type(item).forward) for item in within):
        return "it loops in Python, which a graph would unroll"
    return None


def is_compiled_elsewhere(module: nn.Module) -> bool:
    has_own_call = vars(module).get(CALL) is not None and block_of(module) is None
    return (
        has_own_call
        or isinstance(module, torch.jit.ScriptModule)
        or private_capture.is_compiled_wrapper(module)
    )


def place(module: nn.Module, captures: Captures, heads: Collection[nn.Module] = ()) -> None:
    """Makes blocks of the largest parts of a module that can be captured whole."""
    if is_compiled_elsewhere(module) or block_of(module) is not None:
        return
    if why_not_whole(module, heads) is None:
        _Copier(module, captures)
    else:
        for child in module.children():
            place(child, captures, heads)
