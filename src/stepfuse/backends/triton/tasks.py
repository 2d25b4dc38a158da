"""Renders what a job's kernels do once for a task: finding its row, its scalars, and the fold of its sums.

In a small job every instance computes its task's scalars for itself, so that one launch is enough. The
instance that reads the old state last stores the new. A large job launches the kernel twice, first with an
instance for each task.
"""

from stepfuse.backends.geometry import Partials, entry_place
from stepfuse.backends.table import GROUP, Columns
from stepfuse.backends.triton.source import Function, Place, Source, literal, pointer
from stepfuse.compiler.program import ALWAYS, Program
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.graph import Node, Slot, walk

BOTH, SCALARS, ELEMENTS = range(3)  # a launch's duty
# An argument has a kind and a float64. Its kind is 0 if that is its value, or one of these for an address.
ARGUMENT_KINDS = {"float64": 1, "float32": 2, "bool": 3}
PASSED = 32  # how many of a job's numbers can travel with its launch
_MOST_PASSED_GROUPS = 4
_PARTIALS_AT_ONCE, _TOTALS_AT_ONCE = 1024, 64
_SIGNATURE = {
    **dict.fromkeys(("firsts", "table", "arguments", "records"), "*i64"),
    **dict.fromkeys(("uniforms", "partials"), "*fp64"),
    **dict.fromkeys(("tasks", "duty"), "i64"),
    **{f"number{k}": "fp64" for k in range(PASSED)},
}


def has_scalars(program: Program, sweep: Sweep) -> bool:
    return bool(sweep.uniforms or sweep.scalar_stores) or program.enabled is not ALWAYS


