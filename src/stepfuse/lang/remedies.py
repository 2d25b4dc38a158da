"""What to tell someone who treats a traced value as an array of NumPy's or torch's."""

from __future__ import annotations

from typing import Any

INDEXING = (
    "A traced value cannot be indexed or sliced. Assign the whole of it, as in `state.m = ...`, choose "
    "elements with sf.where, or reduce along an axis with sf.mean(x, axis=...)."
)
UNKNOWN_SHAPE = (
    "The shape of a call's result, or of shaped state, is not known until the step runs. Ask `param` for its "
    "shape, or ask inside the function that you give to sf.call."
)

_SAME_NAME = ("abs", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sign", "sin", "cos")
_REDUCTIONS = ("sum", "mean", "max", "min", "norm")
_SPELLINGS = {
    **{name: f"sf.{name}(x)" for name in _SAME_NAME},
    **{name: f"sf.{name}(x), or sf.{name}(x, axis=...)" for name in _REDUCTIONS},
    **{name: f"sf.{name}(x, y)" for name in ("minimum", "maximum", "atan2")},
    **{"arctan2": "sf.atan2(y, x)", "lerp": "sf.lerp(start, end, weight)"},
    **{"rand_like": "sf.rand()", "randn_like": "sf.randn()"},
    **dict.fromkeys(("clip", "clamp", "clamp_min", "clamp_max"), "sf.clip(x, min, max)"),
    **dict.fromkeys(("pow", "power"), "x ** y"),
    **dict.fromkeys(("mul", "multiply"), "x * y"),
    **dict.fromkeys(("div", "divide"), "x / y"),
    **dict.fromkeys(("sub", "subtract"), "x - y"),
    **dict.fromkeys(("vector_norm", "linalg_norm", "linalg_vector_norm"), "sf.norm(x)"),
    **dict.fromkeys(("clone", "copy", "detach", "float", "data"), "x itself"),
    **{"absolute": "sf.abs(x)", "amax": "sf.max(x, axis=...)", "amin": "sf.min(x, axis=...)"},
    **{"add": "x + y", "square": "x * x", "reciprocal": "1 / x", "where": "sf.where(condition, x, y)"},
    **dict.fromkeys(("matmul", "mm", "dot"), "x @ y"),
    **dict.fromkeys(("t", "mT", "transpose"), "x.T"),
    **{"numel": "x.size", "dim": "x.ndim", "zeros_like": "0.0", "ones_like": "1.0"},
}


def for_function(name: str) -> str:
    """How to write a function or a method of this name in a formula."""
    spelling = _SPELLINGS.get(name.removesuffix("_"))
    if spelling is None:
        return (
            "Use operators and stepfuse's functions, such as sf.sqrt(x), or in a rule sf.call(function, x)."
        )
    if name.endswith("_"):
        return f"Write {spelling}, and assign the result: nothing changes in place."
    return f"Write {spelling}."


def foreign_call(library: str, function: Any) -> TypeError:
    """The error for a traced value that was given to another library's function."""
    name = getattr(function, "__name__", str(function))
    return TypeError(
        f"{library}.{name} cannot take a traced value, which holds no numbers. {for_function(name)} "
        "Pass any array that the formula needs as an argument."
    )
