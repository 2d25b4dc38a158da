import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Trainers collect garbage at every run, which would go through all of torch and transformers."""
    gc.freeze()
    yield
    gc.unfreeze()
