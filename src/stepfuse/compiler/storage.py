"""Formats: how a value is loaded from memory and stored back, and which format each value gets.

Master weights, rounding and low-bit state all live here, so that no rule and no back end knows of them.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stepfuse.compiler import nibbles, quantize
from stepfuse.ir.dtypes import SIXTEEN_BIT, compute_dtype
from stepfuse.ir.extents import ARRAY, ELEMENT, TENSOR, Extent, Shape, shape_at
from stepfuse.ir.graph import BLOCK, Node, Slot, const, spread
from stepfuse.lang import bits
from stepfuse.lang.expr import Expr, leaf
from stepfuse.lang.functions import where
from stepfuse.lang.state import AVERAGE, MASTER_BITS, MASTER_COPY, StateSpec

LOW_BIT = ("int8", "int4")
_NOTHING = spread(const(0.0))


class Storage(NamedTuple):
    """The step keywords that say how a group's parameters and state are kept."""

    ema: bool = False
    master_weights: bool = False
    stochastic_rounding: bool = False
    state_dtype: str | None = None
    separate_rows: bool = False  # no block of low-bit state may span two rows
    ema_warmup: bool = False


@dataclass(frozen=True)
class Format:
    """A value in memory. This base class is one array, rounded to nearest."""

    name: str
    dtype: str
    extent: Extent = ELEMENT

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot(self.name, self.dtype, self.extent),)

    def shape(self, slot: Slot, param_shape: Shape) -> Shape:
        """The shape of one slot's array."""
        return shape_at(self.extent, param_shape)

    def load(self) -> Expr:
        return leaf("load", self.slots[0])

    def encode(self, value: Expr) -> tuple[Expr, ...]:
        """What each slot receives."""
        return (value,)

    def kept(self, value: Expr) -> Expr:
        """What `load` gives after `value` is stored."""
        if self.dtype not in SIXTEEN_BIT:
            return value
        (stored,) = self.encode(value)
        word = stored if stored.node.kind == "word" else bits.round_nearest(stored, self.dtype)
        return bits.widen(word, self.dtype)

    def stores(self, value: Node) -> dict[Slot, Node]:
        return {slot: part.node for slot, part in zip(self.slots, self.encode(Expr(value)))}


@dataclass(frozen=True)
class Scalar(Format):
    """One number per tensor, in a 0-d array."""

    extent: Extent = TENSOR

    def shape(self, slot: Slot, param_shape: Shape) -> Shape:
        return ()


@dataclass(frozen=True)
class Shaped(Format):
    """An array with a shape of its own, which only library calls touch."""

    extent: Extent = ARRAY
    own_shape: Shape = ()

    def shape(self, slot: Slot, param_shape: Shape) -> Shape:
        return self.own_shape


class Stochastic(Format):
    """A 16-bit array, rounded without bias."""

    def encode(self, value: Expr) -> tuple[Expr, ...]:
        return (bits.round_stochastic(value, self.dtype, bits.noise(zlib.crc32(self.name.encode()), value)),)


