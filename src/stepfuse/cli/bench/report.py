"""Results as plain data, which is also their JSON form, and as text or Markdown."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepfuse.cli.arguments import UsageError

VERSION = 1
Results = dict[str, Any]


class Column(NamedTuple):
    """A row's key, its heading, and a format specification. `g3` means three digits, with no exponent."""

    key: str
    label: str
    form: str = "g3"


STEPFUSE = Column("stepfuse_ms", "stepfuse")
RATIO = Column("ratio", "ratio", ".2f")
PAIR = [STEPFUSE, Column("torch_ms", "torch"), RATIO]


def pair(ours_ms: float, theirs_ms: float) -> dict[str, float]:
    """A row's values under `PAIR`."""
    return {"stepfuse_ms": ours_ms, "torch_ms": theirs_ms, "ratio": ours_ms / theirs_ms}


@dataclass
class Table:
    """Measurements of one kind. A row's targets are upper bounds on its value in the last column."""

    name: str
    title: str
    columns: list[Column]
    notes: list[str] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)

    def add(self, name: str, targets: Iterable[float] = (), **values: Any) -> None:
        judged = self.columns[-1].key
        verdicts = [{"at_most": bound, "met": values[judged] <= bound} for bound in targets]
        self.rows.append({"name": name, **values, "targets": verdicts})
        print(f"  {self.name}: {name}", file=sys.stderr, flush=True)

    def skip(self, name: str, reason: str) -> None:
        """Records that a row could not be measured."""
        self.rows.append({"name": name, "skipped": reason, "targets": []})

    def as_data(self) -> dict[str, Any]:
        return {**vars(self), "columns": [column._asdict() for column in self.columns]}


def _cell(value: Any, form: str) -> str:
    if value is None:
        return "-"
    if form != "g3":
        return format(value, form)
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, decimals)}f}"


def _verdicts(row: dict[str, Any]) -> str:
    return ", ".join(f"{t['at_most']:.3g} {'met' if t['met'] else 'MISSED'}" for t in row["targets"])


def _grid(table: dict[str, Any]) -> tuple[list[list[str]], list[bool]]:
    """The cells, headings first, and whether each column holds numbers."""
    columns = [Column(**column) for column in table["columns"]]
    cells = [["", *(column.label for column in columns)]]
    cells += [[row["name"], *(_cell(row.get(c.key), c.form) for c in columns)] for row in table["rows"]]
    numeric = [False, *(column.form != "s" for column in columns)]
    if not any(row["targets"] for row in table["rows"]):
        return cells, numeric
    last = ["target: at most", *map(_verdicts, table["rows"])]
    return [[*line, cell] for line, cell in zip(cells, last)], [*numeric, False]


def _text(cells: Sequence[Sequence[str]], numeric: Sequence[bool]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells)]
    forms = [f"{'>' if right else '<'}{width}" for right, width in zip(numeric, widths)]
    ruled = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return ["  ".join(map(format, line, forms)).rstrip() for line in ruled]


def _markdown(cells: Sequence[Sequence[str]], numeric: Sequence[bool]) -> list[str]:
    ruled = [cells[0], ["---:" if right else "---" for right in numeric], *cells[1:]]
    return ["", *(f"| {' | '.join(line)} |" for line in ruled), ""]


def describe(results: Results) -> str:
    """One line on the machine."""
    machine, settings = results["machine"], results["settings"]
    threads = "1 thread" if settings["threads"] == 1 else f"{settings['threads']} threads"
    return f"{machine['device']}, {threads}, torch {machine['torch']}, stepfuse {machine['stepfuse']}"


def render(results: Results, markdown: bool) -> str:
    """Every table, with its notes."""
    lines = [describe(results)]
    if results["settings"]["scale"] != 1:
        lines.append(f"Sizes are scaled by {results['settings']['scale']:g}. Targets are set for full size.")
    for table in results["tables"]:
        lines += ["", f"### {table['title']}" if markdown else table["title"]]
        lines += (_markdown if markdown else _text)(*_grid(table))
        lines += table["notes"]
        lines += [f"{row['name']} was not run: {row['skipped']}" for row in table["rows"] if "skipped" in row]
        if not lines[-1]:
            lines.pop()
    return "\n".join([*lines, ""])


def load(path: str) -> Results:
    """Results that `--json` printed."""
    remedy = "Name a file that `stepfuse bench --json` wrote."
    try:
        with open(path, "rb") as file:
            results = json.load(file)
        version = results["version"]
        if version == VERSION:
            render(results, markdown=False)  # reads every field, so a damaged file shows here
    except OSError as error:
        raise UsageError(f"{path!r} cannot be read: {error.strerror}. {remedy}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise UsageError(f"{path!r} does not hold benchmark results. {remedy}") from None
    if version != VERSION:
        raise UsageError(f"{path!r} has layout version {version!r}, and this reads {VERSION}. Measure again.")
    return results
