"""Cuts a captured graph into regions of element-wise work and last-axis reductions.

Nodes are visited in order, and each joins the regions of its operands. A region stays open until something
else reads it, or changes what it reads. It runs at that point, so no order that matters is changed.
"""

from typing import Any

import torch
from torch import fx
from torch.nn import functional

from stepfuse.bridge.tensors.private_capture import is_fake
from stepfuse.nn.fusion import operators
from stepfuse.nn.fusion.drafts import Draft
from stepfuse.nn.fusion.nodes import Aliases, Order, broadcast, calls, example, has_effects, outline
from stepfuse.nn.fusion.operators import ALONG_ROWS, TORCHS_ALONE, TRANSPOSES

_LONGEST = 48  # nodes in a region


def _permutation(node: fx.Node) -> Order | None:
    """The order in which a transpose takes its operand's axes, if it leaves the last one last."""
    if not (calls(node, TRANSPOSES) and is_fake(example(node))) or node.kwargs:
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


def _is_read_only_by(draft: Draft, node: fx.Node) -> bool:
    return all(users == [node] for users in draft.readers().values())


def _can_transpose(draft: Draft, node: fx.Node, ndim: int) -> bool:
    """Whether transposing the region's inputs would transpose its result. A mask would come out otherwise."""
    ranks = {len(outline(item)) for member in draft.members for item in (member, *member.all_input_nodes)}
    has_mask = any(calls(member, [operators.dropout]) for member in draft.members)
    return (
        len(draft.outline) == ndim
        and ranks <= {0, 1, ndim}
        and _is_read_only_by(draft, node)
        and not has_mask
    )


def _can_spread(draft: Draft, node: fx.Node) -> bool:
    """Whether the region can be computed at a larger shape, as `1 + scale` is in `x * (1 + scale)`."""
    has_shape = any(calls(member, ALONG_ROWS) or order for member, order in draft.members.items())
    return _is_read_only_by(draft, node) and not has_shape


class _Partition:
    def __init__(self, graph: fx.Graph) -> None:
        self.aliases, self.position = Aliases(graph), {node: index for index, node in enumerate(graph.nodes)}
        self.barriers = {self.position[node] for node in graph.nodes if self._is_barrier(node)}
        self.open: dict[fx.Node, Draft] = {}
        self.fused: list[Draft] = []

    def _is_barrier(self, node: fx.Node) -> bool:
        """Whether no work can be moved past this node."""
        may_write = any(map(self.aliases.is_written, node.all_input_nodes)) and not operators.is_formula(node)
        return may_write or has_effects(node)

    def visit(self, node: fx.Node) -> None:
        operands = [item for item in node.all_input_nodes if item in self.open]
        drafts = list(dict.fromkeys(self.open[item] for item in operands))
        # A value that others can see must get its whole gradient from autograd, so it ends its region.
        ended = [self.open[item] for item in operands if not self.aliases.is_private(item)]
        growing = [draft for draft in drafts if draft not in ended and len(draft.members) < _LONGEST]
        joined = None
        if self.position[node] in self.barriers:
            drafts = list(dict.fromkeys(self.open.values()))
        elif growing and (order := _permutation(node)) and _can_transpose(growing[0], node, len(order)):
            joined = growing[0].transposed(order)
        elif operators.is_formula(node) and (growing or node.target != "contiguous"):
            joined = self._joined(node, growing)
        for draft in drafts:
            if joined is None or not draft.members.keys() <= joined.members.keys():
                self._close(draft, node)
        if joined is not None:
            joined.members[node] = None
            self.open.update(dict.fromkeys(joined.members, joined))

    def _joined(self, node: fx.Node, drafts: list[Draft]) -> Draft:
        """The region for a node: those of its operands' that fit one shape, together."""
        shape = broadcast(*map(outline, node.all_input_nodes))
        if not calls(node, ALONG_ROWS):  # work on a row's statistics belongs with the rows
            covering = [draft.outline for draft in drafts if broadcast(shape, draft.outline) == draft.outline]
            shape = covering[0] if covering else shape
        joined = Draft(shape, {})
        for draft in drafts:
            if draft.outline == shape or (
                broadcast(draft.outline, shape) == shape and _can_spread(draft, node)
            ):
                joined.members.update(draft.members)
        return joined

    def _can_take(self, layer: fx.Node, input: fx.Node, place: fx.Node) -> bool:
        """Whether this is a linear layer on `input` that can run at an earlier place."""
        if not (calls(layer, [functional.linear]) and is_fake(example(layer))) or layer.kwargs:
            return False
        start, params = self.position[place], [item for item in layer.all_input_nodes if item is not input]
        ranks = [len(outline(param)) for param in params if is_fake(example(param))]
        are_ready = all(
            self.position.get(param, start) < start and param not in self.open for param in params
        )
        is_clear = self.barriers.isdisjoint(range(start, self.position[layer] + 1))
        is_usual = layer.args[0] is input and ranks == [2, 1][: len(params)] and len(params) > 0
        # Layers on a frozen input have graphs of their own, each of which may get a backward pass.
        is_joined = example(input).requires_grad or not example(layer).requires_grad
        return is_usual and are_ready and is_clear and is_joined and self.aliases.is_private(input)

    def _close(self, draft: Draft, place: fx.Node) -> None:
        """Replaces a region's nodes by one call, just before `place`, if that pays."""
        readers, work = draft.readers(), draft.work()
        for member, users in readers.items():
            if all(self._can_take(user, member, place) for user in users):
                draft.layers += users
        for member in draft.members:
            del self.open[member]
        is_trivial = len(work) < 2 and all(calls(member, TORCHS_ALONE) for member in work)
        if {outline(member) for member in readers} == {draft.outline} and not is_trivial:
            draft.insert(place, self.aliases)
            self.fused.append(draft)


def fuse_regions(graph: fx.Graph) -> list[Draft]:
    """Replaces each region of the graph by one call, in place."""
    partition = _Partition(graph)
    for node in partition.position:
        partition.visit(node)
    replaced = [node for draft in partition.fused for node in (*draft.members, *draft.layers)]
    for node in sorted(replaced, key=partition.position.__getitem__, reverse=True):
        graph.erase_node(node)
    return partition.fused
