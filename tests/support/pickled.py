"""The training runs whose pickles are kept in tests/data.

Run this file, with a release on PYTHONPATH, to write that release's pickles into the folder that you name.
"""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import stepfuse as sf
from stepfuse.compat import mindspore, paddle

STEPS_BEFORE = 3


def values(shape, seed):
    """Multiples of 1/64, which bfloat16 holds exactly. They come from no generator, which might change."""
    count = int(np.prod(shape))
    return (np.round(64 * np.sin(np.arange(count) * (1.7 + seed) + seed)) / 64).reshape(shape)


def linear(dtype=torch.float32):
    model = torch.nn.Linear(66, 2, dtype=dtype)  # a row is one 8-bit block and part of another
    with torch.no_grad():
        for seed, param in enumerate(model.parameters()):
            param.copy_(torch.from_numpy(values(param.shape, seed)))
    return model


def adamw(dtype, **keywords):
    model = linear(dtype)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}]
    return model, sf.optim.AdamW(groups, lr=0.05, betas=(0.7, 0.8), eps=0.02, weight_decay=0.1, **keywords)


def on_a_model(kind, **options):
    model = linear()
    return model, kind(model.parameters(), **options)


def stepper():
    arrays = [param.detach().numpy().copy() for param in linear().parameters()]
    return arrays, sf.Stepper(sf.rules.adam, arrays, lr=0.05, eps=0.02, max_grad_norm=2.0, ema_decay=0.8)


def mindspore_adam():
    model = linear()
    named = zip(("fc.weight", "norm.beta"), model.parameters())
    rate = mindspore.ExponentialDecayLR(0.1, 0.5, 2)
    return model, mindspore.Adam(named, rate, eps=0.02, weight_decay=0.3, loss_scale=4.0)


def mindspore_ordered():
    model = linear()
    groups = [{"params": [model.bias], "lr": 0.2}, {"params": [model.weight]}]
    return model, mindspore.Momentum([*groups, {"order_params": model.parameters()}], 0.1, 0.5)


def paddle_adamw():
    model = linear()
    return model, paddle.AdamW(
        paddle.lr.ExponentialDecay(0.1, 0.7),
        epsilon=0.02,
        parameters=model.named_parameters(),
        weight_decay=0.3,
        apply_decay_param_fun="weight".__eq__,
        grad_clip=paddle.ClipGradByGlobalNorm(2.0),
    )


def adasum():
    model, inner = adamw(torch.float32, max_grad_norm=2.0)
    return model, sf.distributed.AdaSum(inner, mode="grad")


EXACT = {
    "plain": lambda: adamw(torch.float32),
    "clipped": lambda: adamw(
        torch.float32, max_grad_norm=2.0, loss_scale=4.0, skip_nonfinite=True, ema_decay=0.8, fused=True
    ),
    "from_rule": lambda: on_a_model(sf.optim.from_rule(sf.rules.rmsprop), lr=0.02, momentum=0.5),
    "adafactor": lambda: on_a_model(sf.optim.Adafactor, lr=0.05, weight_decay=0.1),
    "stepper": stepper,
    "mindspore": mindspore_adam,
    "mindspore_ordered": mindspore_ordered,
    "paddle": paddle_adamw,
    "adasum": adasum,
}
# Their bits depend on rounding noise, or on the processor's bfloat16 matrix products.
ROUNDED = {
    "masters_int8_average": lambda: adamw(
        torch.bfloat16, master_weights=True, state_dtype=torch.int8, ema_decay=0.8
    ),
    "stochastic_rounding": lambda: adamw(torch.bfloat16, stochastic_rounding=True),
    "muon_adamw": lambda: on_a_model(sf.optim.MuonAdamW, lr=0.05, eps=0.02, max_grad_norm=2.0),
}
RUNS = {**EXACT, **ROUNDED}


def weights(model):
    """The weights, as tensors that share their memory."""
    if isinstance(model, list):
        return [torch.from_numpy(array) for array in model]
    return [param.detach() for param in model.parameters()]


def train(model, optimizer, steps):
    for step in steps:
        grads = [values(w.shape, 10 * (step + 1) + index) for index, w in enumerate(weights(model))]
        if isinstance(optimizer, sf.Stepper):
            optimizer.step([grad.astype(np.float32) for grad in grads])
            continue
        for param, grad in zip(model.parameters(), grads):
            param.grad = torch.from_numpy(grad).to(param.dtype)
        optimizer.step()
        optimizer.zero_grad()
        if isinstance(optimizer, paddle.AdamW):
            optimizer._scheduler.step()
    return weights(model)


def write(folder):
    """Each file holds a model and its optimizer, and beside them their contents as plain data."""
    folder.mkdir(exist_ok=True)
    for name, make in RUNS.items():
        model, optimizer = make()
        trained = train(model, optimizer, range(STEPS_BEFORE))
        plain = copy.deepcopy({"weights": trained, "state_dict": optimizer.state_dict()})
        saved = {"model": model, "optimizer": optimizer, **plain}
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(saved, protocol=4))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
