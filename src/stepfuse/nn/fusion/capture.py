"""Captures a module's `forward` whole, with Dynamo, or says why it cannot be.

Nothing is shared with other users of Dynamo. Each graph is kept on a code object of our own, no graph is
broken, so no other frame is compiled, and our settings last only while one is captured.
"""

import contextlib
import gc
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from stepfuse.bridge.tensors import private_capture
from stepfuse.nn.fused import PLAIN
from stepfuse.nn.fusion import backend
from stepfuse.nn.fusion.backend import Notes

NO_GAIN = "it has no work that a kernel of ours would speed up"
TURNED_OFF = "Dynamo is turned off"
_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # a counter or a layer's number becomes an argument of the graph
    "optimize_ddp": False,  # gradients arrive one by one anyway
    "rewrite_assert_with_torch_assert": False,  # on a GPU, that kind of assertion cannot be caught
    "run_gc_after_compile": False,  # it would make the rest of the garbage old
    "skip_fsdp_guards": False,  # a sharded block's attributes can change too
    "skip_nnmodule_hook_guards": False,  # a block may call a module that is none of its own
    "trace_numpy": False,  # NumPy's code stays NumPy's
    "suppress_errors": False,
}
_MOST_GRAPHS = 32
_MOST_NODES = 2000  # more come from a loop over time, which would be captured again at each length
_MISSED = object()
_numbers = itertools.count()
_running = threading.local()  # a graph leaves its `notes` here as it begins


class Uncapturable(Exception):
    """Says why. None of the module's code has run."""


def _require_own_program(graph: fx.Graph) -> None:
    """Dynamo rewrites a custom autograd function's backward, which then has no derivative."""
    for node in graph.nodes:
        if (inner := private_capture.checkpointed(node)) is not None:
            _require_own_program(inner.graph)
        elif private_capture.is_higher_order(node):
            raise Uncapturable(f"it calls {node.target}")
    if len(graph.nodes) > _MOST_NODES:
        raise Uncapturable("it is too long")


def _compile(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    for value in example_inputs:
        if isinstance(value, Tensor) and type(value) not in PLAIN:
            raise Uncapturable(f"it reads a {type(value).__name__}")
    _require_own_program(module.graph)
    private_capture.guard_tensor_methods()
    notes: Notes = {}
    function = backend.rewrite(module, notes)
    if all(flag is False for flag in notes.values()):
        raise Uncapturable(NO_GAIN)

    def run(*args: Any) -> Any:
        _running.notes = notes
        return function(*args)

    return run


def _forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module.forward(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else _MISSED


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    """Dynamo's garbage holds the module and its arguments. It is kept young, which is quick to collect."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(), private_capture.dynamo_settings(_SETTINGS):
            warnings.simplefilter("ignore")  # Dynamo warns of its own doings, and fails if they are errors
            yield
    finally:
        if was_collecting:
            gc.enable()
        gc.collect(1)


def _explained(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, Uncapturable) else f"Dynamo cannot capture it: {line[:100]}"


class Capture:
    """The graphs of the modules that have one structure.

    The oldest graph that fits a call runs it. Dynamo would take the latest, such as one for any length, and
    a checkpoint's second run could then save other tensors than its first.

    Attributes:
        failures: For each kind of call that could not be captured, the reason.
    """

    def __init__(self) -> None:
        self._name = f"block{next(_numbers)}"  # under it, Dynamo remembers which sizes have changed
        self._graphs: list[tuple[list[Any], Callable[..., Any]]] = []
        self.failures: dict[Any, str] = {}

    def run(self, module: nn.Module, methods: list[Any], args: Any, kwargs: Any) -> tuple[Any, Notes | None]:
        """What `forward` returns, and what its graph did. Dynamo would not notice that `methods` changed."""
        _running.notes = None
        with private_capture.outside_dispatch_modes():
            for own, graph in self._graphs:
                if own == methods and (output := graph(module, args, kwargs)) is not _MISSED:
                    return output, _running.notes
            return self._capture(module, methods, args, kwargs), _running.notes

    def _capture(self, module: nn.Module, methods: list[Any], args: Any, kwargs: Any) -> Any:
        if len(self._graphs) >= _MOST_GRAPHS:
            raise Uncapturable("it changes too often to be captured")
        function = FunctionType(_forward.__code__.replace(co_name=self._name), globals())
        try:
            with _capturing():
                graph = private_capture.without_compiling(function)
                output = torch.compile(function, backend=_compile, fullgraph=True)(module, args, kwargs)
        except Exception as error:
            if _running.notes is None:
                raise Uncapturable(_explained(error)) from None
            self._graphs.append((methods, graph))  # it has begun, so the error is the model's own
            raise
        if output is _MISSED:
            raise Uncapturable(TURNED_OFF)
        self._graphs.append((methods, graph))
        return output
