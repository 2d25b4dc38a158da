"""Compiles a program: for each sweep, `prepare<n>` for its scalars and `body<n>` for the rest."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from stepfuse.backends.llvm import jit
from stepfuse.backends.llvm.blocks import BlockBody
from stepfuse.backends.llvm.body import PARAMETERS, Body
from stepfuse.backends.llvm.driver import Reduction
from stepfuse.backends.llvm.instructions import DECLARATIONS, LANES, TYPES, Array, Function, item_of
from stepfuse.backends.llvm.staging import SweepCode, Use
from stepfuse.backends.table import Columns
from stepfuse.compiler.lowering import lower
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.graph import BLOCK, Slot, walk


class Module:
    """A program's LLVM `text` for a processor.

    Each sweep has words of its own at the end of a task's row: whether the task runs, and then its uniforms.
    """

    def __init__(self, program: Program, target: jit.Target) -> None:
        self.program, self.columns = program, Columns(program)
        self.sweeps = [lower(sweep, target.native_half) for sweep in program.sweeps]
        sizes = [1 + len(sweep.uniforms) for sweep in self.sweeps]
        self.spare_words = sum(sizes)
        self.enabled_columns = list(itertools.accumulate(sizes, initial=self.columns.count))
        texts = []
        for number, sweep in enumerate(self.sweeps):
            scalars, elements = Function("double"), Function(TYPES[sweep.real])
            self._prepare(sweep, self.enabled_columns[number], scalars)
            (BlockBody if sweep.blocked else Body)(sweep, elements, prefetches=not program.quick).render()
            texts.append(scalars.text(f"prepare{number}(ptr %row, ptr %arguments) nounwind"))
            texts.append(elements.text(f"body{number}({PARAMETERS}) nounwind"))
        self.text = "\n".join([*texts, *DECLARATIONS, ""])

    def _prepare(self, sweep: Sweep, first_column: int, out: Function) -> None:
        program, columns = self.program, self.columns

        def array(slot: Slot) -> Array:
            return Array(out, out.word("%row", columns.address[slot], "ptr").load(), TYPES[slot.dtype])

        for current in walk([program.enabled, *sweep.uniforms, *sweep.scalar_stores.values()]):
            if current.op == "const":
                value = out.literal(current.attr, item_of(current, "double"))
            elif current.op == "arg":
                value = out.word("%arguments", program.arguments.index(current.attr), "double").load()
            elif current.op == "tensor_constant":
                value = out.word(
                    "%row", columns.constants + program.constants.index(current.attr), "double"
                ).load()
            elif current.op in ("load", "load_bits"):
                value = out.typed(current, array(current.attr).load())
            else:
                value = out.operate(current, [out.values[arg] for arg in current.args])
            out.values[current] = value
        enabled = out.values[program.enabled]
        out.word("%row", first_column, "i64").store(enabled.cast("zext", "i64"))
        out.write(f"br {enabled}, label %commit, label %end", "commit:")
        for column, uniform in enumerate(sweep.uniforms, first_column + 1):
            out.word("%row", column, item_of(uniform, "double")).store(out.values[uniform])
        for slot, source in sweep.scalar_stores.items():
            array(slot).store(out.values[source])
        out.write("br label %end", "end:")


class Kernel:
    """A program's machine code, and at the address `sweeps`, the records that describe it to the driver."""

    def __init__(self, program: Program) -> None:
        module = Module(program, jit.host())
        names = [f"{kind}{number}" for number in range(len(module.sweeps)) for kind in ("prepare", "body")]
        self._library, self._held = jit.load(module.text, names), list[np.ndarray]()
        self.spare_words = module.spare_words
        self.sweeps = self._hold([self._describe(module, number) for number in range(len(module.sweeps))])

    def _hold(self, records: Sequence[tuple[int, ...]]) -> int:
        self._held.append(np.array(records, np.int64))
        return self._held[-1].ctypes.data

    def _describe(self, module: Module, number: int) -> SweepCode:
        sweep, columns = module.sweeps[number], module.columns
        uses, reductions = [], []
        for slot in sweep.operands:
            size = ITEMSIZE[slot.dtype] * (slot.per_block or 1)
            per_line = sweep.is_per_line(slot) or bool(slot.shifts)
            is_read, is_written = slot in sweep.reads, slot in sweep.stores
            uses.append(Use(columns.address[slot], size, is_read, is_written, slot.per_block, per_line))
        for slot, reduction in sweep.reductions.items():
            along, across = direction(reduction) == "along lines", direction(reduction) == "across lines"
            reductions.append(Reduction(columns.address[slot], reduction.op == "max", along, across))
        return SweepCode(
            *(self._library[f"prepare{number}"], self._library[f"body{number}"]),
            *(BLOCK if sweep.blocked else LANES, sweep.follows, module.enabled_columns[number]),
            *(columns.geometry[number], columns.partials[number], columns.indices),
            *(self._hold(uses), len(uses), self._hold(reductions), len(reductions)),
        )


compiled = functools.lru_cache(maxsize=1024)(Kernel)
