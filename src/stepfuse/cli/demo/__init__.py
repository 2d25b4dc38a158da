"""Train a small language model with stepfuse and with torch's fastest eager recipe, from the same start."""

from __future__ import annotations

import argparse

from stepfuse.bridge.extras import require_torch
from stepfuse.cli.arguments import positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", metavar="FILE", help="any file, read as bytes (default: Python's standard library)"
    )
    parser.add_argument("--steps", type=positive_int, default=60, help="steps of each run (default: 60)")
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=("float32", "bfloat16"),
        help="the type of the matrix products (default: the faster on this processor)",
    )


def run(arguments: argparse.Namespace) -> None:
    require_torch("stepfuse demo")
    from stepfuse.cli.demo.comparison import compare

    compare(arguments.text, arguments.steps, arguments.dtype)
