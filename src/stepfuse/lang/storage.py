"""Storage rewrites: how a traced rule's values are loaded from memory and stored back.

Master weights, rounding, 8-bit state, the weight average, clipping and skipping all live here, so that no
rule and no back end knows of them. Names that begin with `@` are numbers that the runtime supplies.
"""

from __future__ import annotations

import functools
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from stepfuse.lang import bits, outside, quantize
from stepfuse.lang.dtypes import SIXTEEN_BIT, compute_dtype
from stepfuse.lang.expr import Expr, apply, leaf
from stepfuse.lang.functions import minimum, where
from stepfuse.lang.graph import Node, Slot, attributes, node, substitute
from stepfuse.lang.program import ALWAYS, Program
from stepfuse.lang.rule import Trace, counting


class Storage(NamedTuple):
    """How a group's parameters and state are kept."""

    ema: bool = False
    master_weights: bool = False
    stochastic_rounding: bool = False
    state_dtype: str | None = None


class Treatment(NamedTuple):
    """What happens to gradients before the rule sees them."""

    unscale: bool = False
    clip: bool = False
    skip: bool = False


@dataclass(frozen=True)
class Stored:
    """A value in memory. This base class is one array, rounded to nearest."""

    name: str
    dtype: str

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot(self.name, self.dtype),)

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

    def _noise(self) -> Expr:
        return bits.noise(zlib.crc32(self.name.encode()))


class Cell(Stored):
    """One number per tensor."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot(self.name, self.dtype, "tensor"),)


class Stochastic(Stored):
    """A 16-bit array, rounded without bias."""

    def encode(self, value: Expr) -> tuple[Expr, ...]:
        return (bits.round_stochastic(value, self.dtype, self._noise()),)


class Quantized(Stored):
    """Bytes with one scale per block."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot(f"{self.name}_codes", "int8"), Slot(f"{self.name}_scales", "float32", "block")

    def load(self) -> Expr:
        return quantize.decode(leaf("load_bits", self.slots[0]), leaf("load", self.slots[1]))

    def encode(self, value: Expr) -> tuple[Expr, ...]:
        return quantize.encode(value, self._noise())


class SplitMaster(Stored):
    """A bfloat16 weight and the signed distance, in float32 steps, from it to its master."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot(self.name, self.dtype), Slot("master_bits", "int16")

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


class CopyMaster(Stored):
    """A float16 weight and a float32 copy, which counts only while it still rounds to the weight."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot(self.name, self.dtype), Slot("sf_master", "float32")

    def load(self) -> Expr:
        weight, master = (leaf("load", slot) for slot in self.slots)
        return where(Stored(self.name, self.dtype).kept(master) == weight, master, weight)

    def encode(self, value: Expr) -> tuple[Expr, ...]:
        return value, value

    def kept(self, value: Expr) -> Expr:
        return value


def stored_param(dtype: str, storage: Storage) -> Stored:
    """The form of a parameter."""
    if dtype in SIXTEEN_BIT and storage.master_weights:
        return (SplitMaster if dtype == "bfloat16" else CopyMaster)("param", dtype)
    if dtype in SIXTEEN_BIT and storage.stochastic_rounding:
        return Stochastic("param", dtype)
    return Stored("param", dtype)


def stored_state(name: str, param_dtype: str, storage: Storage) -> Stored:
    """The form of parameter-shaped state."""
    if name == "sf_ema":
        return Stored(name, compute_dtype(param_dtype))
    if storage.state_dtype == "int8":
        return Quantized(name, "int8")
    if storage.state_dtype == "bfloat16":
        return Stochastic(name, "bfloat16")
    if storage.state_dtype is not None:
        return Stored(name, storage.state_dtype)
    if storage.stochastic_rounding and param_dtype == "bfloat16":
        return Stochastic(name, param_dtype)
    # float16 state would underflow, so only torch's plain recipe keeps it.
    if storage.master_weights or storage.stochastic_rounding:
        return Stored(name, compute_dtype(param_dtype))
    return Stored(name, param_dtype)


