"""Writes docs/api.md from the exported names' signatures and docstrings."""

from __future__ import annotations

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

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
_ENTRY = re.compile(r"    (\*{0,2}\w+(?:, \*{0,2}\w+)*): (.*)")


def _signature(value: Any) -> str:
    signature = inspect.signature(value)
    kept = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(signature.replace(parameters=kept, return_annotation=signature.empty))


def _markdown(docstring: str) -> list[str]:
    """Turns the `Args:` and `Example:` sections into a list and a code block."""
    lines: list[str] = []
    for section in re.split(r"\n+(?=[A-Z]\w+:\n)", docstring):
        title, *body = section.split("\n")
        if title == "Example:":
            lines += ["```pycon", *(line[4:] for line in body), "```"]
        elif title in ("Args:", "Attributes:"):
            lines += [title, ""]
            lines += [_ENTRY.sub(r"- `\1`: \2", line) if _ENTRY.match(line) else line[6:] for line in body]
        else:
            lines.append(section)
        lines.append("")
    return lines


def _defines(cls: type, function: Any) -> bool:
    return function.__qualname__ == f"{cls.__qualname__}.{function.__name__}"


def _members(cls: type, seen: set[Any]) -> list[str]:
    """Our documented methods and properties, each under the first class that has it."""
    lines = []
    for owner in (base for base in cls.__mro__ if base.__module__.startswith("stepfuse")):
        for name, member in vars(owner).items():
            function = member.fget if isinstance(member, property) else member
            if name.startswith("_") or not inspect.isfunction(function) or not function.__doc__:
                continue
            # torch wraps `step` afresh on each class that it instantiates.
            if (original := inspect.unwrap(function)) not in seen and _defines(owner, original):
                seen.add(original)
                call = "" if isinstance(member, property) else _signature(function)
                summary = " ".join(inspect.cleandoc(function.__doc__).split("\n\n")[0].split())
                lines.append(f"- `.{name}{call}`: {summary}")
    return ["Members, shared with the classes below that inherit them:", "", *lines, ""] if lines else []


def render() -> str:
    """The page."""
    lines = [
        "# API reference",
        "",
        "Made from the docstrings by `make docs`. A name that is not here is private.",
        "",
    ]
    seen: set[Any] = set()
    for module in map(importlib.import_module, MODULES):
        lines += [f"## {module.__name__}", ""]
        values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        values = {name: value for name, value in values.items() if not inspect.ismodule(value)}
        torchs = [name for name, value in values.items() if value.__module__.startswith("torch")]
        if torchs:
            lines += [f"torch's own, exported as they are: {', '.join(f'`{name}`' for name in torchs)}.", ""]
        for name, value in values.items():
            if name not in torchs:
                lines += [f"### {name}", "", f"`{name}{_signature(value)}`", ""]
                lines += _markdown(inspect.cleandoc(value.__doc__))
                lines += _members(value, seen) if inspect.isclass(value) else []
    return "\n".join(lines)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "api.md").write_text(render())
