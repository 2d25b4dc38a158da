"""The compiled layers and losses against torch's, forward plus backward."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepfuse import nn
from stepfuse.cli.bench.report import PAIR, RATIO, STEPFUSE, Column, Table
from stepfuse.cli.bench.settings import Settings, Shape
from stepfuse.cli.bench.timing import Work, queued_medians, race
from stepfuse.lang.functions import exp, rotate_half
from stepfuse.nn.layers.attention import scaled_dot_product_attention

Layer = Callable[..., Tensor]

_ACTIVATIONS = "ReLU SELU GELU SiLU Mish LogSigmoid Softshrink Hardshrink Hardsigmoid Hardswish"
_LOSSES = "L1Loss MSELoss BCEWithLogitsLoss"
_TARGETS = {
    "Mish": 0.4,
    "BCEWithLogitsLoss": 0.5,
    "SELU": 0.8,
    "LogSigmoid": 0.8,
    "rms_norm": 0.3,
    "dropout": 0.1,
}
_NO_SLOWER = 1.05  # with room for noise, since a tie falls on either side of 1
_ATTENTION: list[tuple[str, tuple[int, ...], dict[str, Any]]] = [  # with batch, length, heads and key heads
    ("causal, shared keys", (4, 256, 9, 3), {"is_causal": True, "enable_gqa": True}),
    ("causal, shared keys", (1, 2048, 9, 3), {"is_causal": True, "enable_gqa": True}),
    ("causal, dropout", (4, 256, 12, 12), {"is_causal": True, "dropout_p": 0.1}),
    ("encoder", (8, 128, 12, 12), {}),
]


def _swiglu(gate: Tensor, value: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * value


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _leaves(settings: Settings, *shapes: Shape, dtype: str = "") -> list[Tensor]:
    like: dict[str, Any] = {"dtype": getattr(torch, dtype or settings.dtype), "device": settings.device}
    return [torch.randn(shape, **like, requires_grad=True) for shape in shapes]


def _both_ways(layer: Layer, inputs: Sequence[Tensor]) -> Work:
    leaves, upstream = [tensor for tensor in inputs if tensor.requires_grad], torch.randn_like(layer(*inputs))
    return lambda: torch.autograd.grad(layer(*inputs), leaves, upstream)


def _race(ours: Layer, theirs: Layer, inputs: Sequence[Tensor], settings: Settings) -> dict[str, float]:
    return race(_both_ways(ours, inputs), _both_ways(theirs, inputs), settings)


def _table(name: str, subject: str, settings: Settings) -> Table:
    return Table(name, f"Milliseconds, forward plus backward: {subject}, {settings.dtype}", PAIR)


def _elements(key: str, size: int, settings: Settings, targets: dict[str, float]) -> Table:
    table, (x, y) = _table(key, f"{size:,} elements", settings), _leaves(settings, (size,), (size,))
    for name in (*_ACTIVATIONS.split(), *_LOSSES.split()):
        inputs = [x, y.detach().sigmoid()] if name.endswith("Loss") else [x]
        times = _race(getattr(nn, name)(), getattr(torch.nn, name)(), inputs, settings)
        table.add(name, [targets.get(name, _NO_SLOWER)], **times)
    table.add("GELU, tanh", [_NO_SLOWER], **_race(nn.GELU("tanh"), torch.nn.GELU("tanh"), [x], settings))
    ours = nn.pointwise(lambda gate, value: gate / (1 + exp(-gate)) * value)
    table.add("SwiGLU, by pointwise", (), **_race(ours, _swiglu, [x, y], settings))
    return table


def _rows(settings: Settings) -> Table:
    rows, width = settings.scaled(1024), 768
    table = _table("layers_rows", f"{rows:,} rows of {width}", settings)
    x, up, weight, bias = _leaves(settings, (rows, width), (rows, width), (width,), (width,))
    target = torch.randint(width, (rows,), device=settings.device)
    layers: dict[str, tuple[list[Tensor], Layer]] = {
        "rms_norm": ([x, weight], lambda f, *_: f.rms_norm(x, [width], weight)),
        "layer_norm": ([x, weight, bias], lambda f, *_: f.layer_norm(x, [width], weight, bias)),
        "softmax": ([x], lambda f, _: f.softmax(x, -1)),
        "log_softmax": ([x], lambda f, _: f.log_softmax(x, -1)),
        "cross_entropy": ([x], lambda f, _: f.cross_entropy(x, target)),
        "dropout": ([x], lambda f, _: f.dropout(x, 0.1)),
        "swiglu": ([x, up], lambda f, *_: getattr(f, "swiglu", _swiglu)(x, up)),
    }
    for name, (inputs, layer) in layers.items():
        times = _race(partial(layer, nn.functional), partial(layer, torch.nn.functional), inputs, settings)
        table.add(name, [_TARGETS.get(name, _NO_SLOWER)], **times)
    return table


def _attention(settings: Settings) -> Iterator[Table]:
    table = _table("layers_rotary", "rotary embedding with heads of 64", settings)
    ours = nn.pointwise(lambda x, cos, sin: x * cos + rotate_half(x) * sin)
    for heads, tokens in ((9, settings.scaled(256)), (32, settings.scaled(2048))):
        x, turns = _leaves(settings, (4, tokens, heads, 64), (2, tokens, 64))
        times = _race(ours, _rotary, [x.transpose(1, 2), *turns.detach()], settings)
        table.add(f"4 × {tokens:,} tokens, {heads} heads", [_NO_SLOWER], **times)
    yield table
    table = _table("layers_attention", "attention with heads of 64", settings)
    layers: list[Layer] = [scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention]
    for name, (batch, length, heads, key_heads), options in _ATTENTION:
        shapes = [(batch, settings.scaled(length), count, 64) for count in (heads, key_heads, key_heads)]
        inputs = [leaf.transpose(1, 2) for leaf in _leaves(settings, *shapes)]
        times = _race(partial(layers[0], **options), partial(layers[1], **options), inputs, settings)
        table.add(f"{name}, {batch} × {shapes[0][1]:,}", (), **times)
    yield table


def _against_liger(settings: Settings) -> Table:
    tokens = settings.scaled(8192)
    title = f"Milliseconds, forward plus backward: {tokens:,} tokens of Llama 3.2 1B, bfloat16"
    table = Table("layers_liger", title, [STEPFUSE, Column("torch_ms", "Liger-Kernel"), RATIO])
    if not (settings.on_gpu and importlib.util.find_spec("liger_kernel")):
        table.skip("rms_norm, swiglu", "needs a GPU and liger-kernel")
        return table
    liger = importlib.import_module("liger_kernel.transformers.functional")
    cases: dict[str, tuple[list[Shape], Layer, Layer]] = {
        "rms_norm": (
            [(tokens, 2048), (2048,)],
            lambda x, weight: nn.functional.rms_norm(x, [2048], weight, 1e-6),
            lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6),
        ),
        "swiglu": ([(tokens, 8192)] * 2, nn.functional.swiglu, liger.liger_swiglu),
    }
    for name, (shapes, *layers) in cases.items():  # Liger-Kernel overwrites its inputs, so each has its own
        ours, theirs = (_both_ways(layer, _leaves(settings, *shapes, dtype="bfloat16")) for layer in layers)
        table.add(name, [1.05], **race(ours, theirs, settings, queued_medians))
    return table


def layers(settings: Settings) -> Iterator[Table]:
    yield _elements("layers", settings.scaled(4 << 20), settings, _TARGETS)
    yield _elements("layers_small", 1024, settings, {})
    yield _rows(settings)
    yield from _attention(settings)
    yield _against_liger(settings)
