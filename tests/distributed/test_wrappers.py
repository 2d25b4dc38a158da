"""Real models under DDP, FSDP2 and ZeroRedundancyOptimizer, against one process."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from support import processes, sharding
from support.sharding import (
    ELEMENTWISE,
    SHAPES,
    STORAGE,
    WHOLE_TENSOR,
    assert_same,
    drawn,
    mesh,
    snapshot,
    whole,
)
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import stepfuse as sf


class Probe(nn.Module):
    """Its gradients are its inputs, exactly, so that runs can be compared bit for bit."""

    def __init__(self, dtype, shapes=SHAPES):
        super().__init__()
        self.weights = nn.ParameterList(drawn(shapes, dtype, 0))

    def forward(self, grads):
        return sum((weight * grad).sum() for weight, grad in zip(self.weights, grads))


def probed(name, storage, wrap):
    dtype, shapes = STORAGE[storage][0], sharding.shapes_for(storage)
    model = wrap(Probe(dtype, shapes))
    optimizer = sharding.optimizer_for(name, storage, model.parameters())
    for step in range(4):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        # With few bits, the mean of equal gradients is exact.
        grads = sharding.gradients(shapes, dtype, step, storage)
        model([(grad * 16).round() / 16 for grad in grads]).backward()
        optimizer.step()
    return snapshot(list(model.parameters()), optimizer)


WRAPS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "DDP bucket views": lambda model: nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True
    ),
    "FSDP2": lambda model: fully_shard(model, mesh=mesh()),
    "HSDP": lambda model: fully_shard(model, mesh=mesh(2, 2)),
}


def compare_probes(wrap, cases):
    for name, storage in cases:
        found = probed(name, storage, WRAPS[wrap])
        if dist.get_rank() == 1:
            assert_same(found, probed(name, storage, lambda model: model), name, storage)


@pytest.mark.parametrize(("wrap", "size"), [("DDP", 2), ("DDP bucket views", 2), ("FSDP2", 2), ("HSDP", 4)])
def test_every_storage_option(wrap, size):
    processes.run(size, compare_probes, wrap, [("AdamW", storage) for storage in STORAGE])


def test_every_optimizer_on_bucket_views():
    processes.run(
        2, compare_probes, "DDP bucket views", [(n, "plain") for n in (*ELEMENTWISE, *WHOLE_TENSOR)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_optimizer_with_every_storage_option(name, wrap):
    processes.run(4, compare_probes, wrap, [(name, storage) for storage in STORAGE])


def compare_networks(layout):
    """Each rank has its own part of the batch. The oracle is torch's clipping and AdamW on all of it."""
    reference = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2), nn.Linear(2, 1)).double()
    model, rank, size = copy.deepcopy(reference), dist.get_rank(), dist.get_world_size()
    if layout == "FSDP2 and tensor parallel":
        parallelize_module(model, mesh(2, 2)["b"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh(2, 2)["a"], mp_policy=MixedPrecisionPolicy())
        rank, size = rank // 2, 2
    else:
        model = WRAPS[layout](model)
    ours = sf.optim.AdamW(model.parameters(), lr=0.05, eps=0.01, max_grad_norm=0.1)
    theirs = torch.optim.AdamW(reference.parameters(), lr=0.05, eps=0.01, foreach=False)
    for batch in drawn([(12, 5)] * 3, torch.float64, 1):
        ours.zero_grad(), theirs.zero_grad()
        model(batch.chunk(size)[rank]).square().mean().backward()
        reference(batch).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        ours.step(), theirs.step()
        assert norm > 0.1
        torch.testing.assert_close(ours.grad_norm, norm)
    torch.testing.assert_close([whole(param) for param in model.parameters()], list(reference.parameters()))


@pytest.mark.parametrize(
    ("layout", "size"), [("DDP bucket views", 3), ("FSDP2", 3), ("HSDP", 4), ("FSDP2 and tensor parallel", 4)]
)
def test_a_network_follows_torch_on_one_process(layout, size):
    processes.run(size, compare_networks, layout)


def zero_for(name, storage, params, **extra):
    kind, options = getattr(sf.optim, name), sharding.options(name, storage)
    return ZeroRedundancyOptimizer(params, kind, norm_group=dist.group.WORLD, **options, **extra)


def stepped(params, optimizer, storage, steps):
    """On step 2, only the first parameter has a gradient."""
    local, verdicts = getattr(optimizer, "optim", optimizer), []
    for step in steps:
        for param, grad in zip(params, sharding.gradients(SHAPES, params[0].dtype, step, storage)):
            param.grad = None if step == 2 and param is not params[0] else grad
        optimizer.step()
        verdicts.append((local.grad_norm, local.skipped))
    return [whole(param) for param in params], verdicts


def fresh(storage):
    return [nn.Parameter(weight) for weight in drawn(SHAPES, STORAGE[storage][0], 0)]


def compare_zero(cases, **extra):
    for name, storage in cases:
        ours, theirs = fresh(storage), fresh(storage)
        found = stepped(ours, zero_for(name, storage, ours, **extra), storage, range(4))
        if dist.get_rank() == dist.get_world_size() - 1:
            expected = stepped(theirs, sharding.optimizer_for(name, storage, theirs), storage, range(4))
            assert_same(found, expected, name, storage)


def test_zero_with_every_optimizer():
    names = {*ELEMENTWISE, *WHOLE_TENSOR} - {"AdamWScheduleFree"}  # ZeRO has no train() and eval()
    processes.run(2, compare_zero, [(name, "clipped") for name in sorted(names)])


@pytest.mark.parametrize("extra", [{}, {"parameters_as_bucket_view": True}, {"offload": "cpu"}], ids=str)
def test_zero_with_a_rank_that_owns_nothing(extra):
    storages = ["plain", "clipped", "average", "bfloat16 master", "float16 master"]
    processes.run(4, compare_zero, [("LAMB", storage) for storage in storages], **extra)


def compare_noisy_zero(storage):
    """Noise depends on a parameter's place in its own optimizer, so the oracle is each owner's, run alone."""
    ours, theirs = fresh(storage), fresh(storage)
    zero = zero_for("AdamW", storage, ours)
    places = [[id(p) for p in ours].index(id(own)) for own in zero.optim.param_groups[0]["params"]]
    found = stepped(ours, zero, storage, range(4))[0]
    alone = sharding.optimizer_for("AdamW", storage, [theirs[place] for place in places])
    expected = stepped(theirs, alone, storage, range(4))[0]
    assert_same([found[place] for place in places], [expected[place] for place in places], "AdamW", storage)
    return found


@pytest.mark.parametrize("storage", ["rounded", "bfloat16 state", "int8 state"])
def test_zero_with_stochastic_storage(storage):
    assert_same(*processes.run(2, compare_noisy_zero, storage), "AdamW", storage)


def zero_checkpoint(storage, steps, saved=None):
    params = fresh(storage) if saved is None else torch.load(io.BytesIO(saved))["params"]
    zero = zero_for("AdamW", storage, params)
    if saved is not None:
        zero.load_state_dict(torch.load(io.BytesIO(saved))["optimizer"])
    stepped(params, zero, storage, steps)
    zero.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save({"params": params, "optimizer": zero.state_dict()}, file := io.BytesIO())
        return file.getvalue()


@pytest.mark.parametrize(("storage", "size"), [("clipped", 4), ("bfloat16 master", 4), ("int8 state", 2)])
def test_zero_saves_and_resumes(storage, size):
    saved = processes.run(2, zero_checkpoint, storage, range(2))[0]
    resumed = torch.load(io.BytesIO(processes.run(size, zero_checkpoint, storage, range(2, 4), saved)[0]))
    straight = torch.load(io.BytesIO(processes.run(2, zero_checkpoint, storage, range(4))[0]))
    assert_same(
        *((run["params"], run["optimizer"]["state"]) for run in (resumed, straight)), "AdamW", storage
    )
    alone = sharding.optimizer_for("AdamW", storage, fresh(storage))
    alone.load_state_dict(resumed["optimizer"])
    torch.testing.assert_close(
        alone.state_dict()["state"], resumed["optimizer"]["state"], rtol=0, atol=0, check_dtype=False
    )


def evaluated_on_the_average(wrap):
    """FSDP2 keeps the weights that it gathered for a forward with no backward, which a swap makes stale."""
    model, grads = WRAPS.get(wrap, lambda model: model)(Probe(torch.float32)), drawn(SHAPES, torch.float32, 1)
    optimizer = sf.optim.SGD(model.parameters(), lr=0.1, ema_decay=0.75)
    model(grads).backward()
    optimizer.step()
    with torch.no_grad():
        before = model(grads)
        with optimizer.averaged():
            averaged = model(grads)
        optimizer.swap_in_average()
        model(grads)
        optimizer.swap_out_average()
        after = model(grads)
    assert not torch.nn.modules.module._global_forward_pre_hooks
    return before, averaged, after, [whole(value) for value in optimizer.averaged_state_dict(model).values()]


@pytest.mark.parametrize("wrap", ["DDP", "FSDP2"])
def test_the_average_is_swapped_in_and_out(wrap):
    torch.testing.assert_close(
        processes.run(2, evaluated_on_the_average, wrap)[1], evaluated_on_the_average(None)
    )


def scaled_on_shards(fused):
    model = WRAPS["FSDP2"](Probe(torch.float32))
    optimizer = sf.optim.SGD(model.parameters(), lr=1.0, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for step in range(2):
        optimizer.zero_grad()
        scaler.scale(model(sharding.gradients(SHAPES, torch.float32, step, "clipped"))).backward()
        scaler.step(optimizer)
        scaler.update()
    return [whole(param) for param in model.parameters()]


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_on_all_shards(fused):
    expected = [w - g for w, g in zip(*(drawn(SHAPES, torch.float32, seed) for seed in (0, 1)))]
    torch.testing.assert_close(processes.run(2, scaled_on_shards, fused), [expected] * 2)
