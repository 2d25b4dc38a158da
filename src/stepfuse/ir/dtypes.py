"""Names and sizes of the element types that kernels read and write."""

import functools

import numpy as np

from stepfuse import forks

ITEMSIZE = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "int32": 4,
    "int64": 8,
}
SIXTEEN_BIT = ("float16", "bfloat16")
FLOATS = (*SIXTEEN_BIT, "float32", "float64")


def compute_dtype(*dtypes: str) -> str:
    """The type in which elements of these types are computed."""
    return "float64" if "float64" in dtypes else "float32"


def dtype_name(dtype: object) -> str:
    """The name of a dtype given as a string, or as NumPy's or torch's object."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def integer_dtype(dtype: str) -> str:
    """The integer type of the same size."""
    return f"int{8 * ITEMSIZE[dtype]}"


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    """NumPy's dtype of this name."""
    if name != "bfloat16":
        return np.dtype(name)
    with forks.postponed:
        import ml_dtypes  # it takes longer to load than a kernel does to compile

    return np.dtype(ml_dtypes.bfloat16)


@functools.cache
def kernel_dtype(dtype: np.dtype) -> str:
    """The name of a NumPy dtype that kernels can read, or the empty string."""
    return dtype.name if dtype.isnative and dtype.name in ITEMSIZE else ""
