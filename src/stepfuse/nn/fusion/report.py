"""What `fuse` returns."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from stepfuse.nn import head
from stepfuse.nn.fusion import block
from stepfuse.nn.fusion.backend import Notes


class Entry(NamedTuple):
    name: str  # as in `named_modules`
    kind: str  # the class's name
    note: str


def _pattern(names: Sequence[str]) -> str:
    """Names that differ in their numbers alone, with `*` where they do."""
    parts = zip(*(name.split(".") for name in names))
    return ".".join(column[0] if len(set(column)) == 1 else "*" for column in parts) or "(the model)"


def _rows(entries: Sequence[Entry]) -> list[tuple[str, str, str]]:
    groups: dict[tuple[str, str, str], list[str]] = {}
    for name, kind, note in entries:
        groups.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), kind, note), []).append(name)
    return [
        (_pattern(names), kind if len(names) == 1 else f"{kind} x {len(names)}", note)
        for (_, kind, note), names in groups.items()
    ]


def _within_graph(name: str, module: nn.Module, notes: Notes) -> Iterator[tuple[bool, Entry]]:
    parts = dict(module.named_modules(remove_duplicate=False))
    for path, part in parts.items():
        # A block also answers for a helper that is none of its children.
        own = {work: flag for (key, work), flag in notes.items() if (key if key in parts else "") == path}
        ours = [work if " " in work else f"stepfuse's {work}" for work, flag in own.items() if flag]
        note = "; ".join(ours) or f"torch's kernels run {', '.join(own)}"
        if own:
            yield bool(ours), Entry(".".join(filter(None, (name, path))), type(part).__name__, note)


def _findings(name: str, module: nn.Module, heads: set[nn.Module]) -> Iterator[tuple[bool, Entry]]:
    """Whether each module is fused, and its entry. Those with no work of their own are left out."""
    own, kind = block.block_of(module), type(module).__name__
    if own is not None and isinstance(own.outcome, dict):
        yield from _within_graph(name, module, own.outcome)
        return
    if own is not None:
        yield False, Entry(name, kind, str(own.outcome or "it has not run yet, and is captured when it does"))
    elif module not in heads and type(module).forward is not nn.Module.forward:
        yield False, Entry(name, kind, block.why_not_whole(module, heads) or "it was added after fuse")
    for path, child in module.named_children():
        if (own is None and not block.is_compiled_elsewhere(module)) or any(
            map(block.block_of, child.modules())
        ):
            yield from _findings(f"{name}.{path}" if name else path, child, heads)


class Report:
    """What each module did when it last ran. Print it for a table, after a step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._found: list[tuple[bool, Entry]] = []
        self._entries(True)  # in case the model is gone when the report is read

    def _entries(self, is_fused: bool) -> list[Entry]:
        if (model := self._model()) is not None:
            self._found = list(_findings("", model, head.managed(model)))
            for name, has_head, note in head.describe(model):
                self._found.append((has_head, Entry(name, type(model.get_submodule(name)).__name__, note)))
        return [entry for flag, entry in self._found if flag == is_fused]

    @property
    def fused(self) -> list[Entry]:
        """A (name, kind, note) entry for each module in which something is fused."""
        return self._entries(True)

    @property
    def left(self) -> list[Entry]:
        """Likewise for the rest, with the reason."""
        return self._entries(False)

    def __repr__(self) -> str:
        sections = {"Fused": self.fused, "Left alone": self.left}
        tables = {title: _rows(entries) for title, entries in sections.items()}
        widths = [max((len(row[k]) for rows in tables.values() for row in rows), default=0) for k in (0, 1)]
        lines = []
        for title, rows in tables.items():
            lines.append(f"{title}: {len(sections[title])} of {sum(map(len, sections.values()))} modules")
            lines += [f"  {name:<{widths[0]}}  {kind:<{widths[1]}}  {note}" for name, kind, note in rows]
        return "\n".join(lines)
