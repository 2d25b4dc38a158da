"""Launches a program on one tensor, with no table: one kernel for the rows, and a fold for sums across them.

Each instance of the first leaves its part of such a sum among the *partials*. Their number depends on the
shape alone, and the fold adds them in a fixed order, so every run gives the same bits.
"""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepfuse.backends.geometry import row_major
from stepfuse.backends.triton.launch import launcher
from stepfuse.backends.triton.rows import INDEX, ROW, Move, Tiling, Visit, has_memory, render, sum_dtype
from stepfuse.backends.triton.source import THREADS, Source
from stepfuse.backends.work import Layout, Library
from stepfuse.compiler.elementary import EXPANSIONS
from stepfuse.compiler.lowering import lower
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Sweep
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import ELEMENT, Extent
from stepfuse.ir.graph import REDUCTIONS, Node, Slot, rewrite, walk
from stepfuse.lang.expr import Expr

TILE = 2048  # elements for `THREADS` threads. A longer row that is reduced gets more threads.
# A row longer than this is walked by as many threads as an instance can have. Few rows are then under way at
# once, and the cache still holds each when it is read again.
LONGEST_TILE = 16384
_SUMMING_THREADS = 1 << 16  # enough to keep a large GPU's memory busy. More would only leave more partials
_SHORTEST_BLOCK, _SHORTEST_FOLD = 64, 16  # columns
_MOST_ROWS = 1 << 30  # they are counted in 32 bits


class _Axis(NamedTuple):
    size: int
    strides: dict[Slot, int]  # an operand that is not listed is broadcast
    lacked: tuple[bool, ...] = ()  # whether each fold's results lack it


class Kernel(NamedTuple):
    """One launch, but for its addresses and numbers."""

    source: Source
    instances: int
    arrays: tuple[Slot, ...]
    sizes: list[int]


def _is_across(current: Node) -> bool:
    return current.op in REDUCTIONS and (current.extent != ROW or current.args[0].extent != ELEMENT)


def _lowered(program: Program) -> dict[Slot, Node]:
    def expand(current: Node) -> Node:  # a quick program's rows are float32, as its elements are
        is_library = current.extent == ROW and current.op in EXPANSIONS and current.op != "exp"
        return EXPANSIONS[current.op](*map(Expr, current.args)).node if is_library else current

    values = list(program.stores.values())
    stores = dict(zip(program.stores, rewrite(values, expand) if program.quick else values))
    return lower(Sweep(ELEMENT, program.compute, {}, stores), native_half=True, quick=program.quick).stores


@functools.lru_cache(maxsize=1024)
def _visits(program: Program, ndim: int) -> tuple[Visit, dict[Extent, Visit]] | None:
    """The work on rows, and the fold for each smaller extent. None if a sum across rows is used by rows."""
    axes = frozenset(range(-ndim, 0))
    stores: dict[Slot, Node] = {}
    results: dict[Extent, dict[Slot, Node]] = {}
    partials: dict[Node, Slot] = {}
    for slot, value in _lowered(program).items():
        reductions = [current for current in walk([value], stop=_is_across) if current.op in REDUCTIONS]
        if slot.extent in (ELEMENT, ROW) and not any(map(_is_across, reductions)):
            stores[slot] = value
            continue
        results.setdefault(slot.extent & axes, {})[slot] = value
        for reduction in reductions:
            if reduction.extent & axes != slot.extent & axes or not _is_across(reduction):
                return None
            if reduction.args[0].extent not in (ELEMENT, ROW) or any(map(_is_across, walk(reduction.args))):
                return None
            partials.setdefault(reduction, Slot(f"<partials {len(partials)}>", sum_dtype(program)))
    terms = {reduction: reduction.args[0] for reduction in partials}
    main = Visit(program, stores, terms, {slot: reduction for reduction, slot in partials.items()})
    folds = {}
    for extent in sorted(results, key=len):  # a result may read a smaller one that is written in place
        own = {reduction: slot for reduction, slot in partials.items() if reduction.extent & axes == extent}
        folds[extent] = Visit(program, {}, own, results[extent])
    return main, folds


