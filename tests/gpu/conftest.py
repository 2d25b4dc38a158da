import pytest


@pytest.fixture
def interpreter(monkeypatch):
    pytest.importorskip(
        "triton.language"
    )  # first, or Triton's own functions stay interpreted for other tests
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("STEPFUSE_BACKEND", "triton")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["interpreter", "cuda"])
def device(request):
    """Where Triton's kernels run. One test serves both, so CI exercises the code of the GPU tests."""
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    return request.param
