"""Show a rule's state, passes and generated code, or the GPU kernels of a rule or a layer."""

import argparse
import ast
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

from stepfuse import rules
from stepfuse.cli.arguments import UsageError
from stepfuse.explanation import explain, recipe_for
from stepfuse.ir.dtypes import FLOATS
from stepfuse.lang.rule import Rule
from stepfuse.rules import layers

_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}
_ACTIVATIONS = ("gelu", "gelu_tanh", "hardsigmoid", "hardswish", "mish", "relu", "selu", "silu")
# Each layer's formula, and those of its arguments that are not tensors.
_LAYERS: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "rms_norm": (layers.rms_norm, {"eps": 1e-6}),
    "layer_norm": (layers.layer_norm, {"eps": 1e-5}),
    "softmax": (layers.softmax, {"log": False}),
    "log_softmax": (layers.softmax, {"log": True}),
    "swiglu": (layers.gated, {"activation": layers.silu}),
    "geglu": (layers.gated, {"activation": layers.gelu}),
    "reglu": (layers.gated, {"activation": layers.relu}),
    "dropout": (layers.dropout, {"p": 0.1, "seed": 0}),
    **{name: (getattr(layers, name), {}) for name in _ACTIVATIONS},
}


def folded(name: str) -> str:
    """A name without its case and separators, so that `PowerSign` is `power_sign`."""
    return name.lower().replace("_", "").replace("-", "")


def _users_rule(text: str) -> Rule:
    place, _, name = text.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` looks there, and the installed script should agree
    try:
        names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except Exception as error:  # the user's module may raise anything
        raise UsageError(f"{place!r} cannot be imported: {type(error).__name__}: {error}") from None
    if not isinstance(names.get(name), Rule):
        found = ", ".join(key for key, value in names.items() if isinstance(value, Rule))
        remedy = f"Its rules are: {found}." if found else "Decorate the function with @sf.rule."
        raise UsageError(f"{place!r} has no rule named {name!r}. {remedy}")
    return names[name]


def find_rule(text: str) -> Rule:
    """A built-in rule by its name, or a user's by `module:name` or `file.py:name`."""
    if ":" in text:
        return _users_rule(text)
    for name in rules.__all__:
        if folded(name) == folded(text):
            return getattr(rules, name)
    raise UsageError(f"{text!r} is not a rule. Give module:name, or one of: {', '.join(rules.__all__)}.")


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    if not name.isidentifier() or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE. Write momentum=0.9, for example.")
    if value.lower() in _WORDS:
        return name, _WORDS[value.lower()]
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value  # a bare word, such as int8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "rule",
        metavar="RULE",
        help="a built-in rule, such as adamw, or module:name; with --gpu, also a layer",
    )
    parser.add_argument(
        "options",
        metavar="NAME=VALUE",
        nargs="*",
        default=[],
        type=_option,
        help="hyper-parameters and step keywords, such as betas=0.9,0.99 or state_dtype=int8",
    )
    parser.add_argument("--dtype", choices=FLOATS, default="float32", help="the parameters' type")
    parser.add_argument("--no-code", dest="code", action="store_false", help="leave out the LLVM text")
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="list the GPU kernels, with their registers and instructions; this needs Triton, and no GPU. "
        f"A layer takes shape=8192,2048, and is one of: {', '.join(_LAYERS)}",
    )


def _on_a_gpu(name: str, dtype: str, options: dict[str, Any]) -> str:
    from stepfuse.cli import gpu_kernels

    if name not in _LAYERS:
        rule = find_rule(name)
        kernels = gpu_kernels.of_rule(recipe_for(rule, dtype, options))
        return gpu_kernels.table(f"{rule.__name__} on {dtype}", kernels)
    (function, others), shape = _LAYERS[name], options.pop("shape", (8192, 2048))
    if not (isinstance(shape, tuple) and shape and all(type(size) is int and size > 0 for size in shape)):
        raise UsageError(f"shape={shape!r} is not a shape. Write shape=8192,2048, for example.")
    kernels = gpu_kernels.of_layer(function, dtype, shape, others | options)
    return gpu_kernels.table(f"{name} on {dtype} {shape}, both ways", kernels)


def run(arguments: argparse.Namespace) -> None:
    name, options = arguments.rule, dict(arguments.options)
    if arguments.gpu and importlib.util.find_spec("triton") is None:
        raise UsageError("--gpu needs Triton, which is not installed. Run `pip install triton`.")
    if name in _LAYERS and not arguments.gpu:
        raise UsageError(f"{name} is a layer, and not a rule. Add --gpu to see its kernels.")
    dtype = options.pop("dtype", arguments.dtype)
    try:
        if arguments.gpu:
            text = _on_a_gpu(name, dtype, options)
        else:
            text = explain(find_rule(name), **{"dtype": dtype, "code": arguments.code, **options})
    except UsageError:
        raise
    except Exception as error:  # tracing runs the user's function on the user's values
        raise UsageError(f"{name} cannot be compiled: {error}") from None
    print(text)
