"""Names and sizes of the element types that kernels read and write."""

ITEMSIZE = {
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