def passed_groups(program: Program) -> int:
    """How many groups have their numbers passed with the launch. The others' are in device memory."""
    return min(PASSED // max(1, len(program.arguments)), _MOST_PASSED_GROUPS)


class TaskFunction(Function):
    """A kernel for one lowered sweep, in which each instance works on one `task` of a table.

    A spare word ends each row. It counts the instances that have read the scalars, and goes back to 0.
    """

    def __init__(self, kind: str, program: Program, number: int, sweep: Sweep) -> None:
        super().__init__(f"{kind}{number}", _SIGNATURE, sweep.real, program.quick)
        self.program, self.number, self.sweep, self.columns = program, number, sweep, Columns(program)

    def find_row(self) -> None:
        self.write(f"row = table + task * {self.columns.count + 1}")
        self.write(f"record = records + tl.load(row + {self.columns.geometry[self.number]})")

    def address(self, slot: Slot) -> str:
        return f"tl.load(row + {self.columns.address[slot]})"

    def entry(self, first: int, fields: tuple[str, ...]) -> list[str]:
        """The variables that hold an entry of the task's geometry."""
        return [self.emit(f"tl.load(record + {first + k})") for k in range(len(fields))]

    def partials(self, slot: Slot) -> Partials:
        """A reduction's entry. Its `start` is a pointer."""
        first = entry_place(self.sweep, list(self.sweep.reductions).index(slot))
        start, *sizes = self.entry(first, Partials._fields)
        own = f"tl.load(row + {self.columns.partials[self.number]})"
        return Partials(self.emit(f"partials + {own} + {start}"), *sizes)

    def scalars(self) -> tuple[str, dict[Node, str]]:
        """The variables for whether the task runs, and for each uniform. They are computed in float64."""
        program, sweep = self.program, self.sweep
        if not has_scalars(program, sweep):
            return literal(True, self.real, "[]"), {}
        wanted = [program.enabled, *sweep.uniforms]
        places = [f"uniforms + {k} * tasks + task" for k in range(len(wanted))]
        found = [self.emit(f"tl.load({place}, duty == {ELEMENTS}, 0)") for place in places]
        with self.block(f"if duty != {ELEMENTS}"):
            self.write(f"group = tl.load(row + {GROUP})")
            for current in walk([*wanted, *sweep.scalar_stores.values()]):
                self.values[current] = self.emit(self._scalar(current))
            for place, name, scalar in zip(places, found, wanted):
                self.write(f"{name} = {self.values[scalar]}.to(tl.float64)")
                self.write(f"tl.store({place}, {name}, duty == {SCALARS})")
            if sweep.scalar_stores:
                self._store_scalars()
        self.values.clear()
        self.write(f"if duty == {SCALARS}:\n    return")
        return f"{found[0]} != 0", {
            scalar: self.emit(f"{name}.to(tl.{self.real if scalar.kind == 'real' else 'uint32'})")
            for name, scalar in zip(found[1:], sweep.uniforms)
        }

    def _scalar(self, current: Node) -> str:
        if current.op == "const":
            return literal(current.attr, "float64", "[]")
        if current.op == "arg":
            return self._argument(self.program.arguments.index(current.attr))
        if current.op == "tensor_constant":
            column = self.columns.constants + self.program.constants.index(current.attr)
            return f"tl.load(row + {column}).to(tl.float64, bitcast=True)"
        if isinstance(slot := current.attr, Slot):
            return self.typed(current, f"tl.load({pointer(self.address(slot), slot.dtype)})", "float64")
        return self.operate(current, "float64")

    def _argument(self, index: int) -> str:
        count = len(self.program.arguments)
        entry = self.emit(f"arguments + 2 * (group * {count} + {index})")
        kind = self.emit(f"tl.load({entry})")
        value = self.emit(f"tl.load({entry} + 1).to(tl.float64, bitcast=True)")
        for group in range(passed_groups(self.program)):
            value = self.emit(f"tl.where(group == {group}, number{group * count + index}, {value})")
        address = self.emit(f"{value}.to(tl.int64)")
        for dtype, code in ARGUMENT_KINDS.items():
            place = Place(pointer(address, dtype), self.emit(f"{kind} == {code}"))
            value = self.emit(f"tl.where({place.mask}, {place.load()}.to(tl.float64), {value})")
        return value

    def _store_scalars(self) -> None:
        """Stores the scalar state, once no thread of any instance has yet to read it."""
        self.write(f"""
            tl.debug_barrier()
            is_last = duty == {SCALARS}
            if duty == {BOTH}:
                instances = tl.load(firsts + task + 1) - tl.load(firsts + task)
                is_last = tl.atomic_add(row + {self.columns.count}, 1) == instances - 1
                tl.store(row + {self.columns.count}, 0, is_last)
        """)
        mask = f"is_last & {self.values[self.program.enabled]}"
        for slot, source in self.sweep.scalar_stores.items():
            self.write(
                Place(pointer(self.address(slot), slot.dtype), mask).store(self.values[source], slot.dtype)
            )


def render_fold(program: Program, number: int, sweep: Sweep) -> Source:
    """The kernel that combines partials in a fixed order, with an instance for each task and share of totals.

    A tile has a column for each of some totals, and takes a few of their parts at a time.
    """
    out = TaskFunction("fold", program, number, sweep)
    out.write("""
        shares = tl.num_programs(0).to(tl.int64) // tasks
        share = tl.program_id(0).to(tl.int64) // tasks
        task = tl.program_id(0).to(tl.int64) - share * tasks
    """)
    out.find_row()
    for slot, reduction in sweep.reductions.items():
        start, results, parts, length, pitch = out.partials(slot)
        totals = out.emit(pointer(out.address(slot), "float64"))
        across = 1 if direction(reduction) == "all" else _TOTALS_AT_ONCE
        down = max(1, _PARTIALS_AT_ONCE // across)
        first, count = out.emit(f"share * {across}"), out.emit(f"{results} * {length}")
        with out.block(f"while {first} < {count}"):
            total = out.emit(f"{first} + tl.arange(0, {across})")
            base = out.emit(
                f"tl.expand_dims({total} // {length} * ({parts} * {pitch} - {length}) + {total}, 0)"
            )
            nothing = out.identity(reduction, "float64", f"[{down}, {across}]")
            lanes, done = out.emit(nothing), out.emit(f"{parts} * 0")
            with out.block(f"while {done} < {parts}"):
                part = out.emit(f"tl.expand_dims({done} + tl.arange(0, {down}), 1)")
                mask = f"({part} < {parts}) & tl.expand_dims({total} < {count}, 0)"
                value = out.emit(f"tl.load({start} + {base} + {part} * {pitch}, {mask}, {nothing})")
                out.accumulate(reduction, lanes, value)
                out.write(f"{done} += {down}")
            out.write(f"tl.store({totals} + {total}, {out.collapse(reduction, lanes)}, {total} < {count})")
            out.write(f"{first} += shares * {across}")
    return out.source()
