"""AdaSum's arithmetic and messages, against a serial float64 oracle."""

import math

import pytest
import torch
import torch.distributed as dist
from support import processes
from support.adasum import assert_identical, drawn, oracle

import stepfuse as sf
from stepfuse.distributed import AdaSum
from stepfuse.distributed.adasum import buckets

SHAPES = [(1,), (), (7,), (4, 0), (33, 5), (2,), (70001,), (3, 4, 5)]
WORLDS = [2, 3, 4, 5, *(pytest.param(size, marks=pytest.mark.slow) for size in (6, 7, 8, 11))]


def combined(grads_by_rank, mode="grad", capacity=buckets.CAPACITY, members=None):
    """What SGD with a rate of 1 subtracts from zero weights, given each rank's gradients."""
    group = None if members is None else dist.new_group(members)
    rank = sf.distributed.get_rank(group)
    if rank < 0:
        with pytest.raises(ValueError, match="outside"):
            AdaSum(torch.optim.SGD([torch.zeros(1)]), group=group)
        return None
    examples = [next((g for g in column if g is not None), torch.zeros(3)) for column in zip(*grads_by_rank)]
    params = [torch.zeros(grad.shape, dtype=grad.dtype, requires_grad=True) for grad in examples]
    for param, grad in zip(params, grads_by_rank[rank]):
        param.grad = grad
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "CAPACITY", capacity)
        AdaSum(torch.optim.SGD(params, lr=1.0), mode, group).step()
    return [-param.detach() for param in params]


def check(grads_by_rank, tolerance=3e-7, **options):
    results = processes.run(len(grads_by_rank), combined, grads_by_rank, **options)
    assert_identical(results)
    for found, column in zip(results[0], zip(*grads_by_rank)):
        expected = oracle([torch.zeros_like(found) if grad is None else grad for grad in column])
        scale = float(expected.abs().max()) if expected.numel() else 0.0
        torch.testing.assert_close(found.to(expected.dtype), expected, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("size", WORLDS)
@pytest.mark.parametrize("mode", ["grad", "delta"])
@pytest.mark.parametrize("capacity", [buckets.CAPACITY, 8])
def test_matches_the_serial_oracle(size, mode, capacity):
    check([drawn(SHAPES, rank) for rank in range(size)], mode=mode, capacity=capacity)


def test_orthogonal_tensors_add_and_equal_ones_average():
    grads = [
        [torch.tensor([3.0, 0.0]), torch.tensor([1.0, 2.0])],
        [torch.tensor([0.0, 4.0]), torch.tensor([1.0, 2.0])],
    ]
    assert [part.tolist() for part in processes.run(2, combined, grads)[0]] == [[3.0, 4.0], [1.0, 2.0]]


@pytest.mark.parametrize("mode", ["grad", "delta"])
@pytest.mark.parametrize("size", [3, 5])
def test_zero_and_missing_gradients_leave_the_others_unchanged(size, mode):
    grads = [drawn([(9,)] * (2 * size + 3), rank) for rank in range(size)]
    for rank in range(size):
        grads[rank][rank].zero_()
        grads[rank][size + rank] = None
        grads[rank][-1] = None
        grads[rank][-2].zero_()
        grads[rank][-3] = grads[rank][-3] if rank == size - 1 else None
    check(grads, mode=mode)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_dot_products_neither_overflow_nor_underflow(factor):
    check([[grad * factor for grad in drawn([(50,), (3,)], rank)] for rank in range(3)])


@pytest.mark.parametrize("mode", ["grad", "delta"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-14), (torch.complex64, 3e-7), (torch.bfloat16, 2**-8), (torch.float16, 2**-11)],
)
def test_dtypes(dtype, tolerance, mode):
    grads = [
        [*drawn([(5, 3), (), (9,)], rank, dtype), *drawn([(3,)], rank, torch.float64)] for rank in range(3)
    ]
    check(grads, tolerance, mode=mode)


def test_gradients_that_are_strided_broadcast_or_shared():
    grads = [drawn([(6, 4), (8,), (1,), (5,), (5,)], rank) for rank in range(2)]
    for own in grads:
        own[:3] = own[0].T, own[1][::2], own[2].expand(4)
    grads[0][4] = grads[0][3]
    check(grads)


def test_a_subgroup_counts_its_own_ranks():
    grads = [drawn([(11,)], rank) for rank in range(3)]
    outside, *results = processes.run(4, combined, grads, members=[1, 2, 3])
    assert outside is None
    assert_identical(results)
    torch.testing.assert_close(results[0][0], oracle([own[0] for own in grads]).float())


@pytest.mark.parametrize("length", [1, 5, 1000])
def test_schedules_agree_and_send_at_most_twice_the_vector(length):
    for size in range(1, 41):
        schedules = [buckets.levels(rank, size, length) for rank in range(size)]
        sent = {(r, peer, span) for r, own in enumerate(schedules) for lv in own for peer, span in lv.sends}
        taken = {
            (peer, r, span) for r, own in enumerate(schedules) for lv in own for peer, span in lv.receives
        }
        assert sent == taken
        for own in schedules:
            assert all(sum(len(span) for _, span in level.receives) == len(level.kept) for level in own)
            assert all(len(level.kept) <= (length + 1) // 2 for level in own)
            # What a rank receives on the way down, it sends on the way back.
            total = sum(len(span) for level in own for _, span in (*level.sends, *level.receives))
            assert total <= 2 * length + math.log2(size)


def traffic(shapes):
    params = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    optimizer = AdaSum(sf.optim.SGD(params), "grad")
    for param, grad in zip(params, drawn(shapes, dist.get_rank())):
        param.grad = grad
    sizes, send = [], dist.batch_isend_irecv

    def counting(operations):
        sizes.extend(op.tensor.nbytes for op in operations if op.op is dist.isend)
        return send(operations)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", counting)
        optimizer.step()
    return sizes


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_messages_are_fused_and_their_bytes_bounded(size):
    for sizes in processes.run(size, traffic, [(1000,)] * 50):
        assert 0 < len(sizes) <= 10
        assert 200_000 <= sum(sizes) <= 2 * 200_000
