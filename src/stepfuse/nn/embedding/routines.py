"""The table's native loops. They trust their arguments, so only this package calls them.

The index is open addressing with linear probing. A bucket is 0, or holds 32 bits of its key's hash (the tag)
above its slot plus one. The tag alone gives the bucket's home, so a probe rarely reads a wrong key, and
removal closes its gap without tombstones.

A slot is in use while its generation is positive. A free slot keeps its last generation, negated, and its
key is the next free slot, or -1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepfuse.backends.llvm.native import Native, peek, peek32, poke, poke32, prefetch

BLOCK = 64  # slots that share one lower bound on their last use
_LOW = 0xFFFFFFFF
_AHEAD = 32  # keys whose cache misses overlap
_GOLDEN = 0x9E3779B97F4A7C15


def mix(word: int) -> int:
    """SplitMix64's finalizer: a bijection in which every input bit reaches every output bit."""
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)


def probe(buckets: int, size: int, keys: int, key: int, tag: int) -> int:
    """The bucket that holds the key, or the empty one in which it belongs."""
    place = tag * size >> 32
    while True:
        bucket = peek(buckets, place)
        if bucket == 0 or (bucket >> 32 == tag and peek(keys, (bucket & _LOW) - 1) == key):
            return place
        place = place + 1 if place + 1 < size else 0


def find_slots(buckets: int, size: int, keys: int, salt: int, wanted: int, count: int, out: int) -> None:
    """Each wanted key's slot, or -1."""
    for start in range(0, count, _AHEAD):
        stop = min(start + _AHEAD, count)
        for item in range(start, stop):
            tag = mix(peek(wanted, item) ^ salt) >> 32
            poke(out, item, tag)
            prefetch(buckets + 8 * (tag * size >> 32))
        for item in range(start, stop):
            prefetch(keys + 8 * (peek(buckets, peek(out, item) * size >> 32) & _LOW) - 8)
        for item in range(start, stop):
            place = probe(buckets, size, keys, peek(wanted, item), peek(out, item))
            poke(out, item, (peek(buckets, place) & _LOW) - 1)


def enter_slots(buckets: int, size: int, keys: int, salt: int, slots: int, count: int) -> int:
    """Gives the keys of these slots their buckets, and returns how many had one already."""
    repeats = 0
    for item in range(count):
        later = peek(keys, peek(slots, min(item + _AHEAD, count - 1)))
        prefetch(buckets + 8 * ((mix(later ^ salt) >> 32) * size >> 32))
        slot = peek(slots, item)
        tag = mix(peek(keys, slot) ^ salt) >> 32
        place = probe(buckets, size, keys, peek(keys, slot), tag)
        repeats += peek(buckets, place) != 0
        poke(buckets, place, tag << 32 | slot + 1)
    return repeats


def drop_keys(buckets: int, size: int, keys: int, salt: int, leaving: int, count: int) -> None:
    """Empties the buckets of those keys that have one, and moves back the buckets that probed past them."""
    for item in range(count):
        key = peek(leaving, item)
        gap = probe(buckets, size, keys, key, mix(key ^ salt) >> 32)
        if peek(buckets, gap) == 0:
            continue
        place = (gap + 1) % size
        while peek(buckets, place):
            home = (peek(buckets, place) >> 32) * size >> 32
            if (place - home + size) % size >= (place - gap + size) % size:
                poke(buckets, gap, peek(buckets, place))
                gap = place
            place = (place + 1) % size
        poke(buckets, gap, 0)


def list_free(keys: int, free: int, count: int, out: int) -> int:
    """Lists the first slots of the free list that starts at `free`, and returns the one after them."""
    for item in range(count):
        poke(out, item, free)
        free = peek(keys, free)
    return free


def next_generations(generations: int, slots: int, new: int, count: int, out: int) -> None:
    """The generations that slots get when they pass to new keys.

    A generation depends on the key as well as on the slot's past. So optimizer state that belongs to some
    other table's history is not mistaken for this key's.
    """
    for item in range(count):
        old = peek32(generations, peek(slots, item))
        old = max(old, -old)
        step = (mix(peek(new, item) + _GOLDEN * (old + 1)) >> 1) % 0x7FFFFFFE
        poke32(out, item, (old + step) % 0x7FFFFFFF + 1)  # in [1, 2**31), and never `old`


def count_free(keys: int, generations: int, capacity: int, free: int) -> int:
    """The length of a free list that came from a checkpoint, or -1 if it strays or loops."""
    count = 0
    while free != -1:
        if free < 0 or free >= capacity or count == capacity or peek32(generations, free) > 0:
            return -1
        free = peek(keys, free)
        count += 1
    return count


def find_idle(
    generations: int, used: int, capacity: int, floors: int, clock: int, limit: int, out: int
) -> int:
    """Lists the slots last used more than `limit` steps ago, skipping blocks whose floor rules that out."""
    count = 0
    for start in range(0, capacity, BLOCK):
        if clock - peek(floors, start // BLOCK) > limit:
            oldest = 0
            for slot in range(start, min(start + BLOCK, capacity)):
                if peek32(generations, slot) > 0:
                    age = (clock - peek32(used, slot)) & _LOW
                    if age > limit:
                        poke(out, count, slot)
                        count += 1
                    else:
                        oldest = max(oldest, age)
            poke(floors, start // BLOCK, clock - oldest)
    return count


def draw_rows(keys: int, count: int, seed: int, choices: int, width: int, out: int) -> None:
    """Fills rows with 32-bit words from a list of 65,536, picked by a hash of seed, key and column."""
    for item in range(count):
        stream = mix(mix(peek(keys, item)) ^ mix(seed + _GOLDEN))
        bits = 0
        for column in range(width):
            bits = bits >> 16 if column & 3 else mix(stream + _GOLDEN * (column + 1))
            poke32(out, item * width + column, peek32(choices, bits & 0xFFFF))


def digest_rows(rows: int, count: int, words: int, out: int) -> None:
    """A hash of each row of 64-bit words. It is never 0."""
    for item in range(count):
        total = 0
        for word in range(words):
            total += mix(peek(rows, item * words + word) + _GOLDEN * (word + 1))
        poke(out, item, total if total else 1)


def pick_shards(keys: int, count: int, shards: int, out: int) -> None:
    """Spreads keys evenly. Checkpoints depend on this choice, so it must never change."""
    for item in range(count):
        poke(out, item, (mix(peek(keys, item) + _GOLDEN) >> 32) * shards >> 32)


_NATIVE = Native(
    *(mix, probe, find_slots, enter_slots, list_free, next_generations, count_free, find_idle),
    *(draw_rows, digest_rows, pick_shards),
)
# Buckets that are half moved cannot be repaired by running again. Holding the GIL keeps a fork out.
_UNBROKEN = Native(mix, probe, drop_keys, hold_gil=True)


def run(routine: Callable[..., Any], *arguments: np.ndarray | int) -> int:
    """Calls a native routine with the addresses of its arrays."""
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    assert all(array.flags.c_contiguous and array.flags.aligned for array in arrays)
    native = _UNBROKEN if routine is drop_keys else _NATIVE
    return native[routine](*(a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments))
