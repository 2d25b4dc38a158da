"""Reads off a rule's graph what each piece of state is for, so that low-bit storage can round it safely."""

from collections.abc import Mapping

from stepfuse.ir.extents import ARRAY, ELEMENT
from stepfuse.ir.graph import Node, source, unspread, walk

_PARAM, _GRAD = source("param"), source("grad")


def _is_even(current: Node) -> bool:
    return current.op == "abs" or (current.op == "mul" and current.args[0] is current.args[1])


def _inverts(current: Node, position: int, inverted: bool) -> bool:
    """Whether an argument is divided by, given whether the node itself is."""
    if current.op in ("div", "atan2") and position == 1:
        return not inverted
    if current.op == "pow" and position == 0:
        exponent = unspread(current.args[1])
        # With an unknown exponent, it is safer never to round the base to zero.
        return inverted != (exponent.attr < 0) if exponent.op == "const" else True
    return inverted


def divisors(updates: Mapping[str, Node]) -> set[str]:
    """The state that the step is divided by, now or through other state at a later step.

    Adam's `v` is a divisor. AdaBelief's `m` is not: it reaches the divisor only squared, and the step
    directly.
    """
    seen: set[tuple[Node, bool, bool]] = set()
    # Each node, whether it is inverted, and whether it is squared. A library call counts as a product.
    waiting = [(updates["param"], False, False)]
    while waiting:
        current, inverted, even = item = waiting.pop()
        if item in seen or current.extent not in (ELEMENT, ARRAY) or current.kind != "real":
            continue
        seen.add(item)
        if current.op == "input" and current is not _PARAM and current.attr.name in updates:
            waiting.append((updates[current.attr.name], inverted, even))
        for position, arg in enumerate(current.args):
            waiting.append((arg, _inverts(current, position, inverted), even or _is_even(current)))
    uses = [(current.attr.name, inverted, even) for current, inverted, even in seen if current.op == "input"]
    factors = {name for name, inverted, _ in uses if not inverted}
    return {name for name, inverted, even in uses if inverted and (not even or name not in factors)}


def _terms(root: Node, whole: Node | None = None) -> set[tuple[Node, bool]]:
    """A value as a weighted sum: each term, and whether it is subtracted. `whole` is not taken apart."""
    terms: set[tuple[Node, bool]] = set()
    seen: set[tuple[Node, bool]] = set()
    waiting = [(root, False)]
    while waiting:
        current, negated = item = waiting.pop()
        if item in seen:
            continue
        seen.add(item)
        op, args = current.op, current.args
        weights = [unspread(arg) for arg in args if arg.op == "spread"]
        if current is whole:
            terms.add(item)
        elif op in ("add", "minimum", "maximum", "where"):
            waiting += [(arg, negated) for arg in args[-2:]]
        elif op in ("sub", "neg"):
            waiting += [(arg, negated) for arg in args[:-1]] + [(args[-1], not negated)]
        elif (op == "mul" and weights) or (op == "div" and args[1].op == "spread"):
            flips = any(weight.op == "const" and weight.attr < 0 for weight in weights)
            waiting += [(arg, negated != flips) for arg in args if arg.op != "spread"]
        else:
            terms.add(item)
    return terms


def _inputs(roots: list[Node]) -> set[Node]:
    """The arrays whose own element each root's element depends on."""
    below = walk(roots, stop=lambda current: current.op == "spread" or current.kind != "real")
    return {current for current in below if current.op == "input"}


def cancelling(updates: Mapping[str, Node]) -> set[str]:
    """The state in a difference that must stay positive, such as centered RMSprop's variance."""
    found: set[Node] = set()
    for current in walk(updates.values()):
        if current.op in ("sqrt", "log", "pow", "div") and current.extent == ELEMENT:
            terms = _terms(current.args[1] if current.op == "div" else current.args[0])
            added = _inputs([term for term, negated in terms if not negated]) - {_PARAM, _GRAD}
            subtracted = _inputs([term for term, negated in terms if negated]) - {_PARAM, _GRAD}
            if added and subtracted - added:
                found |= added | subtracted
    return {current.attr.name for current in found}


