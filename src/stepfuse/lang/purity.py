"""Catches a traced function that draws random numbers from another library.

The function runs once, so such a number would silently become a constant of the kernel.
"""

from __future__ import annotations

import ctypes
import pickle
import random
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepfuse.ir.graph import Node, walk

_TRIALS = 8
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def _generator_states(function: Callable[..., Any]) -> list[Any]:
    """The states of the libraries' global generators, and of those that the function names."""
    states = [random.getstate(), pickle.dumps(np.random.get_state(legacy=False))]
    if (torch := sys.modules.get("torch")) is not None:
        words = torch.default_generator.get_state()  # read without operators, which a tracer would catch
        states.append(ctypes.string_at(words.data_ptr(), words.nbytes))
    if hasattr(function, "__code__"):
        named = [function.__globals__.get(name) for name in function.__code__.co_names]
        named += captured(function)
        states += [pickle.dumps(item) for item in named if isinstance(item, _GENERATORS)]
    return states


def captured(function: Callable[..., Any]) -> list[Any]:
    """What a function holds of the scope in which it was made."""
    values = list(getattr(function, "__defaults__", None) or ())
    for cell in getattr(function, "__closure__", None) or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the variable has not been assigned
            continue
    return values


def _outline(outputs: Mapping[Any, Node]) -> list[str]:
    return [repr(value.attr) if value.op == "const" else value.op for value in walk(outputs.values())]


def without_foreign_randomness(
    trace: Callable[[], dict[Any, Node]], function: Callable[..., Any]
) -> dict[Any, Node]:
    """The result of `trace()`. It is repeated only if a generator has moved, or a literal has many digits."""
    before = _generator_states(function)
    outputs = trace()
    has_drawn, outline = _generator_states(function) != before, _outline(outputs)
    trials = _TRIALS if has_drawn else 1 if any(len(item) > 15 for item in outline) else 0
    # Another thread may be the one that draws, and then only a difference proves anything.
    is_certain = has_drawn and threading.active_count() == 1
    if is_certain or any(_outline(trace()) != outline for _ in range(trials)):
        raise TypeError(
            f"{getattr(function, '__name__', function)} draws random numbers from np.random, random or "
            "torch, or reads something else that changes. It runs only once, so the value would become a "
            "constant. Write sf.rand() or sf.randn(), or pass the value in as an argument."
        )
    return outputs
