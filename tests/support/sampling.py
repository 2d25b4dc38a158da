"""Keeps the default suite under ten minutes."""

import pytest


def every(stride, values):
    """Parameters of which one in `stride` runs by default. `make test-slow` runs the others."""
    return [
        pytest.param(value, marks=[pytest.mark.slow] if index % stride else [])
        for index, value in enumerate(values)
    ]
