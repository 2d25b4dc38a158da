"""What `fuse` returns."""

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


def _within_graph(notes: Notes, kinds: dict[str, str]) -> Iterator[tuple[bool, str, str]]:
    """For each module that had work in a graph: whether any was ours, its path, and a note."""
    known = [note for note in notes.items() if note[1] is not None]
    for path in kinds:
        # A block also answers for a helper that is none of its children.
        own = {work: flag for (key, work), flag in known if (key if key in kinds else "") == path}
        ours = [work if " " in work else f"stepfuse's {work}" for work, flag in own.items() if flag]
        if own:
            yield bool(ours), path, "; ".join(ours) or f"torch's kernels run {', '.join(own)}"


class _Part:
    """A module as the report knows it. It keeps no tensor alive."""

    def __init__(self, name: str, module: nn.Module, heads: set[nn.Module]) -> None:
        self.name, self.block, self.reason = name, block.block_of(module), None
        self.kinds = {
            path: type(item).__name__ for path, item in module.named_modules(remove_duplicate=False)
        }
        children = dict(module.named_children())
        if self.block is not None:
            children = {
                path: item for path, item in children.items() if any(map(block.block_of, item.modules()))
            }
        elif module not in heads and type(module).forward is not nn.Module.forward:
            self.reason = block.why_not_whole(module, heads) or "fuse has not seen it, or was undone"
        self.children = [_Part(f"{name}.{path}".lstrip("."), item, heads) for path, item in children.items()]

    def findings(self) -> Iterator[tuple[bool, Entry]]:
        outcome = self.reason if self.block is None else self.block.outcome
        if isinstance(outcome, dict):
            for is_fused, path, note in _within_graph(outcome, self.kinds):
                yield is_fused, Entry(f"{self.name}.{path}".strip("."), self.kinds[path], note)
            return
        if outcome is not None:
            yield False, Entry(self.name, self.kinds[""], outcome)
        for child in self.children:
            yield from child.findings()


class Report:
    """What each module did when it last ran. Print it for a table, after a step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._survey(model)

    def _survey(self, model: nn.Module) -> None:
        self._root = _Part("", model, head.managed(model))
        self._heads = [
            (is_fused, Entry(name, self._root.kinds[name], note))
            for name, is_fused, note in head.describe(model)
        ]

    def _entries(self, is_fused: bool) -> list[Entry]:
        if (model := self._model()) is not None:
            self._survey(model)
        return [entry for flag, entry in (*self._root.findings(), *self._heads) if flag == is_fused]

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
