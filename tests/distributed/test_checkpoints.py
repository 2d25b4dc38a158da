"""Distributed checkpoints across world sizes, and recovery from a rank's death."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import processes, sharding
from support.adasum import drawn as drawn_for_rank
from support.sharding import ELEMENTWISE, STORAGE, assert_same, drawn, mesh, snapshot
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import stepfuse as sf

SHAPES = [*sharding.SHAPES, (130,)]


class Weights(nn.Module):
    def __init__(self, shapes, dtype, seed):
        super().__init__()
        self.weights = nn.ParameterList(drawn(shapes, dtype, seed))


def build(name, storage, shapes, seed, sharded=True):
    model = Weights(shapes, STORAGE[storage][0], seed)
    if sharded:
        fully_shard(model, mesh=mesh())
    return model, sharding.optimizer_for(name, storage, model.parameters())


def advance(model, optimizer, storage, steps):
    params = list(model.parameters())
    for step in steps:
        for param, grad in zip(
            params, sharding.gradients([p.shape for p in params], params[0].dtype, step, storage)
        ):
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
            param.grad = grad
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(params, optimizer)


def save(model, optimizer, folder):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def save_and_go_on(name, storage, folder, shapes=SHAPES, sharded=True):
    model, optimizer = build(name, storage, shapes, 0, sharded)
    advance(model, optimizer, storage, range(3))
    save(model, optimizer, folder)
    return advance(model, optimizer, storage, range(3, 5))


def resume(name, storage, folder, shapes=SHAPES, sharded=True):
    model, optimizer = build(name, storage, shapes, 77, sharded)
    load(model, optimizer, folder)
    return advance(model, optimizer, storage, range(3, 5))


def check_resharding(name, storage, folder, before, after):
    expected = processes.run(before, save_and_go_on, name, storage, folder)[0]
    assert_same(processes.run(after, resume, name, storage, folder)[-1], expected, name, storage)


@pytest.mark.parametrize("storage", [storage for storage in STORAGE if storage != "lazy"])
def test_every_storage_option_resumes_at_another_world_size(storage, tmp_path):
    check_resharding("AdamW", storage, tmp_path, 3, 2)


@pytest.mark.parametrize("name", ["ASGD", "Rprop", "NAdam", "Adagrad", "SGD"])
def test_state_that_starts_from_the_rate_or_counts_no_steps_resumes(name, tmp_path):
    check_resharding(name, "int8 state", tmp_path, 2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_optimizer_with_every_storage_option_resumes(name, storage, tmp_path):
    check_resharding(name, storage, tmp_path, 2, 4)


@pytest.mark.parametrize("storage", ["bfloat16 master", "int8 state"])
@pytest.mark.parametrize("from_shards", [True, False])
def test_checkpoints_pass_between_shards_and_whole_tensors(storage, from_shards, tmp_path):
    before, after = (3, 1) if from_shards else (1, 3)
    shapes = sharding.shapes_for(storage)
    expected = processes.run(before, save_and_go_on, "AdamW", storage, tmp_path, shapes, from_shards)[0]
    found = processes.run(after, resume, "AdamW", storage, tmp_path, shapes, not from_shards)[-1]
    assert_same(found, expected, "AdamW", storage)


def weights_with_four_bits(folder, resumes, sharded):
    model = Weights([(7, 130), (33, 64)], torch.bfloat16, 77 * resumes)
    if sharded:
        fully_shard(model, mesh=mesh())
    optimizer = sf.optim.AdamW(model.parameters(), lr=0.05, state_dtype="int4")
    if resumes:
        load(model, optimizer, folder)
    else:
        advance(model, optimizer, "rounded", range(3))
        save(model, optimizer, folder)
    assert all("exp_avg_nibbles" in state for state in optimizer.state.values())
    return advance(model, optimizer, "rounded", range(3, 5))


def test_four_bit_state_resumes_bit_for_bit_on_other_shards_or_none(tmp_path):
    expected = processes.run(3, weights_with_four_bits, tmp_path, False, True)[0]
    for count in (2, 1):
        found = processes.run(count, weights_with_four_bits, tmp_path, True, count > 1)[-1]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


SHORT_ROWS = [(200, 3), (50, 70)]


def moments_after_loading(folder, sharded):
    """The checkpoint's moments, as a float32 optimizer reads them from an 8-bit one that has loaded it."""
    model, optimizer = build("AdamW", "int8 state", SHORT_ROWS, 77, sharded)
    load(model, optimizer, folder)
    wide = sf.optim.AdamW(model.parameters(), state_dtype="float32")
    wide.load_state_dict(optimizer.state_dict())
    moments = [wide.state[param]["exp_avg"] for param in model.parameters()]
    return [value.full_tensor() if sharded else value for value in moments]


