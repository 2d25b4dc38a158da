"""Lowers a sweep to the small set of operators that compiled back ends render."""

from collections.abc import Callable
from dataclasses import replace

from stepfuse.compiler.elementary import EXPANSIONS
from stepfuse.compiler.stages import Sweep
from stepfuse.ir.dtypes import SIXTEEN_BIT
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import Node, at_full_extent, node, rewrite, unspread
from stepfuse.lang import bits
from stepfuse.lang.expr import Expr, leaf
from stepfuse.lang.functions import where


def _is_number(value: Node) -> bool:
    literal = unspread(value)
    return literal.op == "const" and literal.attr == literal.attr


def _extremum(op: str, first: Node, second: Node) -> Node:
    if _is_number(first):
        first, second = second, first
    a, b = Expr(first), Expr(second)
    # The comparison is false for a NaN, which keeps `a`; only a NaN in `b` needs a test of its own.
    takes_b = b > a if op == "maximum" else b < a
    return where(takes_b if _is_number(second) else takes_b | (b != b), b, a).node


def _nearest(value: Node, dtype: str, quick: bool) -> Expr:
    """The bits of the nearest 16-bit float. A GPU has an instruction for them."""
    if quick and dtype == "bfloat16":
        return Expr(node("bfloat_bits", value))
    return bits.round_nearest(Expr(value), dtype)


def _contracted(current: Node) -> Node:
    """A sum with a product in it, as one fused operation.

    The choice depends on the expression alone, so a value has the same bits in every kernel and on every path
    through one. A compiler's own choice would depend on the code around it.
    """
    if current.op not in ("add", "sub") or current.kind != "real" or current.extent != ELEMENT:
        return current
    first, second = current.args
    is_difference = current.op == "sub"
    # `x * scale - max(x * scale)` must be zero at the maximum, so that product has to be rounded.
    if is_difference and (first is second or "spread" in (first.op, second.op)):
        return current
    if second.op == "mul":
        factor, other = second.args
        return node("fma", node("neg", factor) if is_difference else factor, other, first)
    if first.op == "mul":
        return node("fma", *first.args, node("neg", second) if is_difference else second)
    return current


def _rewritten(sweep: Sweep, change: Callable[[Node], Node]) -> Sweep:
    values = at_full_extent(rewrite([*sweep.reductions.values(), *sweep.stores.values()], change))
    stores = dict(zip(sweep.stores, values[len(sweep.reductions) :]))
    return replace(sweep, reductions=dict(zip(sweep.reductions, values)), stores=stores)


def lower(sweep: Sweep, native_half: bool, quick: bool = False) -> Sweep:
    """Removes 16-bit loads and stores, `minimum`, `maximum`, and float32 elements' library functions.

    Without `native_half`, float16 conversions become integer arithmetic too. With `quick`, `exp` is left to
    the device, and products are fused with sums.
    """
    quick = quick and sweep.real == "float32"

    def expand(current: Node) -> Node:
        if current.op == "load" and current.attr.dtype in SIXTEEN_BIT:
            return bits.widen(leaf("load_bits", current.attr), current.attr.dtype).node
        if current.op == "round" and current.attr in SIXTEEN_BIT:
            return bits.widen(_nearest(current.args[0], current.attr, quick), current.attr).node
        if current.op == "round":
            return bits.from_bits(bits.bits(Expr(current.args[0]))).node
        if quick and current.op == "exp":
            return current
        if current.op in EXPANSIONS and current.extent == ELEMENT and sweep.real == "float32":
            return EXPANSIONS[current.op](*map(Expr, current.args)).node
        return current

    def simplify(current: Node) -> Node:
        if current.op in ("minimum", "maximum"):
            return _extremum(current.op, *current.args)
        is_round_trip = current.op == "from_bits" and current.args[0].op == "bits"
        if is_round_trip and current.extent == ELEMENT and sweep.real == "float32":
            return current.args[0].args[0]
        if current.op == "from_half" and not native_half:
            return bits.emulated_from_half(Expr(current.args[0])).node
        if current.op == "half_bits" and not native_half:
            return bits.emulated_half_bits(Expr(current.args[0])).node
        return _contracted(current) if quick else current

    stores = dict(sweep.stores)
    for slot, value in stores.items():
        if slot.dtype in SIXTEEN_BIT and value.kind == "real":
            stores[slot] = _nearest(value, slot.dtype, quick).node
    return _rewritten(_rewritten(replace(sweep, stores=stores), expand), simplify)


def speculated(sweep: Sweep) -> tuple[Sweep, list[Node]]:
    """The sweep as it is where its `likely` conditions hold, and those conditions."""
    guards: dict[Node, None] = {}

    def assume(current: Node) -> Node:
        if current.op != "where" or current.args[0].op != "likely":
            return current
        guards[current.args[0].args[0]] = None
        return current.args[1]

    return _rewritten(sweep, assume), list(guards)
