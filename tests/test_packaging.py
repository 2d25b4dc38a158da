"""What the package asks pip for, and what its messages tell users to ask for."""

import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


@pytest.fixture
def project():
    tomllib = pytest.importorskip("tomllib")
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def by_name(lines):
    return {item.name: item for item in (Requirement(line) for line in lines if line and line[0] != "#")}


def test_no_extra_installs_a_triton_over_torchs_own(project):
    extras = project["optional-dependencies"]
    assert list(extras) == ["torch"]
    assert "triton" not in by_name([*project["dependencies"], *extras["torch"]])


def test_llvmlite_is_capped_at_the_tested_release(project):
    allowed = by_name(project["dependencies"])["llvmlite"].specifier
    (pin,) = by_name((ROOT / "requirements-dev.txt").read_text().splitlines())["llvmlite"].specifier
    major, minor, _ = pin.version.split(".")
    assert pin.version in allowed
    assert f"{major}.{int(minor) + 1}.0" not in allowed


def test_triton_is_pinned_for_linux_only():
    marker = by_name((ROOT / "requirements-dev.txt").read_text().splitlines())["triton"].marker
    systems = ("linux", "darwin", "win32")
    assert [system for system in systems if marker.evaluate({"sys_platform": system})] == ["linux"]


def test_nothing_tells_users_to_install_stepfuse_from_the_index():
    patterns = ("*.md", "docs/*.md", "examples/*.py", "src/**/*.py")
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    command = re.compile(r"pip install ['\"]?stepfuse")
    assert [file.name for file in files if command.search(file.read_text())] == []
