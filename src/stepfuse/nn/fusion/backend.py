"""The back end that Dynamo hands a captured graph to: `torch.compile(module, backend="stepfuse")`.

What it does not know stays a call of torch's, in the same order and under ordinary autograd.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stepfuse.bridge.tensors import products
from stepfuse.bridge.tensors.private_capture import checkpointed, is_fake, module_path
from stepfuse.nn import head
from stepfuse.nn.fusion import idioms, partition
from stepfuse.nn.fusion.idioms import calls, example
from stepfuse.nn.layers import attention, cross_entropy, linear

# Each has torch's signature, and hands back to torch whatever it cannot do faster.
_ON_A_CPU: dict[Any, Callable[..., Any]] = {
    functional.linear: linear.linear,
    torch.addmm: linear.addmm,
    functional.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    functional.cross_entropy: cross_entropy.cross_entropy,
}
# Dynamo keeps this function whole. Here is torch's own code for it, calling the functions above.
_ON_A_CPU[functional.multi_head_attention_forward] = _attend = FunctionType(
    functional.multi_head_attention_forward.__code__,
    {**vars(functional), **{function.__name__: function for function in _ON_A_CPU.values()}},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)
# These start no kernel, so the report leaves them out.
_FREE = "getitem size view reshape flatten t transpose permute expand unsqueeze squeeze chunk split randint"


class Notes(NamedTuple):
    """What a compiled graph does, by the name of the module whose code it was."""

    fused: dict[str, list[str]]
    left: dict[str, list[str]]  # the operators that stay torch's


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _describe_layer(node: fx.Node) -> str:
    if calls(node, (functional.linear, torch.addmm)):
        return f"products {products.describe(example(node).dtype)}"
    return "cross-entropy in one kernel each way" if "entropy" in _name(node) else "attention for a CPU"


def _rewrite(module: fx.GraphModule, notes: Notes) -> Callable[..., Any]:
    graph = module.graph
    idioms.simplify(graph)
    for members, layers in partition.fuse_regions(graph):
        names = ", ".join(dict.fromkeys(map(_name, members)))
        for path in dict.fromkeys(map(module_path, members)):
            notes.fused[path].append(f"one kernel each way for {names}")
        for layer in layers:
            notes.fused[module_path(layer)].append("its input is computed again, not saved")
    for node in graph.nodes:
        if (inner := checkpointed(node)) is not None:  # Dynamo's own form is for tracers
            node.target, node.args = _checkpoint_of(_rewrite(inner, notes)), node.args[1:]
        elif calls(node, _ON_A_CPU) and _is_on_cpu(node) and "out" not in node.kwargs:
            notes.fused[module_path(node)].append(_describe_layer(node))
            node.target = _ON_A_CPU[node.target]
        elif node.op.startswith("call") and is_fake(example(node)) and _name(node) not in _FREE.split():
            notes.left[module_path(node)].append(_name(node))
    return fx.GraphModule(module, graph).forward


def _is_on_cpu(node: fx.Node) -> bool:
    return all(
        is_fake(example(item)) and example(item).device.type == "cpu" for item in node.all_input_nodes[:2]
    )


def _checkpoint_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.update_wrapper(functools.partial(checkpoint, function), function, ("__name__",), ())


def compiled(module: fx.GraphModule) -> tuple[Callable[..., Any], Notes]:
    """The function that runs a captured graph, and what it does."""
    notes = Notes(defaultdict(list), defaultdict(list))
    return _rewrite(module, notes), notes


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The entry point that torch knows as `backend="stepfuse"`."""
    for node in head.rewrite(module):  # from a head on, values are lazy, and no longer what Dynamo saw
        node.meta.pop("example_value", None)
    return compiled(module)[0]
