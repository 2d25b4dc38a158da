"""`info`, `explain`, bad arguments, and life without torch."""

import subprocess
import sys

import pytest
import torch

import stepfuse as sf


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "COMMAND"),
        ("train", "invalid choice"),
        ("demo --steps 0", "'0' is not a count"),
        ("demo --steps 1.5", "'1.5' is not a count"),
        ("demo --text missing.txt", "No such file"),
        ("demo --text .", "Is a directory"),
        ("demo --text empty.txt", "is empty"),
        ("explain adamz", "adamw"),
        ("explain swiglu", "Add --gpu"),
        ("explain adamw --dtype int8", "invalid choice"),
        ("explain adamw lr", "NAME=VALUE"),
        ("explain adamw rate=1", "no hyper-parameter 'rate'"),
        ("explain adamw lr=fast", "adamw cannot be compiled"),
        ("explain adamw state_dtype=int2", "state_dtype='int2'"),
        ("explain adamw master_weights=true stochastic_rounding=true", "cannot be combined"),
        ("explain nowhere:rule", "No module named 'nowhere'"),
        ("explain nowhere.py:rule", "No such file"),
        ("explain :", "cannot be imported"),
        ("explain broken_rules:rule", "no licence"),
        ("explain my_rules:undecorated", "heavy_ball"),
        ("bench adamz", "AdamW"),
        ("bench my_rules:needs_a_rate", "no default for 'lr'"),
        ("bench --suite dense,fast", "'fast' is not a suite"),
        ("bench muon --suite dense", "matrix"),
        ("bench --shapes vgg", "resnet50"),
        ("bench --threads -1", "is not a count"),
        ("bench --threads 100000", "too many"),
        ("bench --scale nan", "out of range"),
        ("bench --device tpu", "cuda:N"),
        ("bench --device cuda:99", "is not there"),
        ("bench --json --markdown", "not allowed"),
        ("bench --load missing.json", "No such file"),
        ("bench --load empty.txt", "does not hold"),
        ("bench --load other.json", "does not hold"),
        ("bench --load newer.json", "version 2"),
        ("bench adam --load other.json", "Drop the optimizers"),
    ],
)
def test_bad_arguments_exit_with_2(cli, project, words, message):
    code, out, err = cli(*words.split())
    assert (code, out) == (2, "")
    assert message in err.splitlines()[-1]


def test_a_bad_environment_variable_exits_with_2(cli, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", "fast")
    code, _, err = cli("info")
    assert code == 2
    assert "STEPFUSE_BACKEND='fast'" in err


def test_info_reports_what_is_in_use(cli, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", "eager")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    facts = {line[:18].strip(): line[18:] for line in cli("info").out.splitlines()}
    assert facts["torch"] == torch.__version__
    assert facts["threads, NumPy"].startswith("3,")
    assert facts["threads, torch"].startswith(f"{torch.get_num_threads()},")
    assert facts["back ends"].startswith("eager")
    assert facts["CPU features"]


@pytest.mark.parametrize(
    ("words", "headline"),
    [
        ("AdamW", "adamw on float32: 1 pass, 28 bytes"),
        ("PowerSign --dtype float64", "power_sign on float64: 1 pass, 40 bytes"),
        ("sgd momentum=0.9", "sgd on float32: 1 pass, 20 bytes"),
        ("adam amsgrad=false betas=0.8,0.9", "adam on float32: 1 pass, 28 bytes"),
        ("adam max_grad_norm=1 --dtype bfloat16 master-weights=True", "adam on bfloat16: 2 passes, 28 bytes"),
        ("my_rules:heavy_ball", "heavy_ball on float32: 1 pass, 20 bytes"),
        ("my_rules.py:needs_a_rate lr=1e-3", "needs_a_rate on float32: 1 pass, 12 bytes"),
    ],
)
def test_explain(cli, project, words, headline):
    code, out, _ = cli("explain", *words.split())
    assert code == 0
    assert out.startswith(headline)
    assert "LLVM:" in out


def test_explain_can_leave_out_the_code(cli):
    assert cli("explain", "lamb", "--no-code").out == sf.explain(sf.rules.lamb, code=False) + "\n"


@pytest.mark.parametrize(
    ("words", "launches"),
    [("sgd momentum=0.9", ["update"]), ("rms_norm shape=64,256", ["forward", "backward", "backward"])],
)
def test_explain_lists_gpu_kernels(cli, words, launches):
    pytest.importorskip("triton")
    title, headings, *rows = cli("explain", *words.split(), "--gpu", "--dtype", "bfloat16").out.splitlines()
    assert f"{len(launches)} launch" in title and "registers" in headings and "instructions" in headings
    assert [row.split()[0] for row in rows] == launches
    assert all(8 <= int(row.split()[3]) <= 255 for row in rows)


def without_torch(*words):
    script = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('stepfuse', run_name='__main__')"
    )
    return subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("words", "expected"), [("info", "not installed"), ("explain lion", "20 bytes")])
def test_commands_that_need_no_torch(words, expected):
    done = without_torch(*words.split())
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout


@pytest.mark.parametrize("command", ["demo", "bench"])
def test_commands_that_need_torch_name_the_extra(command):
    done = without_torch(command)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "pip install '.[torch]'" in line