def _axes(program: Program, layout: Layout, extents: Sequence[Extent], keeps_rows: bool) -> list[_Axis]:
    """The axes, slowest first, with neighbours merged where every operand and every sum allows."""
    shape, axes = layout.shape, list[_Axis]()
    strides = {**dict(zip(program.slots, layout.strides)), INDEX: row_major(shape)}
    for place, size in enumerate(shape, -len(shape)):
        is_kept = keeps_rows and place == -1
        if size == 1 and not is_kept:
            continue
        own = {slot: steps[place] if size > 1 else 0 for slot, steps in strides.items()}
        lacked = tuple([size == 1 or place in extent for extent in extents])
        continued = {slot: size * step for slot, step in own.items()}
        if axes and not is_kept and (axes[-1].strides, axes[-1].lacked) == (continued, lacked):
            size *= axes.pop().size
        axes.append(_Axis(size, own, lacked))
    return axes or [_Axis(1, {}, (True,) * len(extents))]


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _kernel(
    visit: Visit, outer: Mapping[str, _Axis], inner: Sequence[_Axis], columns: _Axis, tiling: Tiling
) -> Kernel:
    """Completes a tiling with the way that each operand moves, and lists the arguments."""
    shape, moves, unit = tuple([axis.size for axis in inner]), [], tiling.unit
    sizes = [*(axis.size for axis in outer.values()), *shape, math.prod(shape), columns.size]
    for slot in visit.operands:
        strides = [axis.strides.get(slot, 0) for axis in inner]
        if inner and strides == [strides[-1] * step for step in row_major(shape)]:
            strides = [0] * len(inner) + strides[-1:]  # the row's number is enough to find it
        else:
            strides.append(0)
        strides = [axis.strides.get(slot, 0) for axis in outer.values()] + strides
        last = columns.strides.get(slot, 0)
        own = [Move.STRIDED if stride else Move.BROADCAST for stride in (*strides, last)]
        if last == 1:
            own[-1], unit = Move.CONTIGUOUS, math.gcd(unit, *strides)
        moves.append(tuple(own))
        sizes += [stride for stride, move in zip((*strides, last), own) if move == Move.STRIDED]
    names = tuple([f"inner{k}" for k in range(len(inner))])
    source = render(visit, tiling._replace(outer=tuple(outer), inner=names, unit=unit, moves=tuple(moves)))
    instances = math.prod(axis.size for axis in outer.values())
    return Kernel(source, instances, tuple(filter(has_memory, visit.operands)), sizes)


