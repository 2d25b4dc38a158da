"""The CPU's kernels for attention. A thread takes a head, and works through it a block of queries at a time.

A block's scores stay in the cache, in float32, from the first product to the last. The backward kernel
computes them again, and draws the same dropout again. Keys that no query of a block may see are left out.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stepfuse.backends.llvm.loops import LANES, Array, Code, Rows, Value, Variable
from stepfuse.backends.llvm.matrices import TILE, Multiplier, matrix
from stepfuse.lang import bits

# A kernel's tensors. The backward kernel has the output's gradient in the output's place.
_QUERY, _KEY, _VALUE, _MASK, _OUTPUT, _FOR_QUERY, _FOR_KEY, _FOR_VALUE, _FOR_MASK = range(9)
_QUERIES = TILE  # in a block
_LOWEST = -3.4028234663852886e38  # stands for the top score of a query that may see no key
_NEGLIGIBLE = -60.0  # exp of this is lost beside the largest weight, which is 1; subnormal ones would be slow
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, as a float32's exponent, in the low bits
_EXP = (0.00138825222, 0.00836651516, 0.0416671997, 0.166665437, 0.499999982, 1.0, 1.0)  # highest power first


class Variant(NamedTuple):
    """What a kernel is compiled for. The types are LLVM's."""

    is_backward: bool
    item: str
    size: int  # of a head; a multiple of TILE
    mask: str  # empty if there is none
    has_dropout: bool
    trains_mask: bool  # whether it gives the slope in each score, which is the gradient of an added mask


class Record(NamedTuple):
    """A kernel's first arguments. Then come an address and three strides for each of its tensors."""

    heads_per_task: Any  # they share their keys; in the backward kernel they must be all that do
    heads: Any
    heads_per_key: Any
    queries: Any
    keys: Any
    ahead: Any  # how many keys the first query may see; each later one sees one more
    scratch: Any
    lines: Any  # of the scratch, for each thread
    pitch: Any  # the words in a line
    seed: Any
    threshold: Any  # a weight is dropped if its hash is less
    scale: Any  # this and the next are the bits of a float32
    gain: Any  # of the weights that dropout keeps


def _whole_tiles(count: Value) -> Value:
    return (count + (TILE - 1)) // TILE * TILE


