"""The same training on whole tensors and on shards, for comparison."""

import functools
import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import stepfuse as sf
from support.optimizers import ready

# Over 3 ranks: uneven shards, empty shards, and rows that end in part of an int8 block.
SHAPES = [(1601, 8), (1, 8), (5, 70)]
WHOLE_TENSOR = ("Muon", "MuonAdamW", "SOAP")
ELEMENTWISE = sorted(set(sf.optim.__all__) - {"from_rule", "muon_groups", "SparseAdam", *WHOLE_TENSOR})
# Options that make each optimizer keep state, and move weights by far more than a test's tolerance.
HYPERS = {"SGD": {"momentum": 0.9}, "LARS": {"lars_coeff": 0.5}, "Adadelta": {"lr": 1.0}}
HYPERS |= {
    "Prodigy": {"lr": 1.0, "d0": 0.05},
    "SOAP": {"precondition_frequency": 2, "max_precondition_dim": 99},
}
STORAGE = {
    "plain": (torch.float32, {}),
    "clipped": (torch.float32, {"max_grad_norm": 0.5, "loss_scale": 8.0, "skip_nonfinite": True}),
    "average": (torch.float32, {"ema_decay": 0.8}),
    "bfloat16 master": (torch.bfloat16, {"master_weights": True, "ema_decay": 0.8}),
    "float16 master": (torch.float16, {"master_weights": True}),
    "rounded": (torch.bfloat16, {"stochastic_rounding": True}),
    "bfloat16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "int8 state": (torch.float32, {"state_dtype": torch.int8}),
    "lazy": (torch.float32, {"lazy": True}),
}


def shapes_for(storage):
    """Many short rows share 8-bit blocks in a whole tensor but not in a shard, so those round differently."""
    return [(201, 64), *SHAPES[1:]] if storage == "int8 state" else SHAPES


def options(name, storage):
    return {"lr": 0.05, **HYPERS.get(name, {}), **STORAGE[storage][1]}


def optimizer_for(name, storage, params):
    return ready(getattr(sf.optim, name)(params, **options(name, storage)))


def drawn(shapes, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def gradients(shapes, dtype, step, storage):
    """Where a step may be skipped, the second one has an inf that one shard alone holds."""
    grads = drawn(shapes, dtype, step + 1)
    if step == 1 and STORAGE[storage][1].get("skip_nonfinite"):
        grads[0][-1, -1] = math.inf
    return grads


@functools.cache
def mesh(*shape):
    return init_device_mesh(
        "cpu", shape or (dist.get_world_size(),), mesh_dim_names=("a", "b")[: len(shape) or 1]
    )


def whole(tensor):
    if tensor.dtype is torch.int16:  # gloo does not carry it
        return whole(tensor.int()).short()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def snapshot(params, optimizer):
    """Weights and state, gathered."""
    states = [optimizer.state.get(param, {}) for param in params]
    return [whole(p) for p in params], [
        {name: whole(state[name]) for name in sorted(state)} for state in states
    ]


def assert_same(found, expected, name, storage):
    """Bit for bit, unless a norm is summed in another order, which changes its last float64 bits."""
    reduces = ("LARS", "LAMB", "Adafactor", "RowwiseAdagrad", "CAME", "Prodigy")
    exact = name not in reduces and storage != "clipped"
    tolerances = {"rtol": 0, "atol": 0} if exact else {}
    # An average over the rows of an empty matrix is NaN, as in torch.
    tolerances["equal_nan"] = name in ("Adafactor", "CAME")
    torch.testing.assert_close(found, expected, **tolerances, msg=lambda text: f"{name}, {storage}: {text}")
