"""Optimizers on DTensors, against the same optimizer on whole tensors."""

import pytest
import torch
import torch.distributed as dist
from support import processes, sharding
from support.sharding import ELEMENTWISE, SHAPES, STORAGE, assert_same, drawn, mesh, snapshot, whole
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import stepfuse as sf
from stepfuse.compat import paddle


def spread(tensor, shape=(), placements=None):
    return distribute_tensor(tensor, mesh(*shape), placements or [Shard(0)], src_data_rank=None)


def trained(make, storage, shapes, place):
    dtype, norms = STORAGE[storage][0], []
    params = [torch.nn.Parameter(place(weight)) for weight in drawn(shapes, dtype, 0)]
    optimizer = make(params)
    for step in range(4):
        for param, grad in zip(params, sharding.gradients(shapes, dtype, step, storage)):
            param.grad = None if step == 2 and param is params[-1] else place(grad)
        optimizer.step()
        norms.append((optimizer.grad_norm, optimizer.skipped))
    return snapshot(params, optimizer), norms


def compare(names, storages, shapes=None, layout=()):
    for name in names:
        for storage in storages:

            def make(params, name=name, storage=storage):
                return sharding.optimizer_for(name, storage, params)

            own = shapes or sharding.shapes_for(storage)
            found = trained(make, storage, own, lambda tensor: spread(tensor, *layout))
            if dist.get_rank() == dist.get_world_size() - 1:
                assert_same(found, trained(make, storage, own, torch.clone), name, storage)


# Between them, these have per-tensor scalars, reductions, row state, and state that starts from the rate.
COMMON = ("AdamW", "ASGD", "LARS", "RowwiseAdagrad", "Rprop", "SGD")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in COMMON else pytest.mark.slow) for name in ELEMENTWISE]
)
def test_every_optimizer(name):
    processes.run(3, compare, [name], ["plain"], [*SHAPES, (2,), (0, 3)])


@pytest.mark.parametrize("storage", STORAGE)
def test_every_storage_option(storage):
    processes.run(3, compare, ["AdamW", "LAMB"], [storage])


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_optimizer_with_every_storage_option(name, size):
    processes.run(size, compare, [name], STORAGE)


@pytest.mark.parametrize(
    "placements",
    [[Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Replicate()]],
    ids=str,
)
def test_two_dimensional_meshes(placements):
    processes.run(4, compare, ["LAMB", "LARS"], ["clipped", "bfloat16 master"], SHAPES, ((2, 2), placements))


@sf.rule
def centred(param, grad, state, *, lr=0.1):
    spread = sf.norm(grad - sf.mean(grad))
    return param - lr * (grad - sf.max(-sf.abs(grad))) / spread


def compare_reductions():
    make = sf.optim.from_rule(centred)
    torch.testing.assert_close(*(trained(make, "plain", SHAPES, place) for place in (spread, torch.clone)))


def test_means_maxima_and_chained_reductions_are_those_of_the_whole():
    processes.run(3, compare_reductions)


def count_all_reduces():
    params = [torch.nn.Parameter(spread(weight)) for weight in drawn([(4, 3)] * 12, torch.float32, 0)]
    params += [torch.nn.Parameter(spread(torch.ones(3, dtype=torch.bfloat16)))]
    for param in params:
        param.grad = torch.ones_like(param)
    groups = [{"params": params[:5]}, {"params": params[5:], "weight_decay": 0.0}]
    optimizers = [sf.optim.AdamW(params), sf.optim.AdamW(params, max_grad_norm=1.0, skip_nonfinite=True)]
    optimizers.append(sf.optim.LAMB(groups, max_grad_norm=1.0))
    counts, all_reduce = [], dist.all_reduce

    def counting(*args, **kwargs):
        counts[-1] += 1
        return all_reduce(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", counting)
        for optimizer in optimizers:
            for _ in range(2):
                counts.append(0)
                optimizer.step()
    return counts


def test_one_all_reduce_per_pass():
    assert processes.run(2, count_all_reduces) == [[0, 0, 1, 1, 2, 2]] * 2


def mixed_placements():
    """A plain tensor, a replicated one and two sharded ones, one with a partial sum for its gradient."""
    weights, grads = drawn([(4, 3)] * 4, torch.float32, 0), drawn([(4, 3)] * 4, torch.float32, 1)
    layouts = [None, [Replicate()], [Shard(0)], [Shard(1)]]
    params = [
        torch.nn.Parameter(w.clone() if at is None else spread(w, (), at)) for w, at in zip(weights, layouts)
    ]
    for param, weight, grad, at in zip(params, weights, grads, layouts):
        weight.grad, param.grad = grad, grad if at is None else spread(grad, (), at)
    params[2].grad = DTensor.from_local(grads[2] / 2, mesh(), [Partial()])
    optimizer = sf.optim.SGD(params, lr=1.0, max_grad_norm=1.0)
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(weights, 1.0))
    torch.optim.SGD(weights, lr=1.0).step()
    torch.testing.assert_close([whole(param) for param in params], weights)