def _exp(x: Value) -> Value:
    """exp of what is not positive."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    rest = x - (shifted - _ROUNDER) * math.log(2)
    power = (shifted.cast("bitcast", "i32") << 23).cast("bitcast", "float")
    series: Any = functools.reduce(lambda total, term: total * rest + term, _EXP)
    return x.code.where(x < _NEGLIGIBLE, 0.0, series * power)


class Kernel:
    """One variant's `code`, and the `lines` of scratch that each of its threads needs.

    A row past a matrix's end stands for its last row.
    """

    def __init__(self, variant: Variant) -> None:
        self._variant, self.lines = variant, 0
        self.code = code = Code()
        self._job = job = Record(*map(code.argument, range(len(Record._fields))))
        self._scale, self._gain = (
            v.cast("trunc", "i32").cast("bitcast", "float") for v in (job.scale, job.gain)
        )
        self._products = Multiplier(code, variant.item)
        self._scores, self._key_columns = self._scratch(_QUERIES), self._scratch(variant.size)
        for task in code.tasks():
            self._first_head, self._all_keys = task * job.heads_per_task, _whole_tiles(job.keys)
            self._key, self._value = self._keyed(_KEY), self._keyed(_VALUE)
            self._products.pack_transposed(self._key, self._all_keys, variant.size, self._key_columns)
            if variant.is_backward:
                self._backward()
            else:
                self._forward()
        code.finish()

    def _scratch(self, lines: int, item: str = "float", width: int | None = None) -> Rows:
        """A matrix that fills some lines. Its rows are those lines, or else have `width` words."""
        job = self._job
        start = self.code.array(job.scratch) + (self.code.thread * job.lines + self.lines) * job.pitch
        self.lines += lines
        return lambda row: (start + row * (width or job.pitch)).viewed(item)

    def _stacked(self, width: int) -> Rows:
        """A matrix on the stack, with a row for each query of a block."""
        return matrix(Array(self.code, self.code.reserve(f"[{_QUERIES * width} x float]")), width)

    def _matrix(self, tensor: int, sequence: Value, head: Value, first: Any, rows: Value) -> Rows:
        code, words = self.code, len(Record._fields) + 4 * tensor
        address, by_sequence, by_head, by_row = map(code.argument, range(words, words + 4))
        items = {_MASK: self._variant.mask, _FOR_MASK: "float"}
        start = code.array(address, items.get(tensor) or self._variant.item)
        start += sequence * by_sequence + head * by_head
        return lambda row: start + code.least(row + first, rows - 1) * by_row

    def _keyed(self, tensor: int) -> Rows:
        """This task's part of a tensor that has a row for each key."""
        job, head = self._job, self._first_head
        return self._matrix(tensor, head // job.heads, head % job.heads // job.heads_per_key, 0, job.keys)

    def _queried(self, tensor: int) -> Rows:
        """This block's part of a tensor that has a row for each query."""
        job = self._job
        return self._matrix(tensor, self._head // job.heads, self._head % job.heads, self._first, job.queries)

    def _blocks(self) -> Iterator[Value]:
        """Computes each block's products of queries and keys, and yields how many keys it takes."""
        code, job = self.code, self._job
        for head in code.range(self._first_head, self._first_head + job.heads_per_task):
            for first in code.range(0, job.queries, _QUERIES):
                self._head, self._first = head, first
                self._mask = self._queried(_MASK)
                seen = _whole_tiles(code.least(self._first + job.ahead + (_QUERIES - 1), job.keys))
                if self._variant.mask:
                    seen = self._unmasked(seen)
                for row, column, score in self._products.product(
                    self._queried(_QUERY), self._key_columns, _QUERIES, seen, self._variant.size
                ):
                    self._scores(row)[column] = score
                yield seen

    def _masked(self, score: Value, mask: Value) -> Value:
        return self.code.where(mask < 1, -math.inf, score) if self._variant.mask == "i8" else score + mask

    def _unmasked(self, keys: Value) -> Value:
        """How many of the first keys, in whole tiles, hold all that the mask lets this block see."""
        code, mask = self.code, self._mask
        zero, seen = code.constant(0.0), Variable(code.constant(0))
        for column in code.range(0, keys, LANES):
            top = Variable(code.constant(-math.inf))
            for row in code.range(0, _QUERIES):
                top.set(code.greatest(top, self._masked(zero, mask(row)[column])))
            seen.set(code.where(code.every(top < _LOWEST), seen, column + LANES))
        return _whole_tiles(seen)

    def _query(self, row: Value) -> Value:
        return self.code.least(self._first + row, self._job.queries - 1)

    def _weights(self, row: Value, seen: Value) -> Iterator[tuple[Value, Value]]:
        """A query's terms of the softmax, `exp(score - top)`, each vector with its first column."""
        code, scores, mask = self.code, self._scores(row), self._mask(row)
        limit = code.least(self._query(row) + self._job.ahead, self._job.keys).cast("trunc", "i32")
        tops = Variable(code.constant(_LOWEST))
        for column in code.range(0, seen, LANES):
            score = scores[column] * self._scale
            score = self._masked(score, mask[column]) if self._variant.mask else score
            scores[column] = score = code.where(code.ramp(column) < limit, score, -math.inf)
            tops.set(code.greatest(tops, score))
        top = code.fold(code.greatest, tops)
        for column in code.range(0, seen, LANES):
            yield column, _exp(scores[column] - top)

    def _inverse_sum(self, totals: Value) -> Value:
        total = self.code.fold(operator.add, totals)
        # A query that sees no key gives zeros, as in torch.
        return self.code.where(total < 0.5, 0.0, 1 / total)

    def _dropout(self, row: Value) -> Callable[[Value, Value], Value]:
        """A query's dropout, for the vector at a column. It is a hash of the seed, the query and the key."""
        if not self._variant.has_dropout:
            return lambda _, value: value
        code, job = self.code, self._job
        place: Any = (job.seed + self._head * job.queries + self._query(row)).cast("trunc", "i32")
        key: Any = bits.mix(bits.mix(place) ^ (job.seed >> 32).cast("trunc", "i32"))
        threshold = job.threshold.cast("trunc", "i32")

        def drop(column: Value, value: Value) -> Value:
            word: Any = bits.mix(key ^ code.ramp(column) * bits.GOLDEN)
            return value * code.where(word < threshold, code.constant(0.0), self._gain)

        return drop

    def _forward(self) -> None:
        code, products, size = self.code, self._products, self._variant.size
        values, kept = self._scratch(size, width=size), self._scratch(_QUERIES, products.item)
        factors = self._stacked(LANES)
        products.pack(self._value, self._all_keys, size, values)
        for seen in self._blocks():
            for row in code.range(0, _QUERIES):
                totals, drop, into = Variable(code.constant(0.0)), self._dropout(row), kept(row)
                for column, weight in self._weights(row, seen):
                    totals.set(totals + weight)
                    into[column] = drop(column, weight)
                factors(row)[0] = self._inverse_sum(totals)
            output = self._queried(_OUTPUT)
            for row, column, total in products.product(kept, values, _QUERIES, size, seen):
                output(row)[column] = total * factors(row)[0]

    def _backward(self) -> None:
        code, products, size = self.code, self._products, self._variant.size
        # A query's slopes add up to 0, which cancels the keys' mean. Rounding them would let it back in.
        # torch rounds them just where there is no dropout.
        for_queries = Multiplier(code, "float") if self._variant.has_dropout else products
        slopes, by_query = self._scratch(_QUERIES), self._scratch(_QUERIES, for_queries.item)
        keys, value_columns = self._scratch(size, width=size), self._scratch(size)
        sums = {tensor: self._scratch(size, width=size) for tensor in (_FOR_KEY, _FOR_VALUE)}
        packed = self._stacked(size)
        for_queries.pack(self._key, self._all_keys, size, keys)
        products.pack_transposed(self._value, self._all_keys, size, value_columns)
        for index in code.range(0, self._all_keys * size, LANES):
            sums[_FOR_KEY](0)[index] = sums[_FOR_VALUE](0)[index] = code.constant(0.0)
        for seen in self._blocks():
            query, upstream, result = map(self._queried, (_QUERY, _OUTPUT, _FOR_QUERY))
            for row, column, slope in products.product(upstream, value_columns, _QUERIES, seen, size):
                slopes(row)[column] = slope
            self._softmax_gradient(seen, slopes, by_query)
            for row, column, total in for_queries.product(by_query, keys, _QUERIES, size, seen):
                for _ in code.when(self._first + row < self._job.queries):
                    result(row)[column] = total
            for tensor, left, right in ((_FOR_KEY, slopes, query), (_FOR_VALUE, self._scores, upstream)):
                products.pack(right, _QUERIES, size, packed)
                stride = self._job.pitch * products.per_word
                for key, column, total in products.product(
                    matrix(left(0), 1), packed, seen, size, _QUERIES, stride
                ):
                    sums[tensor](key)[column] += total
        for tensor, found in sums.items():
            result = self._keyed(tensor)
            for key in code.range(0, self._job.keys):
                for column in code.range(0, size, LANES):
                    result(key)[column] = found(key)[column]

    def _softmax_gradient(self, seen: Value, slopes: Rows, by_query: Rows) -> None:
        """Turns scores into probabilities after dropout, and the slopes in those into slopes in the scores.

        Both are left as the left factors of a sum over queries. `by_query` gets the slopes again, as rows.
        """
        code, products = self.code, self._products
        factors, levels = self._stacked(LANES), self._stacked(LANES)
        for_mask = self._queried(_FOR_MASK) if self._variant.trains_mask else None
        for row in code.range(0, _QUERIES):
            totals, weighted = Variable(code.constant(0.0)), Variable(code.constant(0.0))
            drop, scores, own = self._dropout(row), self._scores(row), slopes(row)
            for column, weight in self._weights(row, seen):
                scores[column] = weight
                own[column] = slope = drop(column, own[column])
                totals.set(totals + weight)
                weighted.set(weighted + weight * slope)
            factor = self._inverse_sum(totals)
            factors(row)[0] = code.where(self._first + row < self._job.queries, factor, 0.0)
            levels(row)[0] = code.fold(operator.add, weighted) * factor
        for first in code.range(0, _QUERIES, products.per_word):
            rows = [(first + k, self._dropout(first + k)) for k in range(products.per_word)]
            for column in code.range(0, seen, LANES):
                kept, found = [], []
                for row, drop in rows:
                    probability = self._scores(row)[column] * factors(row)[0]
                    kept.append(drop(column, probability))
                    slope = probability * (slopes(row)[column] - levels(row)[0])
                    if for_mask is not None:
                        for _ in code.when(self._first + row < self._job.queries):
                            for_mask(row)[column] = slope
                    found.append(slope * self._scale)
                    by_query(row)[column] = found[-1]
                self._scores(first)[column] = products.words(kept)
                slopes(first)[column] = products.words(found)


compiled = functools.cache(Kernel)
