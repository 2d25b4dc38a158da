"""The compiled layers and losses against torch's, forward plus backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepfuse import nn
from stepfuse.cli.bench import columns
from stepfuse.cli.bench.report import Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, progress
from stepfuse.lang.expr import Expr
from stepfuse.lang.functions import exp
from stepfuse.nn.layers.attention import scaled_dot_product_attention

Layer = Callable[..., Tensor]

_LARGE, _SMALL = 4 << 20, 1024
_ACTIVATIONS = (
    *("ReLU", "SELU", "GELU", "SiLU", "Mish", "LogSigmoid"),
    *("Softshrink", "Hardshrink", "Hardsigmoid", "Hardswish"),
)
_LOSSES = ("L1Loss", "MSELoss", "BCEWithLogitsLoss")
_TARGETS = {"Mish": (0.4,), "BCEWithLogitsLoss": (0.5,), "SELU": (0.8,), "LogSigmoid": (0.8,)}
_TARGETS |= {"rms_norm": (0.3,), "dropout": (0.1,)}
_SWIGLU = "SwiGLU, by pointwise"
_ATTENTION: list[tuple[str, tuple[int, ...], dict[str, Any]]] = [  # with batch, length, heads and key heads
    ("causal, shared keys", (4, 256, 9, 3), {"is_causal": True, "enable_gqa": True}),
    ("causal, shared keys", (1, 2048, 9, 3), {"is_causal": True, "enable_gqa": True}),
    ("causal, dropout", (4, 256, 12, 12), {"is_causal": True, "dropout_p": 0.1}),
    ("encoder", (8, 128, 12, 12), {}),
]


def _swiglu(gate: Expr, value: Expr) -> Expr:
    return gate / (1 + exp(-gate)) * value


def _torch_swiglu(gate: Tensor, value: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * value


def _pairs() -> Iterator[tuple[str, Layer, Layer]]:
    for name in (*_ACTIVATIONS, *_LOSSES):
        yield name, getattr(nn, name)(), getattr(torch.nn, name)()
        if name == "GELU":
            yield "GELU, tanh", nn.GELU(approximate="tanh"), torch.nn.GELU(approximate="tanh")
    yield _SWIGLU, nn.pointwise(_swiglu), _torch_swiglu


def _both_ways(layer: Layer, inputs: Sequence[Tensor], upstream: Tensor | None) -> Work:
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(layer(*inputs), leaves, upstream)


def _table(key: str, size: int, settings: Settings, targets: Mapping[str, tuple[float, ...]]) -> Table:
    progress(f"  {size:,} elements")
    title = f"Milliseconds, forward plus backward: {size:,} elements, {settings.dtype}"
    table = Table(key, title, columns.PAIR)
    generator = torch.Generator(settings.device).manual_seed(0)
    like: dict[str, Any] = {"dtype": getattr(torch, settings.dtype), "device": settings.device}
    x, value, upstream = (torch.randn(size, generator=generator, **like) for _ in range(3))
    target = torch.rand(size, generator=generator, **like)
    x.requires_grad_()
    value.requires_grad_()
    for name, ours, theirs in _pairs():
        inputs = [x, target] if name in _LOSSES else [x, value] if name == _SWIGLU else [x]
        seed = None if name in _LOSSES else upstream
        work = {"ours": _both_ways(ours, inputs, seed), "torch": _both_ways(theirs, inputs, seed)}
        times = medians(work, settings)
        bounds = targets.get(name, columns.NO_SLOWER if name != _SWIGLU else ())  # torch has no such layer
        table.add(name, bounds, **columns.pair(times["ours"], times["torch"]))
    return table


def _rows_table(settings: Settings) -> Table:
    rows, width = settings.scaled(1024), 768
    title = f"Milliseconds, forward plus backward: {rows:,} rows of {width}, {settings.dtype}"
    table = Table("layers_rows", title, columns.PAIR)
    like: dict[str, Any] = {"dtype": getattr(torch, settings.dtype), "device": settings.device}
    x, up, upstream = (torch.randn(rows, width, **like).requires_grad_() for _ in range(3))
    weight, bias = (torch.randn(width, **like).requires_grad_() for _ in range(2))
    target = torch.randint(width, (rows,), device=settings.device)
    layers: dict[str, tuple[list[Tensor], Callable[[Any], Tensor]]] = {
        "rms_norm": ([x, weight], lambda f: f.rms_norm(x, [width], weight)),
        "layer_norm": ([x, weight, bias], lambda f: f.layer_norm(x, [width], weight, bias)),
        "softmax": ([x], lambda f: f.softmax(x, -1)),
        "log_softmax": ([x], lambda f: f.log_softmax(x, -1)),
        "cross_entropy": ([x], lambda f: f.cross_entropy(x, target)),
        "dropout": ([x], lambda f: f.dropout(x, 0.1)),
        "swiglu": ([x, up], lambda f: getattr(f, "swiglu", _torch_swiglu)(x, up)),
    }

    def both_ways(name: str, library: Any) -> object:
        leaves, layer = layers[name]
        return torch.autograd.grad(layer(library), leaves, None if name == "cross_entropy" else upstream)

    for name in layers:
        libraries = {"ours": nn.functional, "torch": torch.nn.functional}
        times = medians({key: partial(both_ways, name, value) for key, value in libraries.items()}, settings)
        table.add(name, _TARGETS.get(name, columns.NO_SLOWER), **columns.pair(times["ours"], times["torch"]))
    return table


def _attention_table(settings: Settings) -> Table:
    title = f"Milliseconds, forward plus backward: attention with heads of 64, {settings.dtype}"
    table = Table("layers_attention", title, columns.PAIR)
    like: dict[str, Any] = {"dtype": getattr(torch, settings.dtype), "device": settings.device}
    layers: dict[str, Layer] = {
        "ours": scaled_dot_product_attention,
        "torch": torch.nn.functional.scaled_dot_product_attention,
    }
    for name, (batch, length, heads, key_heads), options in _ATTENTION:
        shapes = [
            (batch, settings.scaled(length), count, 64) for count in (heads, key_heads, key_heads, heads)
        ]
        *inputs, upstream = (torch.randn(shape, **like).transpose(1, 2).requires_grad_() for shape in shapes)
        work = {key: _both_ways(partial(layer, **options), inputs, upstream) for key, layer in layers.items()}
        times = medians(work, settings)
        table.add(f"{name}, {batch} × {shapes[0][1]:,}", (), **columns.pair(times["ours"], times["torch"]))
    return table


def run(settings: Settings) -> list[Table]:
    return [
        _table("layers", settings.scaled(_LARGE), settings, _TARGETS),
        _table("layers_small", _SMALL, settings, {_SWIGLU: (2.0,)}),
        _rows_table(settings),
        _attention_table(settings),
    ]
