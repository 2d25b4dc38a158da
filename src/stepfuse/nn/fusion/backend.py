"""The back end that Dynamo hands a captured graph to: `torch.compile(module, backend="stepfuse")`.

What it does not know stays a call of torch's, in the same order and under ordinary autograd.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from stepfuse.bridge.tensors.private_capture import checkpointed, is_fake, module_path, outside_dispatch_modes
from stepfuse.nn import head
from stepfuse.nn.fusion import idioms, operators, partition
from stepfuse.nn.fusion.nodes import calls, example
from stepfuse.nn.layers import attention, cross_entropy, dropout, linear

# Each has torch's signature, and hands back to torch whatever it cannot do faster.
_ON_A_CPU: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear.linear,
    torch.addmm: linear.addmm,
    functional.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    functional.cross_entropy: cross_entropy.cross_entropy,
}
_ATTENTIONS = functional.scaled_dot_product_attention, functional.multi_head_attention_forward
# These start no kernel, so the report leaves them out.
_FREE = "getitem view reshape flatten t transpose permute expand unsqueeze squeeze chunk split randint"

# What a graph does. For the name of a module and some work in its code, whether that work is ours.
# A layer of ours may hand its work back to torch, so for it this is None until it has run.
Notes = dict[tuple[str, str], bool | None]


def is_torch_patched() -> bool:
    """Whether a function that our layers call has been replaced. A graph would apply the patch twice."""
    others = functional.scaled_dot_product_attention, functional.cross_entropy
    return not (inspect.isbuiltin(functional.linear) and _ON_A_CPU.keys() >= {*others})


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _on_a_cpu(target: Any, path: str, notes: Notes) -> Callable[..., Any]:
    """Our function for one of torch's. It notes whether it did the work itself."""
    key = path, target.__name__
    notes[key] = None

    def layer(*args: Any, **kwargs: Any) -> Tensor:
        result = _ON_A_CPU[target](*args, **kwargs)
        if result.requires_grad:
            notes[key] = isinstance(result.grad_fn, BackwardCFunction)
        return result

    if target in _ON_A_CPU:
        return layer
    # Dynamo keeps `nn.MultiheadAttention` whole. This is torch's own code for it, calling our functions.
    names = {**vars(functional), **{item.__name__: _on_a_cpu(item, path, notes) for item in _ON_A_CPU}}
    return FunctionType(target.__code__, names, argdefs=target.__defaults__)


class SameMasks(TorchFunctionMode):
    """Under it, a module's own code draws the dropout masks that its graph would."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.dropout and not kwargs["inplace"]:
            function = dropout.dropout
        elif function in _ATTENTIONS:
            function = _on_a_cpu(function, "", {})
        else:
            return function(*args, **(kwargs or {}))
        with outside_dispatch_modes():
            return function(*args, **(kwargs or {}))


def _checkpoint_of(function: Callable[..., Any]) -> Callable[..., Any]:
    def unwatched(*args: Any) -> Any:  # under a mode that came later, attention would draw another mask
        with outside_dispatch_modes():
            return function(*args)

    return lambda *args, **options: checkpoint(unwatched, *args, **options)


def _runnable(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph as a function. If it raises, as a checkpoint makes it do, it still leaves its `with` blocks.

    Those have become plain calls. One that was skipped would leave `no_grad` on, or autocast's old weights.
    """
    graph = copy.deepcopy(module.graph)  # Dynamo goes on to read the arguments of its own
    switches: dict[str, Any] = {}

    def switch(done: dict[str, Any], name: str) -> Any:
        target, *given = switches[name]
        args, kwargs = fx.node.map_arg(given, lambda node: done[node.name])
        done[name] = target(*args, **kwargs)
        return done[name]

    with graph.inserting_before():
        record = graph.placeholder("switched")
    for node in graph.nodes:
        reads_no_tensor = all(item.name in switches for item in node.all_input_nodes)
        if node.op == "call_function" and example(node) is None and reads_no_tensor:
            switches[node.name] = node.target, node.args, node.kwargs
            node.target, node.args, node.kwargs = switch, (record, node.name), {}
    forward = fx.GraphModule(module, graph).forward

    def run(*args: Any) -> Any:
        done: dict[str, Any] = {}
        try:
            return forward(done, *args)
        except BaseException:
            for name in switches:
                if name not in done:
                    switch(done, name)
            raise

    return run


def rewrite(module: fx.GraphModule, notes: Notes) -> Callable[..., Any]:
    """The function that runs a captured graph. What it does is written to `notes`."""
    graph = module.graph
    for node in head.rewrite(module):  # from a head on, values are lazy, and no longer what Dynamo saw
        node.meta.pop("example_value", None)
        notes[module_path(node), "loss head"] = True
    idioms.simplify(graph)
    for draft in partition.fuse_regions(graph):
        names = ", ".join(dict.fromkeys(map(_name, draft.work())))
        for node in draft.work():
            notes[module_path(node), f"one kernel each way for {names}"] = True
        for node in draft.layers:
            notes[module_path(node), "it runs with the kernel before it"] = True
    for node in graph.nodes:
        first: Any = example(node.args[0]) if node.args and "out" not in node.kwargs else None
        if (inner := checkpointed(node)) is not None:  # Dynamo's own form is for tracers
            node.target, node.args = _checkpoint_of(rewrite(inner, notes)), node.args[1:]
        elif calls(node, (*_ON_A_CPU, *_ATTENTIONS)) and is_fake(first) and first.device.type == "cpu":
            node.target = _on_a_cpu(node.target, module_path(node), notes)
        elif node.op.startswith("call") and is_fake(example(node)) and _name(node) not in _FREE.split():
            notes[module_path(node), _name(node)] = node.target is operators.dropout
    return _runnable(module)


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The entry point that torch knows as `backend="stepfuse"`."""
    return rewrite(module, {})