@pytest.mark.parametrize("from_shards", [True, False])
def test_blocks_that_run_across_short_rows_pass_between_shards_and_whole_tensors(from_shards, tmp_path):
    count = 2 if from_shards else 1
    expected = processes.run(count, save_and_go_on, "AdamW", "int8 state", tmp_path, SHORT_ROWS, from_shards)
    again = processes.run(count, resume, "AdamW", "int8 state", tmp_path, SHORT_ROWS, from_shards)
    torch.testing.assert_close(again[0], expected[0], rtol=0, atol=0)
    whole, cut = (
        processes.run(1 + sharded, moments_after_loading, tmp_path, sharded)[0] for sharded in (0, 1)
    )
    for ours, theirs in zip(cut, whole):  # cutting the blocks anew rounds once more
        assert theirs.abs().max() > 0.1
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=0 if from_shards else 0.016 * theirs.abs().max()
        )


def through_a_full_state_dict(storage):
    (first, its_optimizer), (second, other) = (build("AdamW", storage, SHAPES, seed) for seed in (0, 77))
    advance(first, its_optimizer, storage, range(3))
    options = StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(first, its_optimizer, options=options)
    set_state_dict(second, other, model_state_dict=weights, optim_state_dict=state, options=options)
    runs = [advance(*pair, storage, range(3, 5)) for pair in ((first, its_optimizer), (second, other))]
    assert_same(*runs, "AdamW", storage)


@pytest.mark.parametrize("storage", ["bfloat16 master", "int8 state"])
def test_full_state_dicts(storage):
    processes.run(3, through_a_full_state_dict, storage)


def train_until_killed(folder):
    model, optimizer = build("AdamW", "clipped", SHAPES, 0)
    advance(model, optimizer, "clipped", range(3))
    save(model, optimizer, folder)
    advance(model, optimizer, "clipped", [3])
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    advance(model, optimizer, "clipped", [4])


def assert_the_others_raised(outcomes):
    assert [outcome.died for outcome in outcomes] == [False, True, False]
    assert all(
        "RuntimeError" in outcome.error or "DistBackendError" in outcome.error for outcome in outcomes[::2]
    )


def test_when_a_rank_dies_the_others_raise_and_the_checkpoint_resumes(tmp_path):
    with processes.Ranks(3, timeout=90, collective_timeout=15) as ranks:
        assert_the_others_raised(ranks.attempt(train_until_killed, tmp_path / "killed"))
    found = processes.run(2, resume, "AdamW", "clipped", tmp_path / "killed")[0]
    assert_same(
        found, advance(*build("AdamW", "clipped", SHAPES, 0, False), "clipped", range(5)), "AdamW", "clipped"
    )


def combine_until_killed():
    param, rank = torch.zeros(1000, requires_grad=True), dist.get_rank()
    param.grad, inner = drawn_for_rank([(1000,)], rank)[0], sf.optim.SGD([param])
    sf.distributed.AdaSum(inner).step()  # compiles the kernels, under the long time limit
    optimizer = sf.distributed.AdaSum(inner, group=dist.new_group(timeout=timedelta(seconds=3)))
    if rank == 1:  # after the ranks have agreed to step, and before they exchange halves
        inner.register_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    optimizer.step()


def test_when_a_rank_dies_inside_adasum_the_others_raise():
    with processes.Ranks(3, timeout=60) as ranks:
        assert_the_others_raised(ranks.attempt(combine_until_killed))
