"""Other frameworks' tensors, played by stand-ins that export memory as the real ones do.

real_frameworks.py, beside this file, runs the real ones outside CI.
"""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import stepfuse as sf
from stepfuse.bridge.foreign import as_numpy


class Exporter:
    def __init__(self, inner, **options):
        self.inner, self.shape, self.options = inner, list(inner.shape), options

    def __dlpack__(self, **asked):
        return self.inner.__dlpack__(**asked, **self.options)


class OldExporter(Exporter):
    def __dlpack__(self):
        return self.inner.__dlpack__()


class CopyingOldExporter(Exporter):
    def __dlpack__(self):
        return self.inner.clone().__dlpack__()


class PaddleParameter(Exporter):
    stop_gradient, version = False, 0

    def __dlpack__(self, **asked):
        raise BufferError("requires gradients")

    def detach(self):
        return Exporter(self.inner)

    def __array__(self, *args, **kwargs):
        return self.inner.numpy().copy()

    def _bump_inplace_version(self):
        self.version += 1


class MindSporeTensor:
    def __init__(self, inner):
        self.inner, self.shape = inner, inner.shape

    def asnumpy(self):
        return np.ascontiguousarray(self.inner)

    def data_ptr(self):
        return self.inner.ctypes.data


@pytest.mark.parametrize("kind", [Exporter, OldExporter, PaddleParameter])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_dlpack_views_are_written_in_place(kind, dtype):
    base = torch.zeros(3, 3, dtype=dtype)
    view, grad = kind(base.T[1:]), kind(torch.arange(6, dtype=dtype).reshape(2, 3))
    assert sf.ops.assign_add(view, grad) is view
    sf.Stepper(sf.rules.sgd, [view], lr=kind(torch.tensor([3.0], dtype=dtype))).step([grad])
    assert base.tolist() == [[0, 0, -6], [0, -2, -8], [0, -4, -10]]


@pytest.mark.parametrize("shape", [(), (0, 2)])
def test_dlpack_without_dimensions_or_elements(shape):
    data = torch.ones(shape)
    sf.ops.assign_add(OldExporter(data), 2)
    assert torch.equal(data, torch.full(shape, 3.0))


def test_paddle_is_told_of_the_write():
    weight, value = PaddleParameter(torch.ones(2)), PaddleParameter(torch.ones(2))
    sf.ops.assign_add(weight, value)
    assert (weight.version, value.version) == (1, 0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_mindspore_tensors_are_written_and_their_views_refused(dtype):
    data = np.ones((2, 2), dtype)
    sf.ops.assign_add(MindSporeTensor(data), MindSporeTensor(np.array([[1, 2], [3, 4]], dtype).T))
    with pytest.raises(ValueError, match=r"data .* exports a copy"):
        sf.ops.assign_add(MindSporeTensor(data.T), 1.0)
    assert data.tolist() == [[2, 4], [3, 5]]


NUMPY_EXPORTS_FLAGS = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1.0"
)


def frozen():
    array = np.ones(2, np.float32)
    array.flags.writeable = False
    return Exporter(array)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        pytest.param(frozen, "read-only", marks=NUMPY_EXPORTS_FLAGS),
        (lambda: type("Array", (OldExporter,), {"__module__": "jaxlib._jax"})(torch.ones(2)), "read-only"),
        pytest.param(
            lambda: Exporter(np.ones(2, np.float32), copy=True), "exports a copy", marks=NUMPY_EXPORTS_FLAGS
        ),
        (lambda: CopyingOldExporter(torch.ones(2)), "exports a copy"),
    ],
)
def test_what_cannot_be_written_is_refused_but_can_be_read(make, message):
    array = make()
    with pytest.raises(ValueError, match=message):
        sf.ops.assign_add(array, 1.0)
    with pytest.raises(ValueError, match=message):
        sf.Stepper(sf.rules.sgd, [array])
    assert sf.ops.assign_add(np.ones(2, np.float32), array).tolist() == [2, 2]


@pytest.mark.parametrize(
    "array",
    [
        Exporter(torch.ones(2, device="meta")),
        Exporter(torch.ones(2).to_sparse()),
        Exporter(torch.ones(2).to(torch.float8_e4m3fn)),
        torch.ones(2)._neg_view(),
    ],
    ids=["meta", "sparse", "float8", "negated"],
)
def test_what_has_no_plain_memory_is_refused(array):
    with pytest.raises(TypeError, match=r"value .* does not share its memory"):
        sf.ops.assign_add(np.ones(2, np.float32), array)


def test_a_view_keeps_the_memory_alive_and_then_frees_it():
    owner = np.arange(4.0)
    alive, view = weakref.ref(owner), as_numpy(Exporter(owner), "array", write=True)
    del owner
    assert alive() is not None and view.tolist() == [0, 1, 2, 3]
    del view
    gc.collect(0)
    assert alive() is None
