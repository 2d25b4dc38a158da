"""Writes docs/api.md: each public name's signature, and the first sentence of its docstring."""

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

from stepfuse.step.keywords import NAMES

MODULES = (
    "stepfuse",
    "stepfuse.rules",
    "stepfuse.optim",
    "stepfuse.ops",
    "stepfuse.nn",
    "stepfuse.nn.functional",
    "stepfuse.distributed",
    "stepfuse.compat.mindspore",
    "stepfuse.compat.paddle",
    "stepfuse.callbacks.transformers",
    "stepfuse.callbacks.lightning",
)
_LAZY = {"stepfuse": ["plan", "prepare"]}  # they need torch, so `import *` leaves them out
_OPENING = """# API reference

This is an index of the public names, made from the docstrings by `make docs`. A name that is not here is
private. For the equation, the arguments and an example, ask Python, as in `help(stepfuse.optim.AdamW)`.
An optimizer's `**keywords` are the [step keywords](step-keywords.md), which are its attributes too. An
inherited method is listed only under the first class that has it.
"""


def _signature(value: Any) -> str:
    signature = inspect.signature(value)
    kept = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    text = str(signature.replace(parameters=kept, return_annotation=signature.empty))
    return re.sub(r"<class '[\w.]+\.(\w+)'>", r"\1", text)


def _entry(label: str, value: Any) -> str:
    paragraph = " ".join(inspect.cleandoc(value.__doc__).split("\n\n")[0].split())
    sentence = re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]
    return f"- `{label}`: {sentence}"


def _defines(cls: type, function: Any) -> bool:
    return function.__qualname__ == f"{cls.__qualname__}.{function.__name__}"


def _members(cls: type, seen: set[Any]) -> list[str]:
    """Our documented methods and properties, each under the first class that has it."""
    lines = []
    for owner in (base for base in cls.__mro__ if base.__module__.startswith("stepfuse")):
        for name, member in vars(owner).items():
            function = member.fget if isinstance(member, property) else member
            if (
                name.startswith("_")
                or name in NAMES
                or not inspect.isfunction(function)
                or not function.__doc__
            ):
                continue
            # torch wraps `step` afresh on each class that it instantiates.
            if (original := inspect.unwrap(function)) not in seen and _defines(owner, original):
                seen.add(original)
                call = "" if isinstance(member, property) else _signature(function)
                lines.append("  " + _entry(f".{name}{call}", function))
    return lines


def render() -> str:
    """The page."""
    lines = [_OPENING]
    seen: set[Any] = set()
    for module in map(importlib.import_module, MODULES):
        lines += [f"## {module.__name__}", ""]
        names = sorted({*module.__all__, *_LAZY.get(module.__name__, [])}, key=lambda n: (n.lower(), n))
        values = {name: getattr(module, name) for name in names}
        values = {name: value for name, value in values.items() if not inspect.ismodule(value)}
        torchs = [name for name, value in values.items() if value.__module__.startswith("torch")]
        if torchs:
            lines += [f"torch's own, exported as they are: {', '.join(f'`{name}`' for name in torchs)}.", ""]
        for name, value in values.items():
            if name not in torchs:
                lines.append(_entry(f"{name}{_signature(value)}", value))
                lines += _members(value, seen) if inspect.isclass(value) else []
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "api.md").write_text(render())
