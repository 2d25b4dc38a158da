"""How one sweep visits one tensor, as a record of 64-bit words that kernels read.

The tensor is seen as `outer` stacks of `lines` lines of `width` elements. There is one line unless axes,
low-bit blocks or a lazy gradient make rows matter. A *chunk* is a rectangle within one stack. Its size
depends on the shape alone, so reductions add in one order however many threads there are.

After the `Header` come an `Operand` for each operand, `Partials` for each reduction, and then the maps. An
operand without a map lies at `outer * outer_step + line * line_step + column`. A map is a count and as many
(size, stride) pairs, fastest first, which turn an element's index into an offset.

Each chunk leaves its part of a reduction among the *partials*, which have the shape (`results`, `parts`,
`pitch`). Folding their middle axis gives `length` totals for each result. Sums along lines that no chunk
splits go straight to the totals, and have no partials.
"""

import functools
import math
from collections import namedtuple
from collections.abc import Callable
from typing import NamedTuple

from stepfuse.backends.work import Access, Layout
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.extents import Shape, shape_at
from stepfuse.ir.graph import BLOCK, Node, Slot

# `mapped`: some operand has a map, or is scattered. `lazy` and `named_count` are as in `Layout`, and
# `row_size` counts a named row's elements. If `run` is not 0, no line has gaps, and `line_step` holds for
# mapped operands within runs of so many lines.
Header = namedtuple(
    "Header",
    "outer lines width chunk_lines chunk_width line_blocks column_blocks "
    "mapped lazy named_count row_size run",
)
Operand = namedtuple("Operand", "map outer_step line_step access")  # `map` is a place in the record, or 0
Partials = namedtuple("Partials", "start results parts length pitch")

# Shorter lines than these cost more one by one than all together through a map.
_SHORTEST_NAMED_ROW, _SHORTEST_LINE = 16, 64


class View(NamedTuple):
    """The axes of the visited shape at which the lines begin, and the elements within one."""

    lines_axis: int
    width_axis: int
    outer: int
    lines: int
    width: int


class Geometry(NamedTuple):
    header: Header
    record: tuple[int, ...]
    chunks: int
    partials: int


# From a program, a sweep's number and a layout: the lines and the width of a chunk.
Chunking = Callable[[Program, int, Layout], tuple[int, int]]


def row_major(shape: Shape) -> Shape:
    """The strides of contiguous memory."""
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


@functools.lru_cache(maxsize=4096)
def merged(shape: Shape, strides: Shape) -> tuple[tuple[int, int], ...]:
    """(size, stride) pairs, fastest first, with neighbours merged where the memory allows."""
    pairs: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides)):
        if pairs and stride == math.prod(pairs[-1]):
            pairs[-1] = (pairs[-1][0] * size, pairs[-1][1])
        elif size != 1:
            pairs.append((size, stride))
    return () if 0 in shape else tuple(pairs)


def is_flat(shape: Shape, strides: Shape) -> bool:
    """Whether the elements lie in row-major order, with no gaps."""
    return [stride for _, stride in merged(shape, strides)] in ([], [1])


def _width_axis(sweep: Sweep, layout: Layout, shape: Shape) -> int:
    if sweep.lines is not None and sweep.needs_lines:
        return len(shape) - sweep.lines.width
    row = math.prod(shape[1:])
    if layout.lazy:
        indexed = any(current.op == "index" for current in sweep.body)
        return int(sweep.blocked or indexed or (row >= _SHORTEST_NAMED_ROW and not sweep.follows))
    if sweep.blocked:
        return int(layout.blocks_by_row and row % BLOCK != 0)
    if sweep.lines is not None and math.prod(shape[-sweep.lines.width :]) >= _SHORTEST_LINE:
        return len(shape) - sweep.lines.width
    return 0


def view(sweep: Sweep, layout: Layout) -> View:
    shape = shape_at(sweep.extent, layout.visited)
    second = _width_axis(sweep, layout, shape)
    first = len(shape) - sweep.lines.stack if sweep.lines is not None and sweep.lines.stack else 0
    return View(
        first, second, math.prod(shape[:first]), math.prod(shape[first:second]), math.prod(shape[second:])
    )


def _steps(shape: Shape, strides: Shape, first: int, second: int, per_line: bool) -> list[int] | None:
    """The steps from stack to stack and from line to line, or None if the operand needs a map."""
    runs = [merged(shape[:first], strides[:first]), merged(shape[first:second], strides[first:second])]
    if any(len(pairs) > 1 for pairs in runs) or not (per_line or is_flat(shape[second:], strides[second:])):
        return None
    return [pairs[0][1] if pairs else 0 for pairs in runs]


