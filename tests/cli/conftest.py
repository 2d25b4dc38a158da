import json
import sys
from typing import NamedTuple

import pytest

from stepfuse.cli import main

RULES = """
import stepfuse as sf

@sf.rule(state=("velocity",))
def heavy_ball(param, grad, state, *, lr=0.1, momentum=0.9):
    state.velocity = momentum * state.velocity + grad
    return param - lr * state.velocity

@sf.rule
def needs_a_rate(param, grad, state, *, lr):
    return param - lr * grad

def undecorated(param, grad, state):
    return param
"""


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def bench(cli):
    """Runs the benchmark at a tiny size, and gives each table's rows by name."""

    def run(*words):
        code, out, err = cli("bench", "--json", "--scale", "0.001", "--repeats", "1", *words)
        assert code == 0, err
        return {t["name"]: {row["name"]: row for row in t["rows"]} for t in json.loads(out)["tables"]}

    return run


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, as the working directory."""
    (tmp_path / "my_rules.py").write_text(RULES)
    (tmp_path / "broken_rules.py").write_text("raise RuntimeError('no licence')")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "other.json").write_text('{"version": 1, "tables": 3}')
    (tmp_path / "newer.json").write_text('{"version": 2}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_rules", None)
