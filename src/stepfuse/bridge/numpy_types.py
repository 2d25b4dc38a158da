"""NumPy's dtypes by name, and back."""

from __future__ import annotations

import functools

import numpy as np

from stepfuse.lang.dtypes import ITEMSIZE


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    """The dtype of this name."""
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # it takes longer to load than a kernel does to compile

    return np.dtype(ml_dtypes.bfloat16)


@functools.cache
def kernel_dtype(dtype: np.dtype) -> str:
    """The name of a dtype that kernels can read, or the empty string."""
    return dtype.name if dtype.isnative and dtype.name in ITEMSIZE else ""
