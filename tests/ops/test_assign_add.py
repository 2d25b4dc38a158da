"""`assign_add` on integers, and on values that have too many axes."""

import numpy as np
import pytest
import torch

from stepfuse.ops import assign_add

each_library = pytest.mark.parametrize("make", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


@each_library
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integers_are_added_in_place(make, dtype):
    memory = np.arange(6, dtype=dtype).reshape(3, 2)
    data = make(memory.T)
    assert assign_add(data, 1) is data
    for value in (np.int64(2), make(np.array([3])), np.array([10, 20, 30], dtype), make(memory[:, 0] * 0)):
        assign_add(data, value)
    assert memory.tolist() == [[16, 17], [28, 29], [40, 41]]


@each_library
def test_integers_are_not_rounded_through_floats(make):
    count = make(np.array(2**62 + 1))
    assign_add(count, 2**53 + 1)
    assert count.item() == 2**62 + 2**53 + 2


@each_library
def test_a_view_of_the_data_is_read_before_the_write(make):
    data = make(np.arange(4).reshape(2, 2))
    assert assign_add(data, data.T).tolist() == [[0, 3], [3, 6]]


def test_another_frameworks_integers_are_written_in_their_own_memory():
    class Foreign:
        shape, dtype, memory = (2,), "Int32", np.zeros(2, np.int32)

        def asnumpy(self):
            return self.memory

    assert assign_add(Foreign(), torch.tensor([1, 2], dtype=torch.int32)).memory.tolist() == [1, 2]


@each_library
@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (0.5, TypeError, "value is 0.5"),
        (np.ones(3), TypeError, "dtype float64"),
        (np.ones(3, np.int64), TypeError, "dtype int64"),
        (np.ones(2, np.int8), ValueError, "does not broadcast"),
        (200, ValueError, "value=200 does not fit"),
        (None, TypeError, "value=None"),
    ],
)
def test_what_cannot_be_added_exactly_is_refused(make, value, error, message):
    data = make(np.zeros(3, np.int8))
    with pytest.raises(error, match=message):
        assign_add(data, value)
    assert not data.any()


def test_integers_that_cannot_be_written_are_refused():
    with pytest.raises(ValueError, match="read-only"):
        assign_add(np.broadcast_to(np.zeros(1, int), (3,)), 1)
    with pytest.raises(ValueError, match="overlap"):
        assign_add(torch.zeros(1, dtype=torch.int64).expand(3), 1)


@each_library
@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(("shape", "higher"), [((3,), (1, 1)), ((3,), (1, 3)), ((), (1,)), ((1,), (1, 1))])
def test_a_value_of_higher_rank_is_refused(make, dtype, shape, higher):
    data = make(np.zeros(shape, dtype))
    with pytest.raises(ValueError, match="no more axes"):
        assign_add(data, make(np.ones(higher, dtype)))
    assert not data.any()
