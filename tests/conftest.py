import os
import sys

import pytest
import torch

if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
