"""Compiles small Python functions over 64-bit integers, so that native support code reads as Python.

A routine may use assignment, `if`, `while`, `for ... in range(stop)` or `range(start, stop, step)` with a
positive step, `break`, `continue`, `return`, integer operators, `min`, `max`, the intrinsics below, integer
constants of its module, and other routines of the same `Native`. Arithmetic is signed and wraps; `//` and
`%` truncate toward zero; `>>` shifts zeros in; `and` and `or` short-circuit, and give 0 or 1.
"""

from __future__ import annotations

import ast
import ctypes
import inspect
import itertools
import textwrap
from collections.abc import Callable, Collection
from typing import Any

from stepfuse.backends.llvm import jit

_OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "lshr"},
}
_COMPARISONS = {ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge", ast.Eq: "eq", ast.NotEq: "ne"}
_DECLARATIONS = """
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
"""


def _intrinsic(*args: Any) -> int:
    raise AssertionError("intrinsics exist only in compiled routines")


peek = _intrinsic  # (address, index): the index-th 64-bit word
poke = _intrinsic  # (address, index, value)
peek32 = _intrinsic  # (address, index): the index-th 32-bit word, sign-extended
poke32 = _intrinsic  # (address, index, value)
add_reals = _intrinsic  # (a, b): the sum of two words that hold float64 numbers
larger_real = _intrinsic  # (a, b): likewise the larger one, or NaN if either is
fetch_add = _intrinsic  # (address, amount): adds atomically, and gives the old word
stack = _intrinsic  # (size): the address of that many bytes, 64-aligned, until the routine returns
copy = _intrinsic  # (target, source, size)
clear = _intrinsic  # (target, size)
prefetch = _intrinsic  # (address)
call = _intrinsic  # (function address, *words): the word that it returns
entry = _intrinsic  # (routine): its address


class _Translator(ast.NodeVisitor):
    """Emits one routine as text. Visiting an expression gives the name of a word."""

    def __init__(self, source: Callable[..., Any], routines: Collection[str]) -> None:
        self.constants, self.routines = source.__globals__, routines
        self.variables: dict[str, None] = {}
        self.lines: list[str] = []
        self.loops: list[tuple[str, str]] = []
        self.numbers = itertools.count()
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(source))).body
        assert isinstance(definition, ast.FunctionDef)
        names = [argument.arg for argument in definition.args.args]
        for name in names:
            self._assign(name, f"%{name}")
        self._run(definition.body[ast.get_docstring(definition) is not None :])
        head = f"define i64 @{source.__name__}({', '.join(f'i64 %{name}' for name in names)}) nounwind {{"
        frame = [f"%var.{name} = alloca i64" for name in self.variables]
        self.text = "\n".join([head, "begin.0:", *frame, *self.lines, "ret i64 0", "}"])

    def generic_visit(self, node: ast.AST) -> None:
        raise AssertionError(f"a native routine cannot hold {ast.unparse(node)!r}")

    def _name(self) -> str:
        return f"n.{next(self.numbers)}"

    def _emit(self, instruction: str) -> str:
        name = f"%{self._name()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def _assign(self, name: str, value: str) -> None:
        self.variables[name] = None
        self.lines.append(f"store i64 {value}, ptr %var.{name}")

    def _pointer(self, word: str) -> str:
        return self._emit(f"inttoptr i64 {word} to ptr")

    def _compare(self, predicate: str, a: str, b: str) -> str:
        return self._emit(f"zext i1 {self._emit(f'icmp {predicate} i64 {a}, {b}')} to i64")

    def _jump(self, target: str, then: str) -> None:
        self.lines += [f"br label %{target}", f"{then}:"]

    def _branch(self, word: str, otherwise: str) -> None:
        holds, then = self._emit(f"icmp ne i64 {word}, 0"), self._name()
        self.lines += [f"br i1 {holds}, label %{then}, label %{otherwise}", f"{then}:"]

    def _choose(self, test: ast.expr, first: Callable[[], None], second: Callable[[], None]) -> None:
        other, end = self._name(), self._name()
        self._branch(self.visit(test), other)
        first()
        self._jump(end, other)
        second()
        self._jump(end, end)

    def _loop(self, test: Callable[[], str], body: list[ast.stmt], advance: Callable[[], None]) -> None:
        head, tail, end = self._name(), self._name(), self._name()
        self._jump(head, head)
        self._branch(test(), end)
        self.loops.append((tail, end))
        self._run(body)
        self.loops.pop()
        self._jump(tail, tail)
        advance()
        self._jump(head, end)

    def visit_While(self, node: ast.While) -> None:
        self._loop(lambda: self.visit(node.test), node.body, lambda: None)

    def visit_For(self, node: Any) -> None:
        bounds = [self.visit(arg) for arg in node.iter.args]
        start, stop, step = ["0", *bounds, "1"] if len(bounds) == 1 else [*bounds, "1"][:3]
        self._assign(node.target.id, start)
        self._loop(
            lambda: self._compare("slt", self.visit(node.target), stop),
            node.body,
            lambda: self._assign(node.target.id, self._emit(f"add i64 {self.visit(node.target)}, {step}")),
        )

    def visit_If(self, node: ast.If) -> None:
        self._choose(node.test, lambda: self._run(node.body), lambda: self._run(node.orelse))

    def visit_Continue(self, node: ast.Continue) -> None:
        self._jump(self.loops[-1][0], self._name())

    def visit_Break(self, node: ast.Break) -> None:
        self._jump(self.loops[-1][1], self._name())

    def visit_Return(self, node: ast.Return) -> None:
        value = self.visit(node.value) if node.value else 0
        self.lines += [f"ret i64 {value}", f"{self._name()}:"]

    def visit_Assign(self, node: Any) -> None:
        self._assign(node.targets[0].id, self.visit(node.value))

    def visit_AugAssign(self, node: Any) -> None:
        self._assign(node.target.id, self.visit(ast.BinOp(node.target, node.op, node.value)))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Constant(self, node: Any) -> str:
        return str((int(node.value) + 2**63) % 2**64 - 2**63)

    def visit_Name(self, node: ast.Name) -> str:
        if node.id in self.variables:
            return self._emit(f"load i64, ptr %var.{node.id}")
        if node.id in self.routines:
            return self._emit(f"ptrtoint ptr @{node.id} to i64")
        return self.visit_Constant(ast.Constant(self.constants[node.id]))

    def visit_BinOp(self, node: ast.BinOp) -> str:
        return self._emit(
            f"{_OPERATORS[type(node.op)]} i64 {self.visit(node.left)}, {self.visit(node.right)}"
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> str:
        value = self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return self._compare("eq", value, "0")
        return self._emit(f"sub i64 {0 if isinstance(node.op, ast.USub) else -1}, {value}")

    def visit_Compare(self, node: ast.Compare) -> str:
        (op,), (right,) = node.ops, node.comparators
        return self._compare(_COMPARISONS[type(op)], self.visit(node.left), self.visit(right))

    def visit_IfExp(self, node: ast.IfExp) -> str:
        result = self._name()
        self._choose(
            node.test,
            lambda: self._assign(result, self.visit(node.body)),
            lambda: self._assign(result, self.visit(node.orelse)),
        )
        return self.visit_Name(ast.Name(result))

    def visit_BoolOp(self, node: ast.BoolOp) -> str:
        every = isinstance(node.op, ast.And)
        result: ast.expr = ast.Constant(every)
        for value in reversed(node.values):
            stop = ast.Constant(not every)
            result = ast.IfExp(value, result, stop) if every else ast.IfExp(value, stop, result)
        return self.visit(result)

    def _on_reals(self, name: str, a: str, b: str) -> str:
        if name == "add_reals":
            result = self._emit(f"fadd double {a}, {b}")
        else:
            larger, nan = self._emit(f"fcmp ogt double {b}, {a}"), self._emit(f"fcmp uno double {b}, {b}")
            result = self._emit(f"select i1 {self._emit(f'or i1 {larger}, {nan}')}, double {b}, double {a}")
        return self._emit(f"bitcast double {result} to i64")

    def visit_Call(self, node: Any) -> str:
        name, args = node.func.id, [self.visit(arg) for arg in node.args]
        if name in self.routines or name == "call":
            callee = self._pointer(args.pop(0)) if name == "call" else f"@{name}"
            return self._emit(f"call i64 {callee}({', '.join(f'i64 {arg}' for arg in args)})")
        if name in ("min", "max"):
            return self._emit(f"call i64 @llvm.s{name}.i64(i64 {args[0]}, i64 {args[1]})")
        if name in ("add_reals", "larger_real"):
            return self._on_reals(name, *(self._emit(f"bitcast i64 {arg} to double") for arg in args))
        if name == "entry":
            return args[0]
        if name == "stack":
            return self._emit(f"ptrtoint ptr {self._emit(f'alloca i8, i64 {args[0]}, align 64')} to i64")
        place = self._pointer(args[0])
        if name == "fetch_add":
            return self._emit(f"atomicrmw add ptr {place}, i64 {args[1]} monotonic")
        if name in ("peek", "poke", "peek32", "poke32"):
            kind = "i32" if name.endswith("32") else "i64"
            place = self._emit(f"getelementptr {kind}, ptr {place}, i64 {args[1]}")
            if name.startswith("peek"):
                value = self._emit(f"load {kind}, ptr {place}")
                return value if kind == "i64" else self._emit(f"sext i32 {value} to i64")
            value = args[2] if kind == "i64" else self._emit(f"trunc i64 {args[2]} to i32")
            self.lines.append(f"store {kind} {value}, ptr {place}")
        elif name == "copy":
            source = self._pointer(args[1])
            self.lines.append(
                f"call void @llvm.memcpy.p0.p0.i64(ptr {place}, ptr {source}, i64 {args[2]}, i1 0)"
            )
        elif name == "clear":
            self.lines.append(f"call void @llvm.memset.p0.i64(ptr {place}, i8 0, i64 {args[1]}, i1 0)")
        else:
            assert name == "prefetch", f"a native routine cannot call {name}"
            self.lines.append(f"call void @llvm.prefetch.p0(ptr {place}, i32 0, i32 3, i32 1)")
        return "0"


class Native:
    """Routines that are compiled together, on first use. `native[routine](...)` calls one.

    Args:
        hold_gil: Keep the interpreter's lock during calls, as routines that read Python objects must.
    """

    def __init__(self, *routines: Callable[..., Any], hold_gil: bool = False) -> None:
        self._arities = {routine: len(inspect.signature(routine).parameters) for routine in routines}
        self._prototype = ctypes.PYFUNCTYPE if hold_gil else ctypes.CFUNCTYPE
        self._loaded: list[Any] = []
        self._callables: dict[Callable[..., Any], Callable[..., int]] = {}

    def text(self) -> str:
        """The routines as an LLVM module."""
        names = {routine.__name__ for routine in self._arities}
        return "\n".join([*(_Translator(routine, names).text for routine in self._arities), _DECLARATIONS])

    def _compile(self) -> dict[Callable[..., Any], Callable[..., int]]:
        library = jit.load(self.text(), [routine.__name__ for routine in self._arities], optimize=True)
        self._loaded.append(library)  # threads that race to compile must each keep their code
        return {
            routine: self._prototype(*[ctypes.c_int64] * (arity + 1))(library[routine.__name__])
            for routine, arity in self._arities.items()
        }

    def __getitem__(self, routine: Callable[..., Any]) -> Callable[..., int]:
        if not self._callables:
            self._callables = self._compile()
        return self._callables[routine]
