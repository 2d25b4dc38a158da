"""The overlap check, against the sets of bytes that buffers really cover."""

import itertools
import random

import numpy as np
import pytest

from stepfuse.bridge.arrays import NUMPY
from stepfuse.runtime.overlap import Footprint, Use


def test_random_views_at_moving_addresses():
    generator, memory, outcomes = random.Random(0), np.arange(200, dtype=np.int32), set()
    for _ in range(150):
        forms = [(generator.randrange(7), generator.choice([1, 1, 2, 3, -1, -2])) for _ in range(5)]
        starts, footprint = [generator.randrange(20, 180) for _ in forms], None
        for _ in range(6):
            starts[generator.randrange(5)] = generator.randrange(20, 180)
            views = [memory[start::step][:count] for start, (count, step) in zip(starts, forms)]
            buffers = [NUMPY.describe(view, "a view") for view in views]
            if footprint is None:  # the first three are written
                uses = [(Use(place, buffer, place < 3), place) for place, buffer in enumerate(buffers)]
                footprint = Footprint(uses[2:], earlier=Footprint(uses[:2]))
            addresses = np.array([buffer.address for buffer in buffers])
            pairs = [(a, b) for a, b in itertools.combinations(range(5), 2) if {*views[a]} & {*views[b]}]
            if any(b < 3 for _, b in pairs):
                outcomes.add("refused")
                with pytest.raises(ValueError, match="share memory"):
                    footprint.endangered(addresses)
            else:
                readers = {b for a, b in pairs if a < 3}
                outcomes.add("copied" if readers else "apart")
                assert footprint.endangered(addresses).keys() == readers
    assert outcomes == {"refused", "copied", "apart"}
