"""Runs sweeps on the host for parameters that live elsewhere, through two buckets of bounded size.

Buckets are runs of the CPU back end's own chunks, so the result has the same bits as without offloading.
While one bucket is computed, the next is fetched and the previous one is sent back.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from stepfuse.backends import geometry
from stepfuse.backends.llvm import driver
from stepfuse.backends.llvm.job import LlvmJob
from stepfuse.backends.work import Access, ArgumentRows, Layout, Memory
from stepfuse.compiler.program import Program
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.graph import Slot
from stepfuse.runtime import disk, double_buffer
from stepfuse.runtime.adapter import Adapter

BUCKET = 32 * driver.CHUNK  # elements


class _Piece(NamedTuple):
    task: int
    start: int  # in the order in which the task's elements are visited
    stop: int
    offset: int  # in the bucket


class _Bucket(NamedTuple):
    chunks: range
    pieces: list[_Piece]

    @property
    def size(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)


class OffloadedJob:
    """Implements `backends.work.Job`, with a CPU job whose remote arrays pass through buckets."""

    def __init__(self, program: Program, layouts: Sequence[Layout], adapter: Adapter) -> None:
        self._adapter, self._program = adapter, program
        self._job = LlvmJob(program, layouts, adapter, "cpu")
        self._remote = [
            slot for slot, access in zip(program.slots, layouts[0].access) if access == Access.REMOTE
        ]
        self._sizes = [max(1, math.prod(layout.visited)) for layout in layouts]
        self._buckets = [self._cut(number) for number in range(len(program.sweeps))]

    def _runs(self, sweep: int) -> Iterator[tuple[int, int, int, int]]:
        """The smallest runs of chunks whose elements are consecutive: a task, a count, a start and a stop."""
        for task, header in enumerate(self._job.table.headers[sweep]):
            stacks, lines, width, chunk_lines, chunk_width, *_ = header
            columns = range(0, max(width, 1), chunk_width)
            for stack in range(stacks):
                for line in range(0, max(lines, 1), chunk_lines):
                    start, count = (stack * lines + line) * width, min(chunk_lines, lines - line)
                    if count != 1:
                        yield task, len(columns), start, start + count * width
                        continue
                    for column in columns:
                        yield task, 1, start + column, start + min(column + chunk_width, width)

    def _cut(self, sweep: int) -> list[_Bucket]:
        buckets: list[_Bucket] = []
        first = last = filled = 0
        pieces: list[_Piece] = []
        for task, count, start, stop in self._runs(sweep):
            if pieces and filled + stop - start > BUCKET:
                buckets.append(_Bucket(range(first, last), pieces))
                first, filled, pieces = last, 0, []
            if pieces and pieces[-1].task == task:
                pieces[-1] = pieces[-1]._replace(stop=stop)
            else:
                pieces.append(_Piece(task, start, stop, filled))
            filled, last = filled + stop - start, last + count
        return [*buckets, _Bucket(range(first, last), pieces)]

    def run(self, sweeps: range, memory: Memory, arguments: ArgumentRows) -> None:
        job, tasks = self._job, len(self._job.table.words)
        partials = job.run(range(0), memory, arguments)
        for number in sweeps:
            if set(self._remote).isdisjoint(self._program.sweeps[number].operands):
                driver.ROUTINES[driver.run](job.address, number, number + 1, 0, tasks)
                continue
            driver.ROUTINES[driver.prepare](job.address, number, 0, tasks)
            self._stream(number, memory)
            job.table.point(memory)  # it has been pointing into the buckets, which are gone
            driver.ROUTINES[driver.fold](job.address, number, 0, tasks)
        del partials

    def _stream(self, number: int, memory: Memory) -> None:
        sweep, buckets, table = self._program.sweeps[number], self._buckets[number], self._job.table
        files = self._files(number, memory)
        remote = self._staged(number, memory, has_files=bool(files))
        buffer = double_buffer.DoubleBuffer(self._adapter)
        device = min(set(map(double_buffer.device_of, remote.values())) - {"cpu"}, default="cpu")
        size, slots = max(bucket.size for bucket in buckets), dict.fromkeys(slot for _, slot in remote)
        hosts = [
            {
                slot: self._adapter.describe(buffer.vector(side, slot, size, slot.dtype, device), "a bucket")
                for slot in slots
            }
            for side in range(len(buckets[:2]))
        ]

        def staged(turn: int) -> list[tuple[Slot, _Piece]]:
            return [(slot, p) for slot in slots for p in buckets[turn].pieces if (p.task, slot) in remote]

        def pairs(turn: int, wanted: Collection[Slot]) -> Iterator[double_buffer.Pair]:
            for slot, (task, start, stop, offset) in staged(turn):
                if slot in wanted:
                    host = hosts[turn % 2][slot].array[offset:]
                    yield from double_buffer.pairs(host, remote[task, slot], start, stop)

        def fetch(turn: int) -> None:
            for task, start, stop, _ in buckets[turn].pieces:
                for address, write in files.get(task, ()):
                    disk.fetch(address, start / self._sizes[task], stop / self._sizes[task], write)
            buffer.send(turn % 2, pairs(turn, sweep.reads), to_host=True)

        fetch(0)
        for turn, bucket in enumerate(buckets):
            buffer.wait(turn % 2)
            if turn + 1 < len(buckets):
                fetch(turn + 1)
            for slot, (task, start, _, offset) in staged(turn):
                address = hosts[turn % 2][slot].address + (offset - start) * ITEMSIZE[slot.dtype]
                table.words[task, table.columns.address[slot]] = address
            first, last = bucket.chunks.start, bucket.chunks.stop
            driver.ROUTINES[driver.run_chunks](
                self._job.address, number, number + 1, first, last, bucket.size
            )
            buffer.send(turn % 2, pairs(turn, sweep.stores), to_host=False)
            for task, _, stop, _ in bucket.pieces:
                for address, _ in files.get(task, ()):
                    disk.release(address, 0.0, stop / self._sizes[task])
        buffer.finish()

    def _files(self, number: int, memory: Memory) -> dict[int, list[tuple[int, bool]]]:
        """For each task, the addresses of its arrays on disk, and whether the sweep writes them."""
        sweep, found = self._program.sweeps[number], defaultdict(list)
        for task, addresses in enumerate(memory.addresses.tolist()):
            for slot, address in zip(self._program.slots, addresses):
                if slot in sweep.operands and disk.holds(address):
                    found[task].append((address, slot in sweep.stores))
        return found

    def _staged(self, number: int, memory: Memory, has_files: bool) -> dict[tuple[int, Slot], Any]:
        """The arrays that pass through buckets. Beside files, those in order on the host need not."""
        operands, found = self._program.sweeps[number].operands, {}
        for task in range(len(self._sizes)):
            for slot in filter(operands.__contains__, self._remote):
                array = memory.array(task, slot)
                buffer = self._adapter.describe(array, "", write=False) if has_files else None
                if not (buffer and buffer.device == "cpu" and geometry.is_flat(buffer.shape, buffer.strides)):
                    found[task, slot] = array
        return found
