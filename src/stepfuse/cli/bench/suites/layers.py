"""The compiled layers and losses against torch's, forward plus backward."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepfuse import nn
from stepfuse.cli.bench import columns
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, progress
from stepfuse.lang.expr import Expr
from stepfuse.lang.functions import exp, rotate_half
from stepfuse.nn.layers.attention import scaled_dot_product_attention

Layer = Callable[..., Tensor]

_LARGE, _SMALL = 4 << 20, 1024
_QUEUED = 10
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


def _rotary(x: Expr, cos: Expr, sin: Expr) -> Expr:
    return x * cos + rotate_half(x) * sin


def _torch_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _rotary_table(settings: Settings) -> Table:
    title = f"Milliseconds, forward plus backward: rotary embedding with heads of 64, {settings.dtype}"
    table = Table("layers_rotary", title, columns.PAIR)
    like: dict[str, Any] = {"dtype": getattr(torch, settings.dtype), "device": settings.device}
    layers: dict[str, Layer] = {"ours": nn.pointwise(_rotary), "torch": _torch_rotary}
    for heads, tokens in ((9, settings.scaled(256)), (32, settings.scaled(2048))):
        x, upstream = (torch.randn(4, tokens, heads, 64, **like).transpose(1, 2) for _ in range(2))
        inputs = [x.requires_grad_(), *torch.randn(2, tokens, 64, **like)]
        times = medians({key: _both_ways(layer, inputs, upstream) for key, layer in layers.items()}, settings)
        name = f"4 × {tokens:,} tokens, {heads} heads"
        table.add(name, columns.NO_SLOWER, **columns.pair(times["ours"], times["torch"]))
    return table


def _liger_table(settings: Settings) -> Table:
    """Each sample queues several calls, as a model does, so that the device's time decides."""
    tokens = settings.scaled(8192)
    title = f"Milliseconds, forward plus backward: {tokens:,} tokens of Llama 3.2 1B, bfloat16"
    table = Table(
        "layers_liger", title, [columns.STEPFUSE, Column("liger_ms", "Liger-Kernel"), columns.RATIO]
    )
    if not (settings.on_gpu and importlib.util.find_spec("liger_kernel")):
        table.skip("rms_norm, swiglu", "needs a GPU and liger-kernel")
        return table
    liger = importlib.import_module("liger_kernel.transformers.functional")
    cases: dict[str, tuple[list[tuple[int, ...]], Layer, Layer]] = {
        "rms_norm": (
            [(tokens, 2048), (2048,)],
            lambda x, weight: nn.functional.rms_norm(x, [2048], weight, 1e-6),
            lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6),
        ),
        "swiglu": ([(tokens, 8192)] * 2, nn.functional.swiglu, liger.liger_swiglu),
    }

    def queued(work: Work) -> None:
        for _ in range(_QUEUED):
            work()

    for name, (shapes, ours, theirs) in cases.items():
        works: dict[str, Work] = {}
        for key, layer in {"ours": ours, "liger": theirs}.items():  # Liger-Kernel overwrites its inputs
            upstream, *inputs = (
                torch.randn(shape, dtype=torch.bfloat16, device=settings.device)
                for shape in (shapes[0], *shapes)
            )
            works[key] = partial(queued, _both_ways(layer, [x.requires_grad_() for x in inputs], upstream))
        times = medians(works, settings)
        mine, peer = times["ours"] / _QUEUED, times["liger"] / _QUEUED
        table.add(name, (1.05,), stepfuse_ms=mine, liger_ms=peer, ratio=mine / peer)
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
        _rotary_table(settings),
        _attention_table(settings),
        _liger_table(settings),
    ]
