"""Every suite runs, at a tiny size. Times are checked for consistency, never for speed."""

import sys

import pytest
import torch
from support.layers import on_processor

from stepfuse.cli.bench import catalog
from stepfuse.cli.bench.suites import head, steps


def targets(row):
    return [target["at_most"] for target in row["targets"]]


def test_the_default_is_every_dense_optimizer(bench):
    tables = bench()
    rows = tables["dense"]
    assert tuple(rows) == catalog.DENSE
    moved = {"AdamW": 28, "SGD": 20, "LARS": 28, "LAMB": 44, "custom": 28}
    assert {name: rows[name]["bytes_per_element"] for name in moved} == moved
    assert rows["Lion"]["torch_default_ms"] is None
    adamw = rows["AdamW"]
    assert (
        0 < adamw["torch_fastest_ms"] <= min(adamw["torch_default_ms"], tables["fused"]["AdamW"]["torch_ms"])
    )
    assert adamw["times_limit"] == pytest.approx(adamw["stepfuse_ms"] / adamw["limit_ms"])


def test_names_pick_optimizers_and_their_suites(bench, project):
    threads = torch.get_num_threads()
    options = "--shapes", "resnet50", "--dtype", "bfloat16", "--threads", 3
    tables = bench("rmsPROP", *options, "my_rules:heavy_ball", "MUON", "RMSprop")
    assert {key: list(rows) for key, rows in tables.items()} == {
        "dense": ["RMSprop", "my_rules:heavy_ball"],
        "matrix": ["Muon, 48 matrices of 1 x 1", "Muon, width 1"],
    }
    assert tables["dense"]["my_rules:heavy_ball"]["bytes_per_element"] == 10
    assert torch.get_num_threads() == threads


def test_the_table_goes_to_stdout_and_progress_to_stderr(cli):
    code, out, err = cli("bench", "lion", "--scale", "0.001", "--repeats", "1")
    assert code == 0
    assert "dense: Lion" in err
    assert all(words in out for words in ("torch default", "torch fastest", "share", "scaled by 0.001"))


def test_mixed_precision_counts_the_bytes_held(bench):
    sizes = {name: row["bytes_per_parameter"] for name, row in bench("--suite", "mixed")["bytes"].items()}
    expected = {
        "float32, clipping": 16,
        "float32, clipping, average": 20,
        "bfloat16, masters, clipping": 14,
        "bfloat16, masters, clipping, int8": 8.125,
        "bfloat16, stochastic": 8,
        "bfloat16, stochastic, int8": 6.125,
    }
    assert 5.125 <= sizes.pop("bfloat16, stochastic, int4") < 5.2  # the tiny tensors have whole blocks
    assert sizes == pytest.approx(expected, abs=0.02)


# For some of each suite's tables: the number of rows, one of them, and its targets.
EXPECTED = {
    "small": {"small": (2, "AdamW", [0.75, 0.4]), "lora": (1, "AdamW, alone", [1.0])},
    "changes": {"changes": (2, "a branch flipped", [1.0])},
    "matrix": {"matrix": (3, "Adafactor", [0.5]), "matrix_limit": (1, "Adafactor", [1.4])},
    "compat": {"compat": (11, "paddle.LarsMomentum", [1.2])},
    "sparse": {"sparse": (3, "lazy Adam step", [0.33])},
    "layers": {"layers": (15, "Mish", [0.4])},
    "published": {
        "published": (7, "SOAP, 3 of GPT-2's blocks at width 192", [0.8]),
        "published_limit": (4, "Prodigy", [1.3]),
    },
    "training": {"training": (2, "128 tokens", [])},
}


@pytest.mark.parametrize("suite", EXPECTED)
def test_suites_give_their_rows_and_targets(bench, suite):
    tables = bench("--suite", suite)
    for table, (count, row, bounds) in EXPECTED[suite].items():
        assert (len(tables[table]), targets(tables[table][row])) == (count, bounds)
        assert all(each["stepfuse_ms"] > 0 for each in tables[table].values())