def grad_factor(treatment: Treatment) -> Expr | None:
    """The scalar that multiplies every gradient, if there is one."""
    if not treatment.clip:
        return 1 / leaf("arg", "@loss_scale") if treatment.unscale else None
    clip = minimum(leaf("arg", "@max_norm") / (leaf("arg", "@norm") + 1e-6), 1.0)
    return clip / leaf("arg", "@loss_scale") if treatment.unscale else clip


class Recipe:
    """A trace with its storage chosen: the form and start of each value, and the update as a program."""

    def __init__(
        self, trace: Trace, storage: Storage, treatment: Treatment, dtypes: tuple[str, str, str]
    ) -> None:
        param_dtype, grad_dtype, cell_dtype = dtypes
        self.compute = compute_dtype(param_dtype)
        self.param = stored_param(param_dtype, storage)
        shaped = [name for name in trace.starts if name not in trace.scalars] + ["sf_ema"] * storage.ema
        forms = {name: stored_state(name, param_dtype, storage) for name in shaped}
        if any(isinstance(form, (Stochastic, Quantized)) for form in (self.param, *forms.values())):
            trace = counting(trace)
        cells = {name: Cell(name, cell_dtype) for name in trace.starts if name in trace.scalars}
        self.state: dict[str, Stored] = {**cells, **forms}

        updates = dict(trace.updates)
        if storage.ema:
            average, weight = leaf("input", "sf_ema"), self.param.kept(Expr(updates["param"]))
            updates["sf_ema"] = (average + (1 - leaf("arg", "@ema_decay")) * (weight - average)).node
        stores: dict[Slot, Node] = {}
        for name, value in updates.items():
            stores.update((self.param if name == "param" else self.state[name]).stores(value))

        leaves = {node("input", attr=name): form.load().node for name, form in forms.items()}
        leaves.update({node("cell", attr=name): form.load().node for name, form in cells.items()})
        leaves[node("input", attr="param")] = self.param.load().node
        starts = {**trace.starts, "sf_ema": node("input", attr="param")}
        self.starts = dict(zip(self.state, substitute([starts[name] for name in self.state], leaves)))
        grad, factor = Stored("grad", grad_dtype).load(), grad_factor(treatment)
        leaves[node("input", attr="grad")] = (grad if factor is None else grad * factor).node
        if factor is not None:
            group_norm = leaf("arg", "@group_norm")
            leaves[group_norm.node] = (group_norm * factor).node
        stores = dict(zip(stores, substitute(list(stores.values()), leaves)))
        self.reads_group_norm = "@group_norm" in attributes(stores.values(), "arg")
        enabled = (leaf("arg", "@skip") == 0).node if treatment.skip else ALWAYS
        self.excursions, stores = outside.cut(stores, self.compute)
        self.program = Program(stores, self.compute, enabled)


recipe = functools.lru_cache(maxsize=1024)(Recipe)


@functools.lru_cache(maxsize=1024)
def assignment(target: Stored, value: Node, compute: str) -> Program:
    """The program that stores `value`. Noise in it is that of step 0."""
    stores = target.stores(node("spread", value) if not isinstance(target, Cell) else value)
    zero = {node("cell", attr="step"): node("const", attr=0.0)}
    return Program(dict(zip(stores, substitute(list(stores.values()), zero))), compute)


@functools.cache
def measurement(dtype: str) -> Program:
    """One read of a gradient. The first result is its sum of squares; the last is finite if all of it is."""
    grad = Stored("grad", dtype).load()
    results = [apply("sumsq", grad).node]
    if dtype == "float64":  # narrower types cannot overflow the float64 sum, so it serves as their flag
        results.append(apply("sum", grad - grad).node)
    return Program({}, compute_dtype(dtype), results=tuple(results))
