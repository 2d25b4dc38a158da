import pytest
from support.layers import at_any_size


@pytest.fixture(autouse=True)
def _at_any_size():
    with at_any_size():
        yield
