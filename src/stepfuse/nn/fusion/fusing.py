"""`fuse`, `unfuse`, and the report of what ran."""

import re
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from stepfuse import stored_names
from stepfuse.integrations import trl
from stepfuse.nn import head
from stepfuse.nn.fusion import block
from stepfuse.nn.fusion.backend import Notes


class Entry(NamedTuple):
    name: str  # as in `named_modules`
    kind: str  # the class's name
    note: str


def _rows(entries: Sequence[Entry]) -> Iterator[tuple[str, str, str]]:
    """Entries whose names differ in their numbers alone share a row, with `*` where they do."""
    groups: dict[tuple[str, str, str], list[list[str]]] = {}
    for name, kind, note in entries:
        groups.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), kind, note), []).append(
            name.split(".")
        )
    for (_, kind, note), paths in groups.items():
        pattern = ".".join(words[0] if len(set(words)) == 1 else "*" for words in zip(*paths))
        yield pattern or "(the model)", kind if len(paths) == 1 else f"{kind} x {len(paths)}", note


class Report:
    """What each module did when it last ran. Print it for a table, after a step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._survey(model)

    def _survey(self, model: nn.Module) -> None:
        """Notes each module's block, or why it has none. That keeps no tensor alive."""
        modules, heads = dict(model.named_modules(remove_duplicate=False)), head.managed(model)
        self._kinds = {name: type(module).__name__ for name, module in modules.items()}
        self._heads = head.describe(model)
        self._sources: dict[str, block.Block | str] = {}
        in_blocks: set[nn.Module] = set()
        for name, module in modules.items():
            if (own := block.block_of(module)) is not None:
                self._sources[name] = own
                in_blocks.update(module.modules())
            elif not (module in heads or module in in_blocks or type(module).forward is nn.Module.forward):
                self._sources[name] = (
                    block.why_not_whole(module, heads) or "fuse has not seen it, or was undone"
                )

    def _in_graph(self, name: str, notes: Notes) -> Iterator[tuple[str, bool, str]]:
        """The modules that had work in a block's graph. The block answers for any that is not its own."""
        works: dict[str, dict[str, bool]] = {}
        for (path, work), is_ours in notes.items():
            part = f"{name}.{path}".strip(".")
            if is_ours is not None:
                works.setdefault(part if part in self._kinds else name, {})[work] = is_ours
        for part in filter(works.__contains__, self._kinds):
            ours = [
                work if " " in work else f"stepfuse's {work}" for work, flag in works[part].items() if flag
            ]
            yield part, bool(ours), "; ".join(ours) or f"torch's kernels run {', '.join(works[part])}"

    def _entries(self, is_fused: bool) -> list[Entry]:
        if (model := self._model()) is not None:
            self._survey(model)
        found: list[tuple[str, bool, str]] = []
        captured: tuple[str, ...] = ()
        for name, source in self._sources.items():
            if name.startswith(captured):
                continue
            if isinstance(outcome := source if isinstance(source, str) else source.outcome, str):
                found.append((name, False, outcome))
            else:
                found += self._in_graph(name, outcome)
                captured += (name and f"{name}.",)
        found += self._heads
        return [Entry(name, self._kinds[name], note) for name, flag, note in found if flag == is_fused]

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
        tables = {title: list(_rows(entries)) for title, entries in sections.items()}
        widths = [max((len(row[k]) for rows in tables.values() for row in rows), default=0) for k in (0, 1)]
        lines = []
        for title, rows in tables.items():
            lines.append(f"{title}: {len(sections[title])} of {sum(map(len, sections.values()))} modules")
            lines += [f"  {name:<{widths[0]}}  {kind:<{widths[1]}}  {note}" for name, kind, note in rows]
        return "\n".join(lines)


def fuse(model: nn.Module) -> Report:
    """Makes a model train faster and in less memory, in place, and returns a printable report.

    Each block is captured when it first runs, and the work between its matrix products becomes a few kernels.
    The loss head never holds the logits. Parameters, their names, hooks and checkpoints do not change.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.RMSNorm(256), torch.nn.Dropout(0.1), torch.nn.Flatten(0))
        >>> report = fuse(model)
        >>> model(torch.randn(256, 256)).sum().backward()
        >>> [entry.kind for entry in report.fused]
        ['RMSNorm', 'Dropout']
    """
    unfuse(model)
    head.install(model)
    trl.follow(model)
    captures, heads = block.Captures(), head.managed(model)
    block.place(model, captures, heads)
    # A trainer may call the model's `forward`, or its parts, and never the model itself.
    for child in () if block.block_of(model) is None else model.children():
        block.place(child, captures, heads)
    return Report(model)


def unfuse(model: nn.Module) -> None:
    """Undoes `fuse`, in place."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Give a torch.nn.Module.")
    head.remove(model)
    trl.follow(model)
    for module in model.modules():
        stored_names.forget_fusing(module)
        block.remove(module)
