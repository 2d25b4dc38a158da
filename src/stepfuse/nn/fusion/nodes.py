"""What Dynamo's examples tell of a graph's nodes: their shapes, and who can see or write their memory."""

import itertools
import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.private_capture import is_fake, storage_id

Outline = tuple[str, ...]  # a shape as text, which can be compared without a guard on its symbols
Order = tuple[int, ...]


def spellings(names: str) -> frozenset[Any]:
    """The targets by which a graph may call the operators with these names: functions, and methods' names."""
    owners = (torch, functional, operator)
    found = [getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)]
    return frozenset([*found, *names.split()])


# These write to an operand, and leave no trace of that on the examples.
_SILENT_WRITERS = spellings("batch_norm instance_norm embedding embedding_bag")
# torch's own gradients of these read the operands.
_PRODUCTS, _CURVES = spellings("mul"), spellings("pow square abs log log1p erf silu gelu mish layer_norm")


def example(value: Any) -> Any:
    """What Dynamo knows of a node's value: a fake tensor, a symbol, or None."""
    return value.meta.get("example_value") if isinstance(value, fx.Node) else None


def calls(value: Any, targets: Collection[Any]) -> bool:
    """Whether this is a node that calls one of these functions or methods."""
    return isinstance(value, fx.Node) and value.op.startswith("call") and value.target in targets


def outline(value: Any) -> Outline:
    return tuple(map(str, getattr(example(value), "shape", ())))


def broadcast(*outlines: Outline) -> Outline:
    """The outline to which these broadcast. Where they cannot, the first has its way."""
    axes = itertools.zip_longest(*map(reversed, outlines), fillvalue="1")
    return tuple([next((size for size in sizes if size != "1"), "1") for sizes in axes][::-1])


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors(item)
    elif is_fake(value):
        yield value


def _needs_grad(node: Any) -> bool:
    return getattr(example(node), "requires_grad", False)


def has_effects(node: fx.Node) -> bool:
    """Whether the node may do more than give a value: return it, write a tensor, or enter `no_grad`."""
    if node.op in ("placeholder", "get_attr"):
        return False
    return example(node) is None or calls(node, _SILENT_WRITERS)


class Aliases:
    """Knows each tensor of a graph by its storage, which it shares with its views."""

    def __init__(self, graph: fx.Graph) -> None:
        self._written: set[int] = set()
        self._outside: set[int] = set()  # those that other code can reach
        for node in graph.nodes:
            for tensor in _tensors(example(node)):
                if private.version(tensor):
                    self._written.add(storage_id(tensor))
                if not node.op.startswith("call") or any(map(has_effects, node.users)):
                    self._outside.add(storage_id(tensor))

    def is_written(self, node: fx.Node) -> bool:
        """Whether the graph ever writes this value in place."""
        return any(storage_id(tensor) in self._written for tensor in _tensors(example(node)))

    def is_private(self, node: fx.Node) -> bool:
        """Whether nothing can overwrite or hook this value."""
        is_outside = any(storage_id(tensor) in self._outside for tensor in _tensors(example(node)))
        return not (is_outside or self.is_written(node))

    def may_change(self, node: fx.Node, readers: Collection[fx.Node]) -> bool:
        """Whether the model could overwrite this value before backward, and torch's gradients not mind."""
        if self.is_private(node):
            return False
        for reader in readers:
            factors = [item for item in reader.args if item is not node] or reader.args[1:]
            if calls(reader, _PRODUCTS) and any(map(_needs_grad, factors)):
                return False
            if calls(reader, _CURVES) and _needs_grad(node):
                return False
        return True
