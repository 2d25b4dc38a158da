"""Train a small language model with stepfuse and with torch's fastest eager recipe, from the same start."""

import argparse

from stepfuse.bridge.extras import require_torch
from stepfuse.cli.arguments import positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", metavar="FILE", help="any file, read as bytes (default: Python's standard library)")
    add("--steps", type=positive_int, default=60, help="steps of each run (default: 60)")
    add("--dtype", type=str.lower, choices=("float32", "bfloat16"), help="of products (default: the faster)")


def run(arguments: argparse.Namespace) -> None:
    require_torch("stepfuse demo")
    from stepfuse.cli.demo.comparison import compare

    compare(arguments.text, arguments.steps, arguments.dtype)
