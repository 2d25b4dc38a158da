"""The three kinds of stage that a program is made of."""

import functools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from stepfuse import forks
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import ELEMENT, TENSOR, Extent
from stepfuse.ir.graph import BLOCK, Node, Slot, Total, walk

Direction = Literal["all", "along lines", "across lines"]


class Lines(NamedTuple):
    """How a sweep sees its tensor: as stacks of lines. Each number counts axes from the end."""

    width: int  # the axes within one line
    stack: int = 0  # and with them, those that a reduction across lines runs along; 0 without one


@functools.lru_cache(maxsize=4096)
def lines_for(reduction: Node) -> Lines | None:
    """The lines that a reduction needs, or None if it runs over everything."""
    if reduction.is_scalar:
        return None
    domain = reduction.args[0].extent
    axes = reduction.extent - domain
    inner = [axis for axis in range(max(axes) + 1, 0) if axis not in domain]
    return Lines(-inner[0], -min(axes)) if inner else Lines(-min(axes))


def direction(reduction: Node) -> Direction:
    lines = lines_for(reduction)
    if lines is None:
        return "all"
    return "across lines" if lines.stack else "along lines"


@dataclass(frozen=True, eq=False)
class Sweep:
    """One visit to every value of an extent. Its scalars are computed first, once per tensor.

    Attributes:
        real: The type of its arithmetic.
        reductions: The float64 slots that receive reductions.
        stores: The new values of other slots.
        follows: It needs only each line's own results from the sweeps just before it. So it can run with
            them a few lines at a time, while those are in cache.
    """

    extent: Extent
    real: str
    reductions: dict[Slot, Node] = field(default_factory=dict)
    stores: dict[Slot, Node] = field(default_factory=dict)
    follows: bool = False

    @forks.cached_property
    def scalar_stores(self) -> dict[Slot, Node]:
        return {slot: value for slot, value in self.stores.items() if slot.extent == TENSOR}

    @forks.cached_property
    def array_stores(self) -> dict[Slot, Node]:
        return {slot: value for slot, value in self.stores.items() if slot.extent != TENSOR}

    @forks.cached_property
    def results(self) -> list[Node]:
        """What each place adds to the reductions, and then what it stores."""
        return [*(reduction.args[0] for reduction in self.reductions.values()), *self.array_stores.values()]

    @forks.cached_property
    def body(self) -> tuple[Node, ...]:
        """The nodes that are computed at each place, arguments first. A spread is a scalar or a load."""
        return tuple(walk(self.results, stop=lambda current: current.op == "spread"))

    @forks.cached_property
    def uniforms(self) -> tuple[Node, ...]:
        """The scalars, other than literals, that the body spreads."""
        spread = [current.args[0] for current in self.body if current.op == "spread"]
        return tuple(value for value in spread if value.is_scalar and value.op != "const")

    @forks.cached_property
    def loads(self) -> dict[Node, Node]:
        """The body's nodes that come from arrays, each with its `load` or `load_bits`."""
        found = {current: current.args[0] if current.op == "spread" else current for current in self.body}
        return {key: own for key, own in found.items() if isinstance(own.attr, Slot) and not own.is_scalar}

    @forks.cached_property
    def reads(self) -> tuple[Slot, ...]:
        return tuple(dict.fromkeys(load.attr for load in self.loads.values()))

    @forks.cached_property
    def operands(self) -> tuple[Slot, ...]:
        """The arrays that the body reads or stores, in an order that no rewrite changes."""
        return tuple(sorted({*self.reads, *self.array_stores}, key=lambda slot: slot.name))

    @forks.cached_property
    def blocked(self) -> bool:
        return any(slot.per_block for slot in self.operands)

    @forks.cached_property
    def needed_lines(self) -> list[Lines]:
        """The lines that each of its reductions along axes needs, and its shifted reads."""
        needed = [lines for lines in map(lines_for, self.reductions.values()) if lines is not None]
        return [*needed, Lines(1)] if any(slot.shifts for slot in self.reads) else needed

    @forks.cached_property
    def lines(self) -> Lines | None:
        """The lines that it needs, or else the longest along which no operand changes its ways."""
        if self.needed_lines:
            return max(self.needed_lines)
        broadcast = [slot.extent for slot in self.operands if slot.extent != self.extent]
        if self.blocked or not broadcast:
            return None
        last, *others = [axis for axis in sorted(TENSOR, reverse=True) if axis not in self.extent]
        width = -last
        for axis in others:
            if any((axis in extent) != (last in extent) for extent in broadcast):
                break
            width = -axis
        return Lines(width)

    def is_per_line(self, slot: Slot) -> bool:
        """Whether an operand has one value for each line."""
        return self.lines is not None and slot.extent.issuperset(range(-self.lines.width, 0))

    @forks.cached_property
    def needs_lines(self) -> bool:
        """Whether it must be run by its lines. Otherwise they are only the fastest way."""
        per_line = any(map(self.is_per_line, self.operands))
        return self.lines is not None and (bool(self.needed_lines) or per_line or self.follows)

    def bytes_per_element(self, cached: tuple[Slot, ...] = ()) -> float:
        """Bytes read plus bytes written, leaving out arrays that are smaller than the tensor."""
        moved = [*(slot for slot in self.reads if slot not in cached), *self.array_stores]
        return sum(ITEMSIZE[s.dtype] * (s.per_block / BLOCK or 1) for s in moved if s.extent == ELEMENT)


class Combine(NamedTuple):
    """Joins the reductions of different shards or tensors."""

    reductions: dict[Slot, Node]  # combined over the ranks that hold one tensor, in place
    totals: dict[Total, Slot]  # then added up over a group or the step, for later programs

    @property
    def axes(self) -> dict[Slot, Extent]:
        """What each reduction runs along."""
        return {slot: value.extent - value.args[0].extent for slot, value in self.reductions.items()}


class Call(NamedTuple):
    """One operation on whole arrays, which the array library computes."""

    value: Node  # a load, or an operator whose arguments are loads, or `whole` loads and numbers
    result: Slot


Stage: TypeAlias = Sweep | Combine | Call
