"""Draws the README's chart from the benchmark's JSON.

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


def draw_bars(axes: Axes, rows: list[Row], series: tuple[Series, ...], longest: float) -> None:
    """One group of labelled bars for each row. A bar beyond `longest` is cut, and keeps its true label."""
    height = 0.84 / len(series)
    for offset, (key, label, color) in enumerate(series):
        present = [(index, row[key]) for index, row in enumerate(rows) if row.get(key) is not None]
        places = [index + (offset - (len(series) - 1) / 2) * height for index, _ in present]
        bars = axes.barh(places, [min(ms, longest) for _, ms in present], height, color=color, label=label)
        texts = [f"{ms:,.0f}" if ms >= 10 else f"{ms:.2g}" for _, ms in present]
        texts = [text + " (cut)" * (ms > longest) for text, (_, ms) in zip(texts, present)]
        axes.bar_label(bars, texts, padding=4, fontsize=7)
    axes.set_yticks(range(len(rows)), [row["name"].replace(", ", ",\n", 1) for row in rows])
    axes.set(ylim=(len(rows) - 0.45, -0.55), xlabel="milliseconds a step (shorter is better)")
    axes.margins(x=0.14)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw_dense(axes: Axes, rows: list[Row]) -> None:
    rows = [{**row, "name": "your own rule"} if row["name"] == "custom" else row for row in rows]
    # One very slow optimizer of torch's would otherwise squeeze all the others into the margin.
    draw_bars(axes, rows, DENSE, 10 * max(row["stepfuse_ms"] for row in rows))
    middles = [index - 0.28 for index in range(len(rows))]
    limits = [row["limit_ms"] for row in rows]
    axes.scatter(limits, middles, s=70, marker="|", color="black", label="memory limit", zorder=3)
    axes.set_title("One optimizer step", loc="left", fontweight="bold")
    axes.legend(loc="lower right", frameon=False)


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
    figure = Figure(figsize=(11, 7.2), layout="constrained")
    if "mixed" in found:
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        draw_bars(right, found["mixed"][1]["rows"], MIXED, float("inf"))
        right.set_title("AdamW with the work round it", loc="left", fontweight="bold")
    else:
        left = figure.subplots()
    draw_dense(left, dense["rows"])
    figure.supxlabel(f"{dense['title'].partition(': ')[2]}. {report.describe(run)}.", fontsize=8)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output, dpi=110)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
