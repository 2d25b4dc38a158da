"""Keeps transformers' key-value cache out of a captured block.

A model makes one even in training. Each block indexes it by its own number, so Dynamo would capture each
apart. But an empty cache only returns what it is given, and can be filled once the block has run.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

_LIBRARY = "transformers.cache_utils"


def find_cache(values: Iterable[Any]) -> Any:
    """The cache among a call's arguments, or None."""
    library = sys.modules.get(_LIBRARY)
    return library and next((value for value in values if isinstance(value, library.Cache)), None)


def _is_empty_at(cache: Any, index: int) -> bool:
    if index >= len(cache.layers):
        return True
    is_plain = type(cache.layers[index]).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer")
    return is_plain and not cache.get_seq_length(index)


def can_wait(cache: Any, module: nn.Module) -> bool:
    """Whether the cache is an ordinary one that holds nothing for this module."""
    if type(cache) is not sys.modules[_LIBRARY].DynamicCache or not hasattr(cache, "layers"):
        return False
    indices = {vars(item).get("layer_idx") for item in module.modules()} - {None}
    return all(type(index) is int and _is_empty_at(cache, index) for index in indices or {0})


@functools.cache
def _waiting_kind(base: Any) -> type:
    class Waiting(base):
        """It has no layers, so a block that does more with its cache than update it once is not captured."""

        def __init__(self) -> None:
            self.given: tuple[Any, ...] | None = None

        def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            if self.given is not None:
                raise NotImplementedError("it updates its cache twice")
            self.given = (keys, values, layer_idx, args, kwargs)
            return keys, values

    return Waiting


def filled_afterwards(cache: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`run(args, kwargs)`, with the cache's update put off until it has returned."""
    waiting = _waiting_kind(cache.__class__)()
    args = tuple([waiting if value is cache else value for value in args])
    output = run(args, {name: waiting if value is cache else value for name, value in kwargs.items()})
    if waiting.given is not None:
        keys, values, index, args, kwargs = waiting.given
        if not _is_empty_at(cache, index):
            raise RuntimeError(f"A fused block added to another's cache, layer {index}. Call sf.nn.unfuse.")
        cache.update(keys, values, index, *args, **kwargs)
    return tuple([cache if item is waiting else item for item in output]) if type(output) is tuple else output
