"""MindSpore's AdaSum wrappers."""

import pytest
import torch
import torch.distributed as dist
from support import processes
from support.adasum import assert_identical, drawn, oracle

from stepfuse.compat import mindspore
from stepfuse.compat.mindspore.adasum import AdaSumByDeltaWeightWrapCell, AdaSumByGradWrapCell

CELLS = [AdaSumByGradWrapCell, AdaSumByDeltaWeightWrapCell]
SHAPES = [(4, 3), (5,)]


def first_step(kind):
    """Adam's first step is the gradient's sign, which tells the two wrappers apart."""
    params, grads = (
        [torch.zeros(shape, requires_grad=True) for shape in SHAPES],
        drawn(SHAPES, dist.get_rank()),
    )
    groups = [{"params": params[1:]}, {"params": params[:1]}, {"order_params": params}]
    cell = kind(mindspore.Adam(groups, learning_rate=1.0))
    cell(grads)
    assert_identical([grads, drawn(SHAPES, dist.get_rank())])
    assert ([param.grad for param in params], cell.global_step) == ([None, None], 1)
    return [-param.detach() for param in params]


@pytest.mark.parametrize("kind", CELLS)
def test_a_call_takes_a_combined_step(kind):
    results = processes.run(3, first_step, kind)
    assert_identical(results)
    for found, column in zip(results[0], zip(*(drawn(SHAPES, rank) for rank in range(3)))):
        expected = (
            oracle(column).sign() if kind is AdaSumByGradWrapCell else oracle([g.sign() for g in column])
        )
        torch.testing.assert_close(found, expected.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", CELLS)
def test_rows_and_missing_gradients(kind):
    table, other = torch.zeros(3, 2, requires_grad=True), torch.zeros(2, requires_grad=True)
    kind(mindspore.Momentum([table, other], 1.0, 0.9))([(torch.tensor([2, 2]), torch.ones(2, 2)), None])
    assert (table.tolist(), other.tolist()) == ([[0, 0], [0, 0], [-2, -2]], [0, 0])


@pytest.mark.parametrize("kind", CELLS)
def test_bad_arguments(kind):
    with pytest.raises(TypeError, match="optimizer is a Linear"):
        kind(torch.nn.Linear(1, 1))
    cell = kind(mindspore.Adam([weight := torch.zeros(2, requires_grad=True)]))
    with pytest.raises(TypeError, match="grads is a Tensor"):
        cell(torch.ones(2))
    with pytest.raises(ValueError, match="2 entries for 1 parameters"):
        cell([torch.ones(2)] * 2)
    with pytest.raises(ValueError, match=r"grads\[0\] has shape \(3,\)"):
        cell([torch.ones(3)])
    assert weight.tolist() == [0, 0]
