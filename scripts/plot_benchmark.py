"""Draws the manual's chart from the benchmark's JSON.

stepfuse bench --suite dense,mixed --json > results.json
python scripts/plot_benchmark.py results.json
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stepfuse.cli.arguments import UsageError
from stepfuse.cli.bench import report

Row = dict[str, Any]
GROUP_HEIGHT = 0.84


class Series(NamedTuple):
    key: str
    label: str
    color: str


OURS = Series("stepfuse_ms", "stepfuse", "#0b62c4")
DENSE = (
    OURS,
    Series("torch_fastest_ms", "torch's fastest", "#f09a36"),
    Series("torch_default_ms", "torch's default", "#c4c4c4"),
)
MIXED = (OURS, DENSE[1]._replace(key="torch_ms"))


def place(index: int, row: Row, series: tuple[Series, ...], which: Series) -> float:
    """Where a bar lies, so that the bars that a row has are centred on its label."""
    present = [each for each in series if row[each.key] is not None]
    return index + (present.index(which) - (len(present) - 1) / 2) * GROUP_HEIGHT / len(series)


def draw_bars(axes: Axes, rows: list[Row], series: tuple[Series, ...]) -> None:
    for each in series:
        times = {place(i, row, series, each): row[each.key] for i, row in enumerate(rows) if row[each.key]}
        height = GROUP_HEIGHT / len(series)
        bars = axes.barh(list(times), list(times.values()), height, color=each.color, label=each.label)
        texts = [f"{ms:,.0f}" if ms >= 10 else f"{ms:.2g}" for ms in times.values()]
        axes.bar_label(bars, texts, padding=6, fontsize=7)
    axes.set_yticks(range(len(rows)), [row["name"].replace(", ", ",\n", 1) for row in rows])
    axes.set(ylim=(len(rows) - 0.45, -0.55), xlabel="milliseconds a step (shorter is better)")
    axes.margins(x=0.14)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw_dense(axes: Axes, rows: list[Row]) -> None:
    rows = [{**row, "name": "your own rule"} if row["name"] == "custom" else row for row in rows]
    draw_bars(axes, rows, DENSE)
    middles = [place(index, row, DENSE, OURS) for index, row in enumerate(rows)]
    limits = [row["limit_ms"] for row in rows]
    axes.scatter(limits, middles, s=70, marker="|", color="black", label="memory limit", zorder=3)
    axes.set_title("One optimizer step", loc="left", fontweight="bold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+", help="files that `stepfuse bench --json` wrote")
    default = Path(__file__).parents[1] / "docs/figures/benchmark.png"
    parser.add_argument("--output", type=Path, default=default)
    arguments = parser.parse_args()
    try:
        runs = [report.load(path) for path in arguments.results]
    except UsageError as error:
        parser.error(str(error))
    found = {table["name"]: (run, table) for run in runs for table in run["tables"]}
    if "dense" not in found:
        parser.error("These results lack the dense suite. Run `stepfuse bench --suite dense,mixed --json`.")

    run, dense = found["dense"]
    figure = Figure(figsize=(11, 8), layout="constrained")
    if "mixed" in found:
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        draw_bars(right, found["mixed"][1]["rows"], MIXED)
        right.set_title("AdamW with the work round it", loc="left", fontweight="bold")
    else:
        left = figure.subplots()
    draw_dense(left, dense["rows"])
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    caption = f"{dense['title'].partition(': ')[2]}. {report.describe(run)}.\n"
    caption += (
        "torch has no optimizer to set beside a lone bar, and no int8 state: there it keeps wider state."
    )
    figure.supxlabel(caption, fontsize=8)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output, dpi=110)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
