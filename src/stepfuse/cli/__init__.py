"""The `stepfuse` command. It imports torch only for the commands that need it."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import stepfuse
from stepfuse.bridge.extras import INSTALL_TORCH
from stepfuse.cli import bench, demo, explain, info, plan
from stepfuse.cli.arguments import UsageError, check_environment

__all__ = ["main"]

# Each module has a one-line docstring, `add_arguments(parser)` and `run(arguments)`.
_COMMANDS = {"demo": demo, "plan": plan, "bench": bench, "explain": explain, "info": info}
_TORCH_EXTRA = ("torch", "tqdm", "safetensors")


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="stepfuse", description="Deep-learning optimizers, compiled into fused, in-place kernels."
    )
    parser.add_argument("--version", action="version", version=f"stepfuse {stepfuse.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    if words and words[0] in _COMMANDS:
        # Lets names follow options, which argparse cannot do through a subparser.
        return commands.choices[words[0]].parse_intermixed_args(
            words[1:], argparse.Namespace(command=words[0])
        )
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The result is 0, or 2 for bad arguments, or 1 if the `torch` extra is missing."""
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    name = f"stepfuse {arguments.command}"
    try:
        check_environment()
        _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except UsageError as error:
        print(f"{name}: error: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        if error.name not in _TORCH_EXTRA:
            raise
        print(f"{name} needs {error.name}. {INSTALL_TORCH}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
