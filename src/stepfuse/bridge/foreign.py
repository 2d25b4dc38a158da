"""Sees another framework's CPU array as a NumPy array over the same memory."""

from __future__ import annotations

from typing import Any

import numpy as np


def as_numpy(array: Any, name: str, write: bool) -> np.ndarray:
    """A view of the array. `np.asarray` may copy silently, so it never serves for a destination."""
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, np.generic) and not write:
        return np.asarray(array)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"{name} is a {type(array).__name__}, which is not an array that stepfuse can "
            f"{'update in place' if write else 'read'}. "
            "Give a NumPy array, or a CPU tensor that exports DLPack."
        )
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} does not share its memory ({error}). Give a plain CPU array.") from error
