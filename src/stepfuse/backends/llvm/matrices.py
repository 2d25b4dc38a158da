"""Matrix products inside a kernel, with a tile of sums in registers."""

from collections.abc import Iterator, Sequence
from typing import Any

from stepfuse.backends.llvm import jit
from stepfuse.backends.llvm.loops import LANES, Array, Code, Rows, Value, Variable

TILE = 32  # the rows, columns and depth of a product are multiples of this


def matrix(start: Array, pitch: Any) -> Rows:
    return lambda row: start + row * pitch


class Multiplier:
    """Matrix products in float32 sums. A factor's 32-bit words each hold a float, or else two bfloats.

    The two in a word are neighbours along the axis that is summed, as AVX-512's instruction wants them.
    """

    def __init__(self, code: Code, item: str) -> None:
        self.code, self.item, self.per_word = code, item, 2 if item == "bfloat" else 1

    def words(self, vectors: Sequence[Value]) -> Value:
        """One vector for each number in a word, put together."""
        if self.per_word == 1:
            return vectors[0]
        low, high = (vector.cast("fptrunc", "bfloat") for vector in vectors)
        both = self.code.shuffle(low, high, [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)])
        return self.code.emit(f"bitcast {both} to <16 x float>", "float", LANES)

    def pack(self, source: Rows, count: Any, width: Any, target: Rows) -> None:
        """Makes a right factor of a matrix."""
        for step in self.code.range(0, count // self.per_word):
            rows, into = [source(step * self.per_word + k) for k in range(self.per_word)], target(step)
            for column in self.code.range(0, width, LANES):
                into[column] = self.words([row[column] for row in rows])

    def pack_transposed(self, source: Rows, count: Any, width: Any, target: Rows) -> None:
        """Makes a right factor of a matrix's transpose. Four perfect shuffles transpose 16 vectors."""
        halves = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, 8)]
        for first in self.code.range(0, count, LANES):
            for step in self.code.range(0, width // self.per_word, LANES):
                square = [source(first + k).viewed("float")[step] for k in range(LANES)]
                for _ in range(4):
                    square = [self.code.shuffle(a, b, h) for a, b in zip(square, square[8:]) for h in halves]
                for k, vector in enumerate(square):
                    target(step + k)[first] = vector

    def _add_product(self, total: Value, a: Value, b: Value) -> Value:
        if self.per_word == 1:
            return total + a * b
        code, name = self.code, "llvm.x86.avx512bf16.dpbf16ps.512"
        pairs = [code.emit(f"bitcast {word} to <32 x bfloat>", "bfloat", 32) for word in code.alike(a, b)]
        return code.call(name, "float", LANES, total, *pairs)

    def product(
        self, left: Rows, right: Rows, rows: Any, columns: Any, depth: Any, stride: Any = 1
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Each vector of a product, after its row and column. A left row's words are `stride` apart."""
        code = self.code
        height, width = (8, 2) if "+avx512f" in jit.host().features else (4, 1)  # what the registers hold
        for column in code.range(0, columns, width * LANES):
            for row in code.range(0, rows, height):
                starts = [left(row + k).viewed("float") for k in range(height)]
                totals = [[Variable(code.constant(0.0)) for _ in range(width)] for _ in starts]
                for step in code.range(0, depth // self.per_word):
                    across = [right(step)[column + k * LANES] for k in range(width)]
                    for start, line in zip(starts, totals):
                        word = (start + step * stride).load()
                        for total, vector in zip(line, across):
                            total.set(self._add_product(total, word, vector))
                for down, line in enumerate(totals):
                    for k, total in enumerate(line):
                        yield row + down, column + k * LANES, total
