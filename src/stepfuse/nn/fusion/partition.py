"""Cuts a captured graph into regions of element-wise work and last-axis reductions, and puts each in place.

Nodes are visited in order, and each joins the regions of its operands. A region stays open until something
else reads it, or changes what it reads. It runs at that point, so no order that matters is changed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from stepfuse import backends
from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.private_capture import is_fake, storage_id
from stepfuse.ir.dtypes import dtype_name
from stepfuse.ir.extents import ELEMENT, TENSOR, Shape, extent_within, lacking
from stepfuse.ir.graph import Node, source
from stepfuse.lang.expr import Expr, tracing
from stepfuse.lang.functions import rounded
from stepfuse.lang.tracing import Paths, Ranks
from stepfuse.nn.fusion import operators
from stepfuse.nn.fusion.idioms import calls, example
from stepfuse.nn.fusion.operators import ALONG_ROWS, EXACT, FORMULAS, spellings
from stepfuse.nn.fusion.region import Array, Region, Result

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_SYMBOLS = (torch.SymInt, torch.SymFloat)
_SHORTEST_ROW = 16  # a kernel gathers shorter ones more slowly than torch does
_LONGEST = 48  # nodes in a region
_TRANSPOSES = frozenset(spellings("transpose permute"))
_LAYOUTS = _TRANSPOSES | {"contiguous"}
_PRODUCTS = frozenset(spellings("mul"))
# These write to an operand, and leave no trace of that on Dynamo's examples.
_SILENT_WRITERS = frozenset(spellings("batch_norm instance_norm embedding embedding_bag"))

Order = tuple[int, ...]


class Fusion(NamedTuple):
    """The nodes that became one region."""

    members: list[fx.Node]
    layers: list[fx.Node]  # the linear layers whose input is no longer saved


def _expression(node: fx.Node, ndim: int, read: Callable[[fx.Node], Node]) -> Expr:
    """The node's formula, of what `read` gives for its operands."""
    token = tracing.set(Paths({}, Ranks(ndim), counts_steps=False))
    try:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda item: Expr(read(item)))  # type: ignore[arg-type, return-value]
        return FORMULAS[node.target](*args, **kwargs)
    finally:
        tracing.reset(token)


def _outline(node: fx.Node) -> Shape:
    """The node's shape, with 2 for each size that is not 1. That is all that broadcasting asks of it."""
    return tuple(1 if statically_known_true(size == 1) else 2 for size in getattr(example(node), "shape", ()))


def _common(*outlines: Shape) -> Shape:
    return tuple(torch.broadcast_shapes(*outlines))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors(item)
    elif is_fake(value):
        yield value


def _has_dense_rows(tensor: Tensor) -> bool:
    return (
        not tensor.ndim
        or statically_known_true(tensor.shape[-1] == 1)
        or statically_known_true(tensor.stride(-1) == 1)
    )


def _is_formula(node: fx.Node) -> bool:
    """Whether a region can compute this node."""
    result = example(node)
    if not (calls(node, FORMULAS) and is_fake(result) and result.dtype in _FLOATS and result.ndim):
        return False
    operands = [
        example(operand) for operand in node.all_input_nodes if not isinstance(example(operand), _SYMBOLS)
    ]
    if not (operands and all(is_fake(operand) and operand.device == result.device for operand in operands)):
        return False
    if result.device.type not in ("cpu", "cuda") or not all(map(_has_dense_rows, (result, *operands))):
        return False
    if any(statically_known_true(size == 0) for operand in operands for size in operand.shape):
        return False
    if any(operand.dtype not in (*_FLOATS, torch.bool, torch.int64) for operand in operands):
        return False
    if node.target != "contiguous" and storage_id(result) in map(storage_id, operands):  # it works in place
        return False
    widths = [operand.shape[-1] for operand in operands if operand.ndim]
    if not backends.forced() and any(type(width) is int and 1 < width < _SHORTEST_ROW for width in widths):
        return False
    if calls(node, ALONG_ROWS) and not (node.args and _outline(node.args[0])[-1:] == (2,)):  # type: ignore[arg-type]
        return False
    try:
        _expression(node, result.ndim, lambda item: source(item.name, ELEMENT if _outline(item) else TENSOR))
    except TypeError:
        return False
    return True


