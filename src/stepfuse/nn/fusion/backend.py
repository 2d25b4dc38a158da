"""The back end that Dynamo hands a captured graph to: `torch.compile(module, backend="stepfuse")`.

What it does not know stays a call of torch's, in the same order and under ordinary autograd.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stepfuse.bridge.tensors.private_capture import checkpointed, is_fake, module_path
from stepfuse.nn import head
from stepfuse.nn.fusion import idioms, partition
from stepfuse.nn.fusion.nodes import calls, example
from stepfuse.nn.layers import attention, cross_entropy, linear

# Each has torch's signature, and hands back to torch whatever it cannot do faster.
_ON_A_CPU: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear.linear,
    torch.addmm: linear.addmm,
    functional.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    functional.cross_entropy: cross_entropy.cross_entropy,
}
# These start no kernel, so the report leaves them out.
_FREE = "getitem view reshape flatten t transpose permute expand unsqueeze squeeze chunk split randint"

# What a graph does. For the name of a module and some work in its code, whether that work is ours.
Notes = dict[tuple[str, str], bool]


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _on_a_cpu(target: Any, path: str, notes: Notes) -> Callable[..., Any]:
    """Our function for one of torch's. It notes whether it did the work itself."""

    def layer(*args: Any, **kwargs: Any) -> Tensor:
        result = _ON_A_CPU[target](*args, **kwargs)
        if result.requires_grad:
            notes[path, target.__name__] = isinstance(result.grad_fn, BackwardCFunction)
        return result

    if target in _ON_A_CPU:
        return layer
    # Dynamo keeps `nn.MultiheadAttention` whole. This is torch's own code for it, calling our functions.
    names = {**vars(functional), **{item.__name__: _on_a_cpu(item, path, notes) for item in _ON_A_CPU}}
    return FunctionType(target.__code__, names, argdefs=target.__defaults__)


def _checkpoint_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.update_wrapper(functools.partial(checkpoint, function), function, ("__name__",), ())


def rewrite(module: fx.GraphModule, notes: Notes) -> Callable[..., Any]:
    """The function that runs a captured graph. What it does is written to `notes`."""
    graph = module.graph
    for node in head.rewrite(module):  # from a head on, values are lazy, and no longer what Dynamo saw
        node.meta.pop("example_value", None)
        notes[module_path(node), "loss head"] = True
    idioms.simplify(graph)
    for draft in partition.fuse_regions(graph):
        names = ", ".join(dict.fromkeys(map(_name, draft.work())))
        notes.update({(module_path(node), f"one kernel each way for {names}"): True for node in draft.work()})
        notes.update(
            {(module_path(node), "it runs with the kernel before it"): True for node in draft.layers}
        )
    for node in graph.nodes:
        first = example(node.args[0]) if node.args else None
        if (inner := checkpointed(node)) is not None:  # Dynamo's own form is for tracers
            node.target, node.args = _checkpoint_of(rewrite(inner, notes)), node.args[1:]
        elif (
            calls(node, (*_ON_A_CPU, functional.multi_head_attention_forward))
            and is_fake(first)
            and first.device.type == "cpu"
        ):
            if "out" not in node.kwargs:
                node.target = _on_a_cpu(node.target, module_path(node), notes)
        elif node.op.startswith("call") and is_fake(example(node)) and _name(node) not in _FREE.split():
            notes[module_path(node), _name(node)] = False
    return fx.GraphModule(module, graph).forward


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The entry point that torch knows as `backend="stepfuse"`."""
    return rewrite(module, {})
