import os
import sys
import tempfile

import pytest
import torch

from stepfuse.runtime import disk

if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def pytest_configure(config):
    """Where the temporary directory is memory, `tmp_path` moves into the project, so state can go on disk."""
    if sys.platform == "linux":
        try:
            disk.check_directory(tempfile.gettempdir())
        except ValueError:
            (folder := config.rootpath / ".pytest_cache").mkdir(exist_ok=True)
            os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(folder))


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