def _tiling(visit: Visit, width: int, last: int, is_flat: bool, has_rows: bool) -> Tiling:
    """The tile for rows of this width, which is a multiple of `last`. A flat tensor is one row."""
    if visit.needs_rows:
        columns = min(_power_of_two(width), LONGEST_TILE)
    elif is_flat:
        columns = TILE
    elif math.gcd(last, TILE) >= _SHORTEST_BLOCK:
        columns = math.gcd(last, TILE)
    else:
        columns = min(_power_of_two(width), TILE)
    return Tiling(
        rows=max(1, TILE // columns) if has_rows else 1,
        columns=columns,
        threads=THREADS * max(1, columns // TILE),
        is_walked=visit.needs_rows and width > columns,
        is_ragged=is_flat or last % columns != 0,
        is_long=is_flat or width >= _MOST_ROWS,
    )


def _lay_out(partials: Slot, outer: Mapping[str, _Axis], columns: _Axis, keeps_columns: bool) -> int:
    """Gives some partials a stride along each axis, and returns their length."""
    axes = list(outer.values())
    if keeps_columns:  # the blocks then lie side by side in one row
        axes = [*(axis for name, axis in outer.items() if name != "block"), columns]
    length = 1
    for axis in reversed(axes):
        axis.strides[partials] = length
        length *= axis.size
    return length


def _fold(visit: Visit, number: int, outer: Mapping[str, _Axis], columns: _Axis, unit: int) -> Kernel:
    """The kernel that adds up partials, which lie along the first kernel's outer axes."""
    kept = {name: axis for name, axis in outer.items() if not axis.lacked[number] and name != "block"}
    inner = [axis for axis in outer.values() if axis.lacked[number]]
    width = 1
    if columns.lacked[number]:
        columns = _Axis(1, {})
    else:
        width = min(max(_power_of_two(columns.size) // 128, _SHORTEST_FOLD), TILE)
        kept["block"] = _Axis(-(-columns.size // width), {})
    rows = TILE // width if inner and visit.sums else 1
    tiling = Tiling(rows, width, THREADS, is_ragged=width > 1, is_long=True, unit=unit if width > 1 else 1)
    return _kernel(visit, kept, inner, columns, tiling)


def plan(program: Program, layout: Layout) -> tuple[list[Kernel], dict[Slot, int]] | None:
    """The launches, and the length of each array of partials. None if the program needs a job."""
    found = _visits(program, len(layout.shape))
    if found is None or 0 in layout.shape:
        return None
    main, folds = found
    *leading, columns = _axes(program, layout, list(folds), main.needs_rows or program.has_shifts)
    inner = [axis for axis in leading if all(axis.lacked)]
    outer = {f"outer{k}": axis for k, axis in enumerate(leading) if not all(axis.lacked)}
    last = next((size for size in reversed(layout.shape) if size > 1), 1) if columns.size > 1 else 1
    is_flat = not (leading or main.needs_rows)
    tiling = _tiling(main, columns.size, last, is_flat, bool(inner))
    if math.prod(axis.size for axis in leading) >= _MOST_ROWS:
        return None
    if tiling.is_walked and any(reduction.args[0].extent == ELEMENT for reduction in main.sums):
        return None

    blocks = 1 if main.needs_rows else -(-columns.size // tiling.columns)
    parts = -(-math.prod(axis.size for axis in inner) // tiling.rows)
    if main.sums:
        others = blocks * math.prod(axis.size for axis in outer.values())
        parts = min(parts, max(1, _SUMMING_THREADS // (tiling.threads * others)))
    if inner:
        outer["part"] = _Axis(parts, {}, (True,) * len(folds))
    if not main.needs_rows and (is_flat or blocks > 1 or columns.size != last):
        outer["block"] = _Axis(blocks, {}, columns.lacked)

    lengths, collapsed = {}, set[Node]()
    for fold, is_lacked in zip(folds.values(), columns.lacked):
        for slot, reduction in main.results.items():
            if reduction in fold.sums:
                lengths[slot] = _lay_out(slot, outer, columns, keeps_columns=not is_lacked)
        if is_lacked:
            collapsed.update(fold.sums)

    unit = math.gcd(last, 8) if layout.is_aligned else 1
    tiling = tiling._replace(unit=unit, collapsed=frozenset(collapsed))
    first = [_kernel(main, outer, inner, columns, tiling)] if main.terms else []
    return first + [_fold(fold, k, outer, columns, unit) for k, fold in enumerate(folds.values())], lengths


class TritonDirect:
    """Implements `work.Direct` on a GPU, or in Triton's interpreter. Nothing here waits or uploads."""

    def __init__(
        self,
        program: Program,
        planned: tuple[list[Kernel], dict[Slot, int]],
        constants: Sequence[float],
        places: Sequence[int],
        library: Library,
        device: str,
    ) -> None:
        self._library, self._device, self._names = library, device, program.arguments
        launches, lengths = planned
        self._offsets, self._bytes = [], 0
        for slot, length in lengths.items():
            self._offsets.append(self._bytes)
            self._bytes += -(-length * ITEMSIZE[slot.dtype] // 256) * 256
        found = dict(zip(program.slots, places)) | dict(zip(lengths, range(-len(lengths), 0)))
        self._launches = []
        for source, instances, arrays, sizes in launches:
            with library.queue(device):
                launch = launcher(source, device)
            kinds = Counter(kind for _, kind in source.signature)  # which has some to spare
            sizes = sizes + [0] * (kinds["i64"] - len(arrays) - len(sizes))
            fixed = [*constants, *[0] * (kinds["fp64"] - len(constants) - len(self._names))]
            self._launches.append(
                (launch, instances, [found[slot] for slot in arrays], sizes, [*map(float, fixed)])
            )

    def run(self, addresses: Sequence[int], numbers: Mapping[Any, float]) -> None:
        reals = list(map(float, map(numbers.__getitem__, self._names)))
        with self._library.queue(self._device) as queue:
            if self._bytes:  # the allocator gives freed memory only to later work on the same stream
                _partials, start = self._library.empty(self._bytes, "int8", self._device)
                addresses = [*addresses, *map(start.__add__, self._offsets)]
            for launch, instances, places, sizes, fixed in self._launches:
                launch(instances, queue.stream, (*map(addresses.__getitem__, places), *sizes, *reals, *fixed))
