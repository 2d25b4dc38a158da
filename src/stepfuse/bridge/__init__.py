"""One adapter for each kind of array."""

import sys
from collections.abc import Iterable
from typing import Any

from stepfuse.bridge.arrays import NUMPY
from stepfuse.runtime.adapter import Adapter


def adapter_for(arrays: Iterable[Any]) -> Adapter:
    """torch's adapter if the first array is torch's, and otherwise the one that sees arrays through NumPy."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(next(iter(arrays), None), torch.Tensor):
        from stepfuse.bridge.tensors.adapter import TORCH

        return TORCH
    return NUMPY
