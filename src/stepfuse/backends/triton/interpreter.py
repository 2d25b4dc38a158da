"""Runs a kernel's text on host memory, in Triton's interpreter. All use of its private names is here."""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from stepfuse import forks
from stepfuse.backends.triton.compiler import Launcher, define
from stepfuse.backends.triton.operators import LIBRARY_FUNCTIONS, Source
from stepfuse.ir.dtypes import numpy_dtype

_TYPES = {
    "i64": (tl.int64, np.int64),
    "fp64": (tl.float64, np.float64),
    "*i64": (tl.pointer_type(tl.int64), np.uint64),
    "*fp64": (tl.pointer_type(tl.float64), np.uint64),
}
_RENAMED: dict[str, Any] = {
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "pow": np.power,
    "atan2": np.arctan2,
}
# The interpreter patches Triton's modules while it runs.
_TURN = forks.Lock()


def _library_call(name: str, *args: Any) -> Any:
    data = (_RENAMED.get(name) or getattr(np, name))(*(arg.handle.data for arg in args))
    shaped = (
        tl.block_type(tl.float64, list(data.shape)) if any(len(arg.shape) for arg in args) else tl.float64
    )
    return tl.tensor(TensorHandle(data, tl.float64), shaped)


def _bfloat_bits(x: Any) -> Any:
    """The interpreter's own conversion does not round to nearest."""
    words = x.handle.data.astype(numpy_dtype("bfloat16")).view(np.uint16).astype(np.uint32)
    return tl.tensor(TensorHandle(words, tl.uint32), x.to(tl.uint32, bitcast=True).type)


_NAMES = {
    "bfloat_bits": _bfloat_bits,
    "quotient": lambda a, b: a / b,
    "root": lambda x: tl.sqrt(x),  # looked up late, since the interpreter replaces it
    "jit": InterpretedFunction,
    # The interpreter has no libdevice, and reduces element by element with any combiner but its own.
    "libdevice": SimpleNamespace(**{n: functools.partial(_library_call, n) for n in LIBRARY_FUNCTIONS}),
    "add": tl.standard._sum_combine,
    "larger": tl.standard._elementwise_max,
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
        with _TURN, np.errstate(all="ignore"):
            kernel[(instances,)](
                *(_scalar(v, kind) for v, (_, kind) in zip(arguments, source.signature, strict=True))
            )

    return launch