def _stays_nonnegative(update: Node, assumed: set[str]) -> bool:
    signs: dict[Node, frozenset[Node]] = {}  # the factors, of unknown sign, that give each value its own
    for current in walk([update], stop=lambda below: below.is_scalar):
        op, args = current.op, current.args
        if current.is_scalar:
            known = op != "neg" and not (op == "const" and current.attr < 0)
        elif op in ("mul", "div"):
            signs[current] = signs[args[0]] ^ signs[args[1]]
            continue
        elif op in ("add", "minimum", "where", "spread", "sum", "max", "pow"):
            known = not any(signs[arg] for arg in args if arg.kind == "real")
        elif op == "maximum":
            known = not all(signs[arg] for arg in args)
        else:
            known = op in ("abs", "sqrt", "exp", "sumsq") or (op == "input" and current.attr.name in assumed)
        signs[current] = frozenset() if known else frozenset({current})
    return not signs[update]


def nonnegative(updates: Mapping[str, Node]) -> set[str]:
    """The state that stays non-negative, provided that the hyper-parameters are."""
    found = set(updates) - {"param"}
    while doubtful := {name for name in found if not _stays_nonnegative(updates[name], found)}:
        found -= doubtful
    return found


def holds_weights(start: Node, update: Node, new_param: Node) -> bool:
    """Whether state is a copy or an average of the weights, which would move if it were rounded."""
    if _PARAM in walk([start]):
        return True
    terms = [term for term, _ in _terms(update, whole=new_param)]
    if new_param in terms and new_param is not update:
        return True
    # Momentum holds the weights too, as their decay, but only beside the gradient.
    copied = any(current.op == "where" and _PARAM in current.args[1:] for current in walk([update]))
    return _PARAM in terms and (copied or _GRAD not in _inputs(terms))


def _averaged(name: str, update: Node) -> set[Node]:
    """What some state is a fading average of, leaving out weights and constants. If it is none, nothing."""
    old = source(name)
    terms = {term for term, _ in _terms(update) if term.op != "spread"}
    fades = any(
        (current.op == "mul" and old in current.args) or (current.op == "sub" and current.args[1] is old)
        for current in walk([update])
    )
    return terms - {old} if fades and old in terms else set()


def _squared(term: Node) -> set[Node]:
    """The terms of `x`, if this is `x * x`."""
    if term.op == "mul" and _terms(term.args[0]) == _terms(term.args[1]):
        return {below for below, _ in _terms(term.args[0]) if below.op != "spread"}
    return set()


def fitting_four_bits(
    updates: Mapping[str, Node], starts: Mapping[str, Node], divisors: set[str]
) -> dict[str, str | None]:
    """The state that four bits can hold, each with the divisor that it must be kept relative to, if any.

    Such coarse rounding is harmless only where its errors fade, reach nothing but the step, and are small
    beside the element's own step. That leaves a divisor that averages squares, and an average
    of the very values whose squares it averages. Of two such averages one is slow, and would gather errors
    for too long, but the graph does not say which.

    Args:
        starts: The first values of the state that may be narrowed at all.
    """
    averages = {}
    for name in starts.keys() & updates.keys():
        others = [updates[other] for other in starts.keys() & updates.keys() if other != name]
        start = unspread(starts[name])
        if start.op == "const" and start.attr == 0 and source(name) not in walk(others):
            averages[name] = _averaged(name, updates[name])
    sizes = [name for name in divisors if averages.get(name) and all(map(_squared, averages[name]))]
    if len(sizes) != 1:
        return {}
    (divisor,) = sizes
    squared = [_squared(term) for term in averages[divisor]]
    moments = [name for name, terms in averages.items() if terms in squared and name not in divisors]
    return {divisor: None, moments[0]: divisor} if len(moments) == 1 else {divisor: None}
