"""The benchmark's arithmetic and reports. No test here depends on a real clock."""

import json
import math
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stepfuse as sf
from stepfuse.cli.bench import catalog, timing, workload
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import MODELS, Settings
from stepfuse.cli.bench.suites.overheads import allocated_bytes

SAVED = Path(__file__).parents[1] / "data" / "benchmark-format-1.json"


@pytest.fixture
def clock(monkeypatch):
    """A clock that only `clock.work(name, seconds...)` advances."""
    clock = SimpleNamespace(now=0.0, calls=[])

    def work(name, *seconds):
        def call():
            clock.now += seconds[clock.calls.count(name) % len(seconds)]
            clock.calls.append(name)

        return call

    clock.work = work
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_medians_are_interleaved_and_leave_out_warm_up_and_outliers(clock):
    work = {"a": clock.work("a", 9, 0.01, 0.01, 5, 0.03), "b": clock.work("b", 0.02)}
    assert timing.medians(work, Settings(repeats=3)) == pytest.approx({"a": 30, "b": 20})
    assert [set(clock.calls[i : i + 2]) for i in range(0, len(clock.calls), 2)] == [{"a", "b"}] * 5


def test_slow_work_runs_less_often_and_preparation_is_not_timed(clock):
    work = {
        "slow": clock.work("slow", 4),
        "usual": clock.work("usual", 0.05),
        "quick": clock.work("quick", 2**-10),
    }
    times = timing.medians(work, Settings(repeats=15), before=clock.work("before", 1))
    assert times == pytest.approx({"slow": 4000, "usual": 50, "quick": 1000 / 1024})
    assert [clock.calls.count(name) - 2 for name in work] == [3, 15, 15 * 6]


def test_a_gpu_is_waited_for_on_both_sides(clock, monkeypatch):
    waits = clock.work("wait", 7, 0.002)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: waits())
    assert timing.milliseconds(clock.work("launch", 0.001), Settings(device="cuda")) == pytest.approx(3)


@pytest.mark.parametrize(
    ("model", "tensors", "size"),
    [
        ("distilgpt2", 76, 81_912_576),
        ("resnet50", 161, 25_557_032),
        ("llama1b", 146, 1_235_814_400),
        ("lora", 448, 14_680_064),
        ("small", 1000, 256_000),
    ],
)
def test_shapes_are_the_real_models(model, tensors, size):
    assert (len(MODELS[model]), sum(map(math.prod, MODELS[model]))) == (tensors, size)


@pytest.mark.parametrize(("dtype", "moved"), [("float32", 28), ("bfloat16", 14), ("float64", 56)])
def test_the_limit_is_bytes_over_bandwidth(dtype, moved, monkeypatch):
    # add_ moves each element three times, and AdamW seven.
    settings = Settings(dtype=dtype)
    monkeypatch.setattr(workload, "queued_medians", lambda *_: {"limit": 3.0, "stepfuse": 14.0})
    _, row = workload.against_limit("AdamW", {}, workload.parameters(settings, [(10, 100)]), settings)
    assert row["bytes_per_element"] == moved
    assert (row["limit_ms"], row["share_of_limit"], row["times_limit"]) == pytest.approx((7, 0.5, 2))


def test_every_rule_has_an_optimizer_in_the_benchmark():
    timed = {
        catalog.rule_of(name)
        for name in (*catalog.DENSE, *catalog.PUBLISHED_RULES, "SparseAdam", "Adafactor")
    }
    assert timed == {catalog.adabelief, *(getattr(sf.rules, name) for name in sf.rules.__all__)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_contender_moves_the_weights(dtype):
    settings = Settings(dtype=dtype)
    params = workload.parameters(settings, [(64, 64)])
    for name in ("SGD", "AdamW", "Adagrad"):
        for variant, step in workload.contenders(name, params, settings).items():
            before = params[0].detach().clone()
            step()
            assert not torch.equal(params[0], before), (name, variant)


def test_allocations_of_torch_and_numpy_are_both_seen(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    total = allocated_bytes(lambda: torch.ones(250_000).sum() + np.ones(250_000).sum())
    assert total == pytest.approx(1e6 + 2e6, rel=0.01)


def test_targets_judge_the_last_column():
    table = Table("t", "T", [Column("ms", "ms"), Column("ratio", "ratio")])
    table.add("a", (1.2, 1.1, 1.05), ms=0.5, ratio=1.1)
    assert [target["met"] for target in table.rows[0]["targets"]] == [True, True, False]


def test_saved_results_print_as_text_markdown_and_json(cli):
    text, markdown = cli("bench", "--load", SAVED).out, cli("bench", "--load", SAVED, "--markdown").out
    cells = ["AdamW", "46.2", "1,234", "47.0", "fused", "28", "42.0", "91%", "1.10", "1.2 met, 1.05 MISSED"]
    assert f"| {' | '.join(cells)} |" in markdown.splitlines()
    assert " ".join(cells).split() in [line.split() for line in text.splitlines()]
    assert "HeavyBall AdamW was not run: not installed" in text
    assert json.loads(cli("bench", "--load", SAVED, "--json").out) == json.loads(SAVED.read_text())