def _operand(
    program: Program, sweep: Sweep, layout: Layout, seen: View, slot: Slot
) -> tuple[list[int], list[int], int]:
    """An operand's entry, but for the place of its map; that map; and how many lines lie at even steps."""
    shape = shape_at(sweep.extent, layout.visited)
    if slot in program.slots:
        position = program.slots.index(slot)
        access, strides = layout.access[position], layout.strides[position]
    else:
        access, own = Access.DENSE, shape_at(slot.extent, layout.visited)
        strides = tuple(0 if size == 1 else stride for size, stride in zip(own, row_major(own)))
    if slot.per_block:
        return [0, -(-seen.width // BLOCK), access], [], 0
    if access == Access.SCATTERED:
        return [0, 0, access], [], 0
    steps = None
    if access != Access.GATHERED:
        steps = _steps(shape, strides, seen.lines_axis, seen.width_axis, sweep.is_per_line(slot))
    else:
        shape = shape_at(sweep.extent, layout.shape)
        if (seen.lines_axis, seen.width_axis) == (0, 1):  # each line is a named row
            steps = _steps(shape, strides, 0, layout.named_dims, sweep.is_per_line(slot))
    if steps is not None:
        return [*steps, access], [], seen.lines
    pairs, run, step = merged(shape, strides) or ((1, 0),), 0, 0
    first, second = seen.lines_axis, seen.width_axis
    if not layout.named_dims and (sweep.is_per_line(slot) or is_flat(shape[second:], strides[second:])):
        run, step = (*merged(shape[first:second], strides[first:second]), (1, 0))[0]
    return [0, step, access], [len(pairs), *(number for pair in pairs for number in pair)], run


def _partials(reduction: Node, seen: View, line_blocks: int, column_blocks: int) -> list[int]:
    """A reduction's entry, but for its start."""
    if direction(reduction) == "all":
        return [1, seen.outer * line_blocks * column_blocks, 1, 1]
    if direction(reduction) == "across lines":
        return [seen.outer, line_blocks, seen.width, -(-seen.width // BLOCK) * BLOCK]
    return [seen.outer * seen.lines, column_blocks, 1, 1] if column_blocks > 1 else [0, 0, 1, 1]


@functools.lru_cache(maxsize=4096)
def geometry(program: Program, number: int, layout: Layout, chunking: Chunking) -> Geometry:
    """The record for one of a program's sweeps."""
    sweep = program.sweeps[number]
    seen = view(sweep, layout)
    chunk_lines, chunk_width = chunking(program, number, layout)
    blocks = [max(1, -(-seen.lines // chunk_lines)), max(1, -(-seen.width // chunk_width))]
    first_map = entry_place(sweep, len(sweep.reductions))
    entries: list[int] = []
    maps: list[int] = []
    run, is_mapped, partials = seen.lines, False, 0
    for slot in sweep.operands:
        entry, own, even = _operand(program, sweep, layout, seen, slot)
        run, is_mapped = min(run, even), is_mapped or bool(own) or entry[-1] == Access.SCATTERED
        entries += [first_map + len(maps) if own else 0, *entry]
        maps += own
    for reduction in sweep.reductions.values():
        results, parts, length, pitch = _partials(reduction, seen, *blocks)
        entries += [partials, results, parts, length, pitch]
        partials += results * parts * pitch
    row_size = math.prod(shape_at(sweep.extent, layout.shape)[layout.named_dims :])
    sizes = [seen.outer, seen.lines, seen.width, chunk_lines, chunk_width, *blocks]
    header = Header._make([*sizes, is_mapped, layout.lazy, layout.named_count, row_size, run * is_mapped])
    chunks = seen.outer * math.prod(blocks) if sweep.body else 0
    return Geometry(header, (*header, *entries, *maps), chunks, partials)


def entry_place(sweep: Sweep, reduction: int) -> int:
    """Where the `Partials` of a sweep's reduction with this number lie in its record."""
    operands = len(Operand._fields) * len(sweep.operands)
    return len(Header._fields) + operands + len(Partials._fields) * reduction


def plain_chunk(sweep: Sweep, layout: Layout, size: int) -> tuple[int, int]:
    """A chunk of about `size` elements: whole lines, or a part of one. Blocks never straddle lines."""
    width = max(1, view(sweep, layout).width)
    if sweep.blocked:
        width = -(-width // BLOCK) * BLOCK
    return max(1, size // width), min(width, size)
