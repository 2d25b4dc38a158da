"""The scripts that draw the manual's figures."""

import runpy
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")

    return run


def test_the_chart_is_drawn_from_the_benchmarks_json(cli, script, tmp_path):
    out = cli(
        "bench", "adamw", "lion", "--suite", "dense,mixed", "--scale", "0.001", "--repeats", 1, "--json"
    ).out
    (tmp_path / "results.json").write_text(out)
    script("plot_benchmark.py", tmp_path / "results.json", "--output", tmp_path / "chart.png")
    assert imread(tmp_path / "chart.png").std() > 0.05


@pytest.mark.slow
def test_every_low_bit_recipe_trains_as_float32_does(script, capsys):
    script("compare_low_bit.py", "--steps", 100, "--seeds", 1)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len(rows) == 6 and all(abs(float(row.split()[-2].rstrip("%"))) < 2 for row in rows)
