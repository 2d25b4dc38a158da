"""Rewrites a captured graph so that each piece of work has one spelling."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.private_capture import is_fake, storage_id
from stepfuse.nn.fusion import operators
from stepfuse.nn.fusion.nodes import calls, example, spellings
from stepfuse.nn.routing import has_kernels

_CASTS = spellings("to type type_as float half bfloat16")
_PIECES = spellings("getitem chunk split narrow")
_RESHAPES = spellings("view reshape flatten")
_NEGATIONS = spellings("neg")
_SIZES = (operator.getitem, "size")
_JOINS = (torch.cat, torch.concat, torch.stack)


def _are_equal(found: Any, expected: Any) -> bool:
    return len(found) == len(expected) and all(statically_known_true(a == b) for a, b in zip(found, expected))


def _insert(place: fx.Node, value: Any, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node before another, whose module it belongs to."""
    kind = "call_method" if type(function) is str else "call_function"
    with place.graph.inserting_before(place):
        new = place.graph.create_node(kind, function, args, kwargs)
    new.meta = {**place.meta, "example_value": value}
    return new


def _erase_unused(node: fx.Node) -> None:
    """Erases a node, and the views, negations and joins that only it used."""
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    for operand in operands:
        if not operand.users and calls(operand, {*_PIECES, *_RESHAPES, *_NEGATIONS, *_JOINS, "size"}):
            _erase_unused(operand)


def _whole_of(part: Any, start: int, step: int) -> fx.Node | None:
    """The tensor of which this is half: the first or second, or with a step of 2, the even or odd columns."""
    half, whole = example(part), part
    while is_fake(half) and half.ndim and calls(whole, _PIECES) and whole.args:
        whole = whole.args[0]
        full = example(whole)
        if not is_fake(full) or storage_id(full) != storage_id(half) or private.version(full):
            continue
        offset = full.storage_offset() + start * (half.shape[-1] if step == 1 else 1)
        found = (*half.shape[:-1], 2 * half.shape[-1], *half.stride(), half.storage_offset())
        if _are_equal(found, (*full.shape, *full.stride()[:-1], step, offset)) and full.stride(-1) == 1:
            return whole
    return None


def _rotation(node: fx.Node) -> fx.Node | None:
    """A rotary embedding's `cat((-b, a))` or `stack((-b, a)).flatten(-2)`, as one operator."""
    join: Any = node.args[0] if calls(node, _RESHAPES) and node.args else node
    if not calls(join, _JOINS if join is node else (torch.stack,)) or not is_fake(example(join)):
        return None
    parts, axis = join.args[:1], (*join.args[1:], join.kwargs.get("dim", 0))[0]
    if not (parts and len(parts[0]) == 2 and axis in (-1, example(join).ndim - 1)):
        return None
    negated, first = parts[0]
    if not (calls(negated, _NEGATIONS) and negated.args and not private.version(example(negated))):
        return None
    function, step = (operators.rotate_half, 1) if join is node else (operators.rotate_pairs, 2)
    whole = _whole_of(first, 0, step)
    if whole is None or whole is not _whole_of(negated.args[0], 1, step):
        return None
    result = example(node)
    is_alike = _are_equal(result.shape, example(whole).shape) and result.dtype == example(whole).dtype
    return _insert(node, result, function, whole) if is_alike else None


def _dropout(node: fx.Node, input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    """Dropout that does nothing goes. Any other draws its seed here, wherever its region comes to run."""
    if training is False or p == 0:
        return input
    result = example(node)
    is_ours = result.device.type == "cpu" or (result.device.type == "cuda" and has_kernels(result.device))
    if inplace or training is not True or (isinstance(p, (int, float)) and not 0 < p < 1) or not is_ours:
        return None
    integer = result.new_empty((), dtype=torch.int64)
    seed = _insert(node, integer, torch.randint, 1 << 52, (), device=result.device)
    return _insert(node, result, operators.dropout, input, p, seed)


def _cast(node: fx.Node, input: fx.Node) -> fx.Node | None:
    """A cast as `to(dtype)`, or nothing if it returns its operand."""
    before, after = example(input), example(node)
    if not is_fake(before) or before.device != after.device or "memory_format" in node.kwargs:
        return None
    if before.dtype != after.dtype:
        return _insert(node, after, "to", input, after.dtype)
    return input if storage_id(before) == storage_id(after) else None


def _linear(node: fx.Node, bias: Any, rows: Any, matrix: Any) -> fx.Node | None:
    """`addmm` on flattened tokens, as a linear layer on the tokens themselves."""
    if not (calls(rows, _RESHAPES) and rows.args and all(map(is_fake, map(example, node.args)))):
        return None
    input, result = rows.args[0], example(node)
    if not _are_equal((*example(input).shape[-1:], *example(bias).shape), example(matrix).shape):
        return None
    if matrix.op != "placeholder" or private.version(example(input)) or private.version(example(matrix)):
        return None
    first = next(other for other in node.graph.nodes if other.op != "placeholder")
    weight = _insert(first, example(matrix).t(), "t", matrix)
    shaped = result.view(*example(input).shape[:-1], result.shape[-1])
    product = _insert(node, shaped, functional.linear, input, weight, bias)
    return _insert(node, result, "flatten", product, 0, -2) if shaped.ndim > 1 else None


def _simpler(node: fx.Node, symbols: dict[str, fx.Node]) -> fx.Node | None:
    value = example(node)
    if isinstance(value, torch.SymInt):  # reading a tensor's size would end its region
        known = symbols.setdefault(str(value), node)
        return known if known is not node and calls(node, _SIZES) else None
    if not (is_fake(value) and node.args):
        return None
    if calls(node, (functional.dropout,)):
        return _dropout(node, *node.args, **node.kwargs)
    if calls(node, _CASTS):
        return _cast(node, node.args[0])  # type: ignore[arg-type]
    if calls(node, (torch.addmm,)) and len(node.args) == 3 and not node.kwargs:
        return _linear(node, *node.args)
    return _rotation(node)


def simplify(graph: fx.Graph) -> None:
    """Rewrites the graph in place. It computes the same afterwards."""
    symbols: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if (simpler := _simpler(node, symbols)) is not None:
            node.replace_all_uses_with(simpler)
            _erase_unused(node)
    for node in reversed(graph.nodes):
        if not node.users and calls(node, _SIZES) and not isinstance(example(node), Tensor):
            graph.erase_node(node)
