"""Runs a kernel's text on host memory, in Triton's interpreter. All use of its private names is here."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from stepfuse import forks
from stepfuse.backends.triton.launch import Launcher, define
from stepfuse.backends.triton.source import Source
from stepfuse.ir.dtypes import numpy_dtype
from stepfuse.ir.graph import MATH_FUNCTIONS
from stepfuse.ir.interpreter import HOST

_TYPES = {
    "i64": (tl.int64, np.int64),
    "fp64": (tl.float64, np.float64),
    "*i64": (tl.pointer_type(tl.int64), np.uint64),
    "*fp64": (tl.pointer_type(tl.float64), np.uint64),
}
# The interpreter patches Triton's modules while it runs.
_TURN = forks.Lock()


def _like(model: Any, data: np.ndarray) -> Any:
    """A tensor with a model's type and shape."""
    return tl.tensor(TensorHandle(data.reshape(model.handle.data.shape), model.dtype), model.type)


def _library_call(name: str, *args: Any) -> Any:
    function: Any = {"erf": HOST.erf, "pow": np.power, "atan2": np.arctan2}.get(name) or getattr(np, name)
    return _like(args[0] + args[-1], function(*(arg.handle.data for arg in args)))


def _bfloat_bits(x: Any) -> Any:
    words = x.handle.data.astype(numpy_dtype("bfloat16")).view(np.uint16).astype(np.uint32)
    return _like(x.to(tl.uint32, bitcast=True), words)


# The interpreter has no libdevice, does not round to the nearest bfloat16, drops NaNs from a maximum, and
# reduces element by element with any combiner but its own.
_NAMES = {
    "jit": InterpretedFunction,
    "libdevice": SimpleNamespace(**{name: functools.partial(_library_call, name) for name in MATH_FUNCTIONS}),
    "bfloat_bits": _bfloat_bits,
    "add": tl.standard._sum_combine,
    "largest": lambda x, axis: _like(tl.reduce(x, axis, tl.standard._sum_combine), x.handle.data.max(axis)),
    "quotient": lambda a, b: a / b,
    "root": lambda x: tl.sqrt(x),  # looked up late, since the interpreter replaces it
}


def _scalar(value: float, kind: str) -> Any:
    """A plain int would get the narrowest type that holds it, and not the signature's."""
    dtype, held = _TYPES[kind]
    return tl.tensor(TensorHandle(np.array([value], held), dtype), dtype)


def load(source: Source) -> Launcher:
    """The kernel as a function that has finished when it returns."""
    kernel = define(source.text, _NAMES)[source.name]
    kernel.rewrite()  # reads the text back now, while it is sure to be on file

    def launch(instances: int, stream: int, arguments: tuple[float, ...]) -> None:
        given = [_scalar(value, kind) for value, (_, kind) in zip(arguments, source.signature, strict=True)]
        with _TURN, np.errstate(all="ignore"):
            kernel[(instances,)](*given)

    return launch
