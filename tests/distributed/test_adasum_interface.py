"""AdaSum where an optimizer is expected, and what it refuses."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from support import processes
from support.adasum import assert_identical, drawn, oracle
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import stepfuse as sf
from stepfuse.distributed import AdaSum


def weight(value=1.0):
    return torch.full((3,), value, requires_grad=True)


def test_with_no_process_group_it_is_the_inner_optimizer():
    ours, theirs = weight(), weight()
    optimizers = [AdaSum(sf.optim.Adam([ours], lr=0.1)), sf.optim.Adam([theirs], lr=0.1)]
    for step in range(3):
        for param, optimizer in zip((ours, theirs), optimizers):
            param.grad = drawn([(3,)], 0, step=step)[0]
            optimizer.step()
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(optimizers[0].state_dict()["state"], optimizers[1].state_dict()["state"])


def test_attributes_are_the_inner_optimizers():
    inner = sf.optim.SGD([param := weight()], lr=1.0, max_grad_norm=10.0, ema_decay=0.5, ema_warmup=False)
    optimizer = AdaSum(inner)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups is inner.param_groups
    assert optimizer.state is inner.state
    optimizer.max_grad_norm = 2.5
    param.grad = torch.tensor([3.0, 0.0, 4.0])
    optimizer.step()
    assert (inner.max_grad_norm, float(optimizer.grad_norm)) == (2.5, 5.0)
    with optimizer.averaged():
        assert param.tolist() == pytest.approx([0.25, 1.0, 0.0], abs=1e-6)
    assert "SGD" in repr(optimizer)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_are_independent(duplicate):
    original = AdaSum(sf.optim.SGD([param := weight()], lr=0.5), "grad")
    twin = duplicate(original)
    (copied,) = twin.param_groups[0]["params"]
    copied.grad = torch.ones(3)
    twin.step()
    assert (twin.mode, copied.tolist(), param.tolist()) == ("grad", [0.5] * 3, [1.0] * 3)


def scheduled(mode):
    param, late, calls, seen = weight(dist.get_rank() + 1.0), weight(dist.get_rank() + 5.0), [], []
    optimizer = AdaSum(sf.optim.SGD([param], lr=0.5), mode)
    optimizer.add_param_group({"params": [late], "lr": 1.0})
    assert (param.tolist(), late.tolist()) == ([1.0] * 3, [5.0] * 3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    optimizer.register_step_post_hook(lambda *_: seen.append(param.tolist()))

    def closure():
        optimizer.zero_grad()
        calls.append(loss := param[dist.get_rank()] + late[2])
        loss.backward()
        return loss

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            with torch.no_grad():
                assert optimizer.step(closure) is calls[-1]
            scheduler.step()
    return len(calls), seen, late.tolist()


@pytest.mark.parametrize("mode", ["grad", "delta"])
def test_schedulers_closures_hooks_and_new_groups(mode):
    assert (
        processes.run(2, scheduled, mode) == [(2, [[0.5, 0.5, 1.0], [0.25, 0.25, 1.0]], [5.0, 5.0, 3.5])] * 2
    )


def searched():
    param, target = weight(0.0), drawn([(3,)], dist.get_rank())[0]
    optimizer = AdaSum(torch.optim.LBFGS([param]))

    def closure():
        optimizer.zero_grad()
        loss = (param - target).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return param.detach(), target


def test_an_optimizer_that_evaluates_its_closure_many_times():
    results, targets = zip(*processes.run(2, searched))
    assert_identical(results)
    torch.testing.assert_close(results[0], oracle(targets).float())


def partitioned():
    params = [weight(0.0), weight(0.0)]
    zero = ZeroRedundancyOptimizer(params, sf.optim.SGD, lr=1.0)
    with pytest.raises(ValueError, match="Use mode='grad'"):
        AdaSum(zero)
    params[0].grad, params[1].grad = drawn([(3,), (3,)], dist.get_rank())
    AdaSum(zero, "grad").step()
    return [-param.detach() for param in params]


def test_zero_redundancy_takes_combined_gradients():
    expected = [oracle(column).float() for column in zip(*(drawn([(3,), (3,)], rank) for rank in range(2)))]
    torch.testing.assert_close(processes.run(2, partitioned), [expected] * 2)


def mismatched():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="ranks differ"):
        AdaSum(torch.optim.SGD([torch.zeros(3 + rank)]))
    with pytest.raises(ValueError, match="ranks differ"):
        AdaSum(torch.optim.SGD([weight()]), ["grad", "delta"][rank])
    optimizer = AdaSum(torch.optim.SGD([weight()]))
    sharded = distribute_tensor(torch.zeros(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(ValueError, match="Parameter 1 is a DTensor"):
        optimizer.add_param_group({"params": [sharded]})
    return len(optimizer.param_groups)


def test_ranks_that_do_not_hold_copies_of_one_model_are_refused():
    assert processes.run(2, mismatched) == [1, 1]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: AdaSum([weight()]), TypeError, "optimizer is a list"),
        (lambda: AdaSum(AdaSum(torch.optim.SGD([weight()]))), TypeError, "no AdaSum"),
        (lambda: AdaSum(torch.optim.SGD([weight()]), "mean"), ValueError, "mode='mean'"),
        (lambda: AdaSum(torch.optim.SGD([weight()]), group=[0, 1]), TypeError, r"group=\[0, 1\]"),
        (lambda: AdaSum(torch.optim.LBFGS([weight()]), "grad"), ValueError, "LBFGS"),
        (lambda: AdaSum(torch.optim.SGD([torch.zeros(2, dtype=torch.int64)])), TypeError, "int64"),
        (lambda: AdaSum(sf.optim.SGD(sf.nn.HashEmbedding(2).parameters())), ValueError, "hashed table"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