@dataclass(frozen=True)
class Quantized(Format):
    """Codes of 8 or 4 bits, with one scale per block."""

    is_divisor: bool = False
    nonnegative: bool = False
    separate_rows: bool = False
    partner: str | None = None  # the other 4-bit state, to which a 4-bit moment is relative
    divisor: Node = _NOTHING  # the value that the partner stores at the same time

    @property
    def slots(self) -> tuple[Slot, ...]:
        scales = Slot(f"{self.name}_scales", "float32", per_block=1)
        if self.dtype == "int4":
            return Slot(f"{self.name}_nibbles", "int8", per_block=BLOCK // 2), scales
        return Slot(f"{self.name}_codes", "int8"), scales

    def shape(self, slot: Slot, param_shape: Shape) -> Shape:
        blocks = quantize.scales_shape(param_shape, self.separate_rows)
        if slot.is_packed:
            return (*blocks, slot.per_block)
        return blocks if slot.per_block else param_shape

    def _coded(self) -> nibbles.Coded:
        return nibbles.Coded(leaf("load_bits", self.slots[0]), leaf("load", self.slots[1]))

    def load(self) -> Expr:
        if self.dtype == "int8":
            return quantize.decode(*self._coded(), self.nonnegative)
        partner = None if self.partner is None else Quantized(self.partner, "int4")._coded()
        return nibbles.decode(self._coded(), partner, self.is_divisor)

    def encode(self, value: Expr) -> tuple[Expr, ...]:
        if self.dtype == "int8":
            return quantize.encode(value, self.nonnegative, self.is_divisor)
        if self.is_divisor:
            return nibbles.encode_divisor(value)
        return nibbles.encode_moment(value, Expr(self.divisor))


def keys_of(name: str) -> list[str]:
    """The keys under which some state may be held, in any format."""
    return [name, *(slot.name for dtype in LOW_BIT for slot in Quantized(name, dtype).slots)]


def coded_formats(state: Mapping[str, Any]) -> dict[str, Quantized]:
    """The low-bit state among a parameter's arrays, by the rule's names. Each format's `load` decodes it."""
    found = {}
    for key in state:
        name = str(key).rpartition("_")[0]
        for dtype in LOW_BIT:
            codes, scales = Quantized(name, dtype).slots
            if key == codes.name and hasattr(state.get(scales.name), "shape"):
                found[name] = Quantized(name, dtype, separate_rows=len(state[scales.name].shape) > 1)
    pair = [form for form in found.values() if form.dtype == "int4"]
    if len(pair) == 2 and pair[0].separate_rows == pair[1].separate_rows:
        for form, other in (pair, reversed(pair)):
            found[form.name] = replace(form, partner=other.name)
    return found


class SplitMaster(Format):
    """A bfloat16 weight and the signed distance, in float32 steps, from it to its master."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot(self.name, self.dtype), Slot(MASTER_BITS, "int16")

    def load(self) -> Expr:
        high = leaf("load_bits", self.slots[0]) << 16
        master = bits.from_bits(high + leaf("load_bits", self.slots[1]))
        # If someone has since set the weight to zero or infinity, the old distance can lead into the NaNs.
        return where(master != master, bits.from_bits(high), master)

    def encode(self, value: Expr) -> tuple[Expr, ...]:
        word = bits.carry_safe_bits(value)
        return (word + 0x8000) >> 16, word

    def kept(self, value: Expr) -> Expr:
        return value


class CopyMaster(Format):
    """A float16 weight and a float32 copy, which counts only while it still rounds to the weight."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot(self.name, self.dtype), Slot(MASTER_COPY, "float32")

    def load(self) -> Expr:
        weight, master = (leaf("load", slot) for slot in self.slots)
        return where(Format(self.name, self.dtype).kept(master) == weight, master, weight)

    def encode(self, value: Expr) -> tuple[Expr, ...]:
        return value, value

    def kept(self, value: Expr) -> Expr:
        return value


def param_format(dtype: str, storage: Storage) -> Format:
    """The format of a parameter."""
    if dtype in SIXTEEN_BIT and storage.master_weights:
        return (SplitMaster if dtype == "bfloat16" else CopyMaster)("param", dtype)
    if dtype in SIXTEEN_BIT and storage.stochastic_rounding:
        return Stochastic("param", dtype)
    return Format("param", dtype)


def state_format(spec: StateSpec, param_dtype: str, scalar_dtype: str, storage: Storage) -> Format:
    """The format of one piece of state. This is the only place that decides what may be narrowed."""
    name, full = spec.name, compute_dtype(param_dtype)
    if spec.zero_dim:
        return Scalar(name, scalar_dtype)
    if spec.extent == ARRAY:
        return Shaped(name, full, own_shape=spec.shape or ())
    if name == AVERAGE or spec.extent == TENSOR:
        return Format(name, full, spec.extent)
    if storage._replace(ema=False, ema_warmup=False) == Storage():
        return Format(name, param_dtype, spec.extent)  # torch's plain recipe, and its checkpoints
    if spec.exact or spec.extent != ELEMENT:  # state along an axis is small
        return Format(name, full, spec.extent)
    if storage.state_dtype in LOW_BIT:
        form = Quantized(
            name, "int8", ELEMENT, spec.is_divisor, spec.nonnegative or spec.is_divisor, storage.separate_rows
        )
        if storage.state_dtype == "int4" and spec.fits_four_bits:
            return replace(form, dtype="int4", partner=spec.relative_to)
        return form
    if storage.state_dtype == "bfloat16":
        return Stochastic(name, "bfloat16")
    if storage.state_dtype is not None:
        return Format(name, storage.state_dtype)
    if storage.stochastic_rounding and param_dtype == "bfloat16":
        return Stochastic(name, param_dtype)
    return Format(name, full)  # float16 state would underflow
