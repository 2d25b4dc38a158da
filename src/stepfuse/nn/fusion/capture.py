"""Captures a module's `forward` whole, with Dynamo, or says why it cannot be.

Nothing is shared with other users of Dynamo. Graphs are kept on a code object of our own, no graph is broken,
so no other frame is compiled, and our settings last for one call.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from stepfuse.bridge.tensors.private_capture import (
    checkpointed,
    dynamo_settings,
    is_higher_order,
    outside_dispatch_modes,
)
from stepfuse.nn.fusion import backend
from stepfuse.nn.fusion.backend import Notes

_SETTINGS = {
    "recompile_limit": 256,  # for all the blocks of a class together; each has a limit of its own
    "allow_unspec_int_on_nn_module": True,  # a counter or a layer's number becomes an argument of the graph
    "optimize_ddp": False,  # gradients arrive one by one anyway
    "trace_numpy": False,  # NumPy's code stays NumPy's
    "suppress_errors": False,
}
_MOST_NODES = 2000  # more come from a loop over time, which would be captured again at each length
_numbers = itertools.count()


class Uncapturable(Exception):
    """Says why. None of the module's code has run."""


class _Call(threading.local):
    """What the back end and its graphs tell the call that is in progress."""

    notes: Notes | None = None
    has_compiled = False


_call = _Call()


def _require_own_program(graph: fx.Graph) -> None:
    """Dynamo rewrites a custom autograd function's backward, which then has no derivative."""
    for node in graph.nodes:
        if (inner := checkpointed(node)) is not None:
            _require_own_program(inner.graph)
        elif is_higher_order(node):
            raise Uncapturable(f"it calls {node.target}")
    if len(graph.nodes) > _MOST_NODES:
        raise Uncapturable("it is too long")


def _compile(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    for value in example_inputs:
        if isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter):
            raise Uncapturable(f"it reads a {type(value).__name__}")
    _require_own_program(module.graph)
    notes: Notes = {}
    function = backend.rewrite(module, notes)
    _call.has_compiled = True

    def run(*args: Any) -> Any:
        _call.notes = notes
        return function(*args)

    return run


def _forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise Uncapturable("Dynamo is turned off")
    return module.forward(*args, **kwargs)


def _explained(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, Uncapturable) else f"Dynamo cannot capture it: {line[:100]}"


class Capture:
    """The graphs of the modules that have one structure.

    Attributes:
        failures: For each kind of call that could not be captured, the reason.
    """

    def __init__(self) -> None:
        code = _forward.__code__.replace(co_name=f"block{next(_numbers)}")
        self._compiled = torch.compile(FunctionType(code, globals()), backend=_compile, fullgraph=True)
        self.failures: dict[Any, str] = {}
        self._has_run = False

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Notes | None, bool]:
        """What `forward` returns, what its graph did, and whether that graph is new."""
        if self._has_run:
            with contextlib.suppress(Uncapturable):
                return self._attempt(module, args, kwargs)
        self._has_run = True
        # Dynamo warns of its own doings as it captures, and fails if the program makes warnings errors.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self._attempt(module, args, kwargs)

    def _attempt(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Notes | None, bool]:
        _call.notes, _call.has_compiled = None, False
        try:
            with dynamo_settings(**_SETTINGS), outside_dispatch_modes():
                output = self._compiled(module, args, kwargs)
        except Exception as error:
            if _call.notes is not None:  # the graph has begun, so the error is the model's own
                raise
            raise Uncapturable(_explained(error)) from None
        return output, _call.notes, _call.has_compiled