def _permutation(node: fx.Node) -> Order | None:
    """The order in which a transpose takes its operand's axes, if it leaves the last one last."""
    if not (calls(node, _TRANSPOSES) and is_fake(example(node))) or node.kwargs:
        return None
    axes: Any = node.args[1] if isinstance(node.args[1], (tuple, list)) else node.args[1:]
    if not all(type(axis) is int for axis in axes):
        return None
    ndim = example(node).ndim
    order = [axis % ndim for axis in axes]
    if node.target in ("transpose", torch.transpose):
        swapped = dict(zip(order, reversed(order)))
        order = [swapped.get(axis, axis) for axis in range(ndim)]
    return tuple(order) if order[-1:] == [ndim - 1] else None


class _Open:
    """A region that can still grow. `members` has each node, and the transpose taken since it joined."""

    def __init__(self, outline: Shape) -> None:
        self.outline = outline
        self.members: dict[fx.Node, Order | None] = {}

    def is_read_only_by(self, node: fx.Node) -> bool:
        return all(user is node or user in self.members for member in self.members for user in member.users)


class _Partition:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.fusions: list[Fusion] = []
        self._open: dict[fx.Node, _Open] = {}
        self._replaced: list[fx.Node] = []
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._written: set[int] = set()  # the storages that the graph writes in place
        self._seen: set[int] = set()  # those, and the ones that code outside the graph can reach
        self._trained: set[int] = set()
        for node in graph.nodes:
            for tensor in _tensors(example(node)):
                if private.version(tensor):
                    self._written.add(storage_id(tensor))
                if node.op in ("placeholder", "get_attr") or any(self._lets_out(user) for user in node.users):
                    self._seen.add(storage_id(tensor))
                if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                    self._trained.add(storage_id(tensor))
        self._seen |= self._written
        self._barriers = [index for node, index in self._position.items() if self._is_barrier(node)]

    @staticmethod
    def _lets_out(user: fx.Node) -> bool:
        return user.op == "output" or example(user) is None or calls(user, _SILENT_WRITERS)

    def _is_barrier(self, node: fx.Node) -> bool:
        """Whether the node may change a tensor, or a mode such as `no_grad`, so that no work can pass it."""
        if node.op in ("placeholder", "get_attr"):
            return False
        touched = [
            storage_id(tensor) for operand in node.all_input_nodes for tensor in _tensors(example(operand))
        ]
        return self._lets_out(node) or not (self._written.isdisjoint(touched) or _is_formula(node))

    def _is_seen(self, node: fx.Node) -> bool:
        return storage_id(example(node)) in self._seen

    def run(self) -> None:
        barriers = set(self._barriers)
        for node, position in list(self._position.items()):
            regions = list(
                dict.fromkeys(self._open[item] for item in node.all_input_nodes if item in self._open)
            )
            if position in barriers:
                regions = list(dict.fromkeys(self._open.values()))
            elif self._transposes(node, regions) or self._joins(node, regions):
                continue
            for region in regions:
                self._close(region, node)
        for node in sorted(self._replaced, key=self._position.__getitem__, reverse=True):
            self.graph.erase_node(node)

    def _is_inner(self, node: fx.Node, region: _Open) -> bool:
        """Whether the node can read its operands in the kernel. One that others see needs its gradient."""
        return not any(self._is_seen(item) for item in node.all_input_nodes if item in region.members)

    def _transposes(self, node: fx.Node, regions: list[_Open]) -> bool:
        """Takes a transpose into its operand's region, whose inputs will be transposed in its place."""
        order = _permutation(node) if regions else None
        if order is None:
            return False
        region = regions[0]
        if not (region.is_read_only_by(node) and self._is_inner(node, region)) or len(order) != len(
            region.outline
        ):
            return False
        ranks = {
            len(_outline(item)) for member in region.members for item in (member, *member.all_input_nodes)
        }
        if not ranks <= {0, 1, len(order)} or any(
            calls(member, (operators.dropout,)) for member in region.members
        ):
            return False
        for member, earlier in region.members.items():
            region.members[member] = order if earlier is None else tuple(earlier[axis] for axis in order)
        region.outline = tuple(region.outline[axis] for axis in order)
        region.members[node], self._open[node] = None, region
        return True

    def _joins(self, node: fx.Node, regions: list[_Open]) -> bool:
        """Puts a node in a region, together with those of its operands' that fit. The others are closed."""
        if not _is_formula(node) or (
            node.target == "contiguous" and not (regions and self._is_inner(node, regions[0]))
        ):
            return False
        needs_rows = calls(node, ALONG_ROWS)
        own = _common(*map(_outline, node.all_input_nodes))
        joined = _Open(own if needs_rows else _common(own, *(region.outline for region in regions)))
        for region in regions:
            fits = region.outline == joined.outline
            if (
                not fits and _common(region.outline, joined.outline) == joined.outline
            ):  # as in `x * (1 + scale)`
                is_plain = not any(
                    calls(member, ALONG_ROWS) or order for member, order in region.members.items()
                )
                fits = is_plain and region.is_read_only_by(node)
            if fits and self._is_inner(node, region) and len(joined.members) + len(region.members) < _LONGEST:
                joined.members.update(region.members)
            else:
                self._close(region, node)
        if not any(
            region.outline == joined.outline and region.members.keys() <= joined.members.keys()
            for region in regions
        ):
            joined.outline = own
        joined.members[node] = None
        self._open.update(dict.fromkeys(joined.members, joined))
        return True

    def _takes_layers(self, member: fx.Node, users: list[fx.Node], place: fx.Node) -> bool:
        """Whether these readers of a value are all linear layers that can run at this place."""
        if self._is_seen(member) or len({getattr(example(user), "dtype", None) for user in users}) != 1:
            return False
        for user in users:
            if not (calls(user, (functional.linear,)) and is_fake(example(user))) or user.kwargs:
                return False
            input, *params = user.args
            start, end = self._position[place], self._position[user]
            if input is not member or any(start <= barrier <= end for barrier in self._barriers):
                return False
            for param, ndim in zip(params, (2, 1)):
                is_ready = (
                    isinstance(param, fx.Node)
                    and self._position.get(param, start) < start
                    and param not in self._open
                )
                if param is not None and not (
                    is_ready and is_fake(example(param)) and example(param).ndim == ndim
                ):
                    return False
        return True

    def _may_change(self, input: fx.Node, members: list[fx.Node]) -> bool:
        """Whether a model that works with torch's gradients could overwrite this input before backward."""
        if not (is_fake(example(input)) and self._is_seen(input)):
            return False
        for user in input.users.keys() & members:
            others = [item for item in user.all_input_nodes if item is not input] or [input]
            if calls(user, _PRODUCTS) and any(
                getattr(example(item), "requires_grad", False) for item in others
            ):
                return False
            if calls(user, operators.SAVE_OPERANDS) and example(input).requires_grad:
                return False
        return storage_id(example(input)) not in self._trained or storage_id(example(input)) in self._written

    def _close(self, region: _Open, place: fx.Node) -> None:
        """Replaces a region's nodes by one call, just before `place`, if that pays."""
        members = sorted(region.members, key=self._position.__getitem__)
        readers = {
            member: [user for user in member.users if user not in region.members] for member in members
        }
        readers = {member: users for member, users in readers.items() if users}
        layers = [
            user
            for member, users in readers.items()
            if self._takes_layers(member, users, place)
            for user in users
        ]
        for member in members:
            del self._open[member]
        work = [member for member in members if not calls(member, _LAYOUTS)]
        if not readers or any(_outline(member) != region.outline for member in readers):
            return
        if len(work) < 2 and all(calls(member, EXACT) for member in work):
            return
        with self.graph.inserting_before(place):
            self._emit(region, members, readers, layers)
        self.fusions.append(Fusion(work, layers))

    def _emit(
        self,
        region: _Open,
        members: list[fx.Node],
        readers: dict[fx.Node, list[fx.Node]],
        layers: list[fx.Node],
    ) -> None:
        ndim, args = len(region.outline), []
        inputs: dict[tuple[fx.Node, Order | None], Array] = {}
        values: dict[fx.Node, Array] = {}

        def read(operand: fx.Node, order: Order | None) -> Node:
            if operand in values:
                return values[operand].node
            outline = _outline(operand)
            order = order if len(outline) == ndim else None
            if (operand, order) not in inputs:
                outline = outline if order is None else tuple(outline[axis] for axis in order)
                extent = lacking(extent_within(outline, region.outline), ndim) if outline else TENSOR
                leaf = source(f"input {len(inputs)}", extent)
                inputs[operand, order] = _array(
                    leaf, operand, order, ndim, self._may_change(operand, members)
                )
                args.append(operand if order is None else self.graph.call_method("permute", (operand, order)))
            return inputs[operand, order].node

        for member in members:
            order = region.members[member]
            if calls(member, _LAYOUTS):
                value = values[member.args[0]].node  # type: ignore[index]
            else:
                found = _expression(member, ndim, functools.partial(read, order=order))
                value = _rounded(found, example(member).dtype).node
            values[member] = _array(value, member, order, ndim, self._is_seen(member))

        results, replaced = [], []
        for member, users in readers.items():
            if users[0] not in layers:
                results.append(Result(values[member]))
                replaced.append(member)
                continue
            dtype = example(users[0]).dtype  # under autocast, it is not the input's
            if dtype != values[member].dtype:
                values[member] = values[member]._replace(
                    node=_rounded(Expr(values[member].node), dtype).node, dtype=dtype
                )
            for user in users:
                results.append(Result(values[member], len(args)))
                for param in (*user.args[1:], None)[:2]:
                    is_cast = param is not None and example(param).dtype != dtype
                    args.append(self.graph.call_method("to", (param, dtype)) if is_cast else param)
                replaced.append(user)

        full = [array for array in values.values() if array.node.extent == ELEMENT]
        call = self.graph.call_function(Region(list(inputs.values()), full, results, ndim), tuple(args))
        for index, old in enumerate(replaced):
            new = self.graph.call_function(operator.getitem, (call, index))
            new.meta, self._position[new] = old.meta, self._position[members[-1]]
            old.replace_all_uses_with(new)
        self._replaced += [*members, *layers]


def _rounded(value: Expr, dtype: torch.dtype) -> Expr:
    return value if dtype is torch.float32 else rounded(value, dtype_name(dtype))


def _array(value: Any, node: fx.Node, order: Order | None, ndim: int, may_change: bool) -> Array:
    """A value in the form of this node's tensor, transposed by `order`."""
    tensor = example(node)
    if not is_fake(tensor):
        return Array(value, None)
    if value.extent != ELEMENT or tensor.ndim != ndim:
        return Array(value, tensor.dtype, None, may_change, node.name)
    layout = tensor.dim_order() if order is None else tuple(map(order.index, tensor.dim_order()))
    return Array(value, tensor.dtype, layout, may_change, node.name)


def fuse_regions(graph: fx.Graph) -> list[Fusion]:
    """Replaces each region of the graph by one call, in place."""
    partition = _Partition(graph)
    partition.run()
    return partition.fusions