def test_each_element_counts_once_in_the_global_norm():
    processes.run(2, mixed_placements)


def pipeline_stages():
    """Two stages with different parameters, each sharded over two ranks."""
    grid = mesh(2, 2)
    stage = grid.get_local_rank("a")
    grads = [drawn([(5, 3)], torch.float32, 1), drawn([(7,), (2, 2)], torch.float32, 2)]
    params = [torch.nn.Parameter(distribute_tensor(0 * grad, grid["b"], [Shard(0)])) for grad in grads[stage]]
    for param, grad in zip(params, grads[stage]):
        param.grad = distribute_tensor(grad, grid["b"], [Shard(0)])
    sf.optim.SGD(params, lr=1.0, max_grad_norm=1.0, norm_group=grid.get_group("a")).step()
    norm = torch.nn.utils.get_total_norm([*grads[0], *grads[1]])
    torch.testing.assert_close([whole(param) for param in params], [-grad / norm for grad in grads[stage]])


def test_norm_group_joins_pipeline_stages():
    processes.run(4, pipeline_stages)


def outside_the_mesh():
    param = torch.nn.Parameter(distribute_tensor(torch.ones(4, 2), DeviceMesh("cpu", [0, 1]), [Shard(0)]))
    param.grad = distribute_tensor(torch.full((4, 2), 2.0), param.device_mesh, [Shard(0)])
    sf.optim.LARS([param], lr=1.0, lars_coeff=0.75, weight_decay=1.0).step()
    return param.to_local().flatten().tolist()


def test_a_rank_outside_the_mesh_has_nothing_to_update():
    assert processes.run(3, outside_the_mesh) == [[0.25] * 4, [0.25] * 4, []]


def int8_layouts():
    layouts = [((6, 70), Shard(0)), ((6, 70), Shard(1)), ((200,), Shard(0))]
    params = [torch.nn.Parameter(spread(torch.ones(shape), (), [at])) for shape, at in layouts]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = sf.optim.Lion(params, state_dtype=torch.int8)
    optimizer.step()
    states = [optimizer.state[param].items() for param in params]
    return [{name: value.dtype for name, value in state if isinstance(value, DTensor)} for state in states]


def test_int8_state_stays_float32_unless_shards_are_whole_rows():
    coded, plain = {"exp_avg_codes": torch.int8, "exp_avg_scales": torch.float32}, {"exp_avg": torch.float32}
    assert processes.run(2, int8_layouts)[0] == [coded, plain, plain]


def refusal(name, options, message):
    param = torch.nn.Parameter(spread(torch.ones(1, 4)))  # one rank's shard is empty
    param.grad = torch.ones_like(param)
    options = {key: dist.group.WORLD if value == "world" else value for key, value in options.items()}
    with pytest.raises((ValueError, RuntimeError), match=message):
        getattr(sf.optim, name)([param], **options).step()
    assert whole(param).tolist() == [[1.0] * 4]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Adam", {"offload": "cpu"}, "FSDP's own CPU offload"),
        ("Adam", {"max_grad_norm": 1.0, "norm_group": "world"}, "would count .* more than once"),
        ("Adam", {"differentiable": True}, "differentiable"),
        ("SparseAdam", {}, "dense gradients"),
    ],
)
def test_what_cannot_be_sharded_is_refused_on_every_rank(name, options, message):
    processes.run(2, refusal, name, options, message)


def clipped_by_group_norm(**keywords):
    param = torch.nn.Parameter(torch.zeros(2, 2) if keywords else spread(torch.zeros(2, 2)))
    param.grad = torch.ones_like(param)
    clip = paddle.ClipGradByGlobalNorm(1.0)
    paddle.Momentum(1.0, parameters=[param], grad_clip=clip, **keywords).step()
    return whole(param).flatten().tolist()


def group_norm_across_stages():
    with pytest.raises(ValueError, match="Clip with max_grad_norm"):
        clipped_by_group_norm(norm_group=dist.group.WORLD)


def test_a_parameter_groups_norm_spans_shards_but_not_stages():
    assert processes.run(2, clipped_by_group_norm) == [[-0.5] * 4] * 2
    processes.run(2, group_norm_across_stages)
