"""Show a rule's state, passes, bytes per element and generated code."""

from __future__ import annotations

import argparse
import ast
from typing import Any

from stepfuse.cli.arguments import UsageError
from stepfuse.cli.rule_names import find_rule
from stepfuse.explanation import explain
from stepfuse.ir.dtypes import FLOATS

_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}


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
    parser.add_argument("rule", metavar="RULE", help="a built-in rule, such as adamw, or module:name")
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


def run(arguments: argparse.Namespace) -> None:
    rule = find_rule(arguments.rule)
    options = {"dtype": arguments.dtype, "code": arguments.code, **dict(arguments.options)}
    try:
        text = explain(rule, **options)
    except Exception as error:  # tracing runs the user's function on the user's values
        raise UsageError(f"{rule.__name__} cannot be compiled: {error}") from None
    print(text)
