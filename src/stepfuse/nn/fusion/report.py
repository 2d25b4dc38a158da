"""What `fuse` returns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple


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


class Report:
    """Print it for a table.

    Attributes:
        fused: A (name, kind, note) entry for each module in which something is fused.
        left: Likewise for the rest, with the reason.
    """

    def __init__(self, fused: Sequence[Entry], left: Sequence[Entry]) -> None:
        self.fused, self.left = list(fused), list(left)

    def __repr__(self) -> str:
        sections = {"Fused": self.fused, "Left alone": self.left}
        tables = {title: _rows(entries) for title, entries in sections.items()}
        widths = [max((len(row[k]) for rows in tables.values() for row in rows), default=0) for k in (0, 1)]
        lines = []
        for title, rows in tables.items():
            lines.append(f"{title}: {len(sections[title])} of {len(self.fused) + len(self.left)} modules")
            lines += [f"  {name:<{widths[0]}}  {kind:<{widths[1]}}  {note}" for name, kind, note in rows]
        return "\n".join(lines)