@pytest.mark.slow
def test_the_memory_suites_run(bench):
    tables = bench("--suite", "memory,peaks")
    assert targets(tables["peak"]["int8 state and gradients, clipping"]) == [5.5]
    assert tables["model_peaks"]["int8 state"]["gigabytes"] > 0


def test_whole_steps_and_the_head(bench, monkeypatch):
    def in_this_process(function, settings, *arguments):
        return function(settings, *arguments)

    for suite in (head, steps):
        monkeypatch.setattr(suite, "in_new_process", in_this_process)
    monkeypatch.setattr(head, "_trl_step", lambda settings, is_served: (1.0, 1.0))  # it takes seconds
    with on_processor("avx2"):
        tables = bench("--suite", "steps,head")
    rows, name = tables["steps"], "DistilGPT2, float32, 4 x 256"
    assert "no bfloat16" in rows["DistilGPT2, bfloat16, 4 x 256"]["skipped"]
    assert rows[name]["products_ms"] > 0 and rows[name]["peer"] == "torch"
    assert targets(tables["steps_start"][name]) == [4.0] and tables["steps_memory"][name]["ratio"] > 0
    assert [targets(row) for row in tables["steps_small"].values()] == [[1.1], [1.1]]
    assert targets(tables["head"]["stepfuse"]) == [1.25] and targets(tables["head_forms"]["entropy"]) == [100]
    assert targets(tables["head_memory"]["256 tokens"]) == [1.0]


def test_a_table_too_large_for_memory_is_reported(bench, monkeypatch):
    monkeypatch.setattr("stepfuse.cli.bench.suites.sparse._free_bytes", lambda settings: 0)
    assert "are free" in bench("sparseadam")["sparse_growth"]["lazy Adam"]["skipped"]


def test_startup_finds_that_only_torch_allocates_by_size(bench):
    tables = bench("--suite", "startup", "adamw")
    assert targets(tables["compile"]["AdamW"]) == [0.3]
    assert list(tables["first_step"]) == ["stepfuse", "torch default", "torch fused"]
    growth = {name: row["growth_kb"] for name, row in tables["allocation"].items()}
    assert growth.pop("torch's default AdamW") > 100
    assert max(growth.values()) < 4


def test_scaling_sees_the_state_in_peak_memory(bench):
    tables = bench("--suite", "scaling", "lion", "--scale", "0.1")
    assert len(tables["scaling"]) == 5
    peaks = {name: row["stepfuse_mb"] for name, row in tables["peak_memory"].items()}
    state = 4 * 8.19  # megabytes of momentum at this scale
    assert peaks["full size"] - peaks["a tenth of the size"] == pytest.approx(0.9 * state, rel=0.3)


PEER = """
import os, torch
print("a banner")
Lion = lambda params: torch.optim.SGD(params, lr=0.1)
Lamb = lambda params, weight_decay: torch.optim.SGD(params, lr=0.0)
LARS = lambda params, **options: os._exit(3)
"""


def test_peers_that_work_idle_crash_or_are_missing(bench, tmp_path, monkeypatch):
    (tmp_path / "pytorch_optimizer.py").write_text(PEER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torchao", None)
    rows = bench("--peer", "pytorch-optimizer", "--peer", "torchao")["peers"]
    assert len(rows) == 4
    assert rows["pytorch-optimizer Lion"]["torch_ms"] > 0
    assert "unchanged" in rows["pytorch-optimizer Lamb"]["skipped"]
    assert "code 3" in rows["pytorch-optimizer LARS"]["skipped"]
    assert "not installed" in rows["torchao AdamW8bit"]["skipped"]


@pytest.mark.gpu
def test_the_gpu_has_its_own_targets(bench):
    tables = bench("--device", "cuda", "--suite", "dense,mixed", "adamw")
    assert targets(tables["dense"]["AdamW"]) == pytest.approx([1.15])
    assert targets(tables["mixed"]["bfloat16, masters, clipping"]) == [0.5]
