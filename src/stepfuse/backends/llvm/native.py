"""Compiles small Python functions over 64-bit integers, so that native support code reads as Python.

A routine may use assignment, `if`, `while`, `for ... in range(stop)` or `range(start, stop, step)` with a
positive step, `break`, `continue`, `return`, integer operators, `min`, `max`, the intrinsics below, integer
constants of its module, and other routines of the same `Native`. Arithmetic is signed and wraps; `//` and
`%` truncate toward zero; `>>` shifts zeros in; `and` and `or` short-circuit, and give 0 or 1.

A *record* is the address of some words, and its attributes read and write them.
"""

import ast
import ctypes
import inspect
import itertools
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from stepfuse.backends.llvm import jit

_OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "lshr"},
}
_COMPARISONS = {ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge", ast.Eq: "eq", ast.NotEq: "ne"}


class _Intrinsic:
    """Some instructions on the words `{0}`, `{1}` and `{2}`. The result is `$`; `$name` is a temporary."""

    def __init__(self, *lines: str) -> None:
        self.text = "\n".join(lines)

    def __call__(self, *args: Any) -> int:
        raise AssertionError("intrinsics exist only in compiled routines")


_POINTER, _SECOND = "$p = inttoptr i64 {0} to ptr", "$q = inttoptr i64 {1} to ptr"
_WORD, _HALF_WORD = (f"{_POINTER}\n$q = getelementptr {kind}, ptr $p, i64 {{1}}" for kind in ("i64", "i32"))
_REALS = "$a = bitcast i64 {0} to double\n$b = bitcast i64 {1} to double"

# (address, index) reads the index-th 64-bit or 32-bit word, and (address, index, value) writes it.
peek = _Intrinsic(_WORD, "$ = load i64, ptr $q")
poke = _Intrinsic(_WORD, "store i64 {2}, ptr $q")
peek32 = _Intrinsic(_HALF_WORD, "$w = load i32, ptr $q", "$ = sext i32 $w to i64")
poke32 = _Intrinsic(_HALF_WORD, "$w = trunc i64 {2} to i32", "store i32 $w, ptr $q")
# Of two words that hold float64 numbers: the sum, and the larger one, or NaN if either is.
add_reals = _Intrinsic(_REALS, "$c = fadd double $a, $b", "$ = bitcast double $c to i64")
larger_real = _Intrinsic(
    _REALS,
    *("$larger = fcmp ogt double $b, $a", "$nan = fcmp uno double $b, $b", "$either = or i1 $larger, $nan"),
    "$ = select i1 $either, i64 {1}, i64 {0}",
)
# (address, amount) adds atomically, and gives the old word.
fetch_add = _Intrinsic(_POINTER, "$ = atomicrmw add ptr $p, i64 {1} monotonic")
# (size) is the address of so many bytes, until the routine returns.
stack = _Intrinsic("$p = alloca i8, i64 {0}, align 64", "$ = ptrtoint ptr $p to i64")
# (target, source, size), (target, size) and (address)
copy = _Intrinsic(_POINTER, _SECOND, "call void @llvm.memcpy.p0.p0.i64(ptr $p, ptr $q, i64 {2}, i1 0)")
clear = _Intrinsic(_POINTER, "call void @llvm.memset.p0.i64(ptr $p, i8 0, i64 {1}, i1 0)")
prefetch = _Intrinsic(_POINTER, "call void @llvm.prefetch.p0(ptr $p, i32 0, i32 3, i32 1)")
# (function, *words) is the word that a function returns. A routine's name stands for its address.
call = _Intrinsic(_POINTER, "$ = call i64 $p({rest})")
# (kind, address, index) is the index-th record of a kind. A kind's name stands for its number of words.
at: Any = _Intrinsic("$words = mul i64 {0}, {2}", "$bytes = shl i64 $words, 3", "$ = add i64 {1}, $bytes")
_BUILT_IN = {op: _Intrinsic(f"$ = call i64 @llvm.s{op}.i64(i64 {{0}}, i64 {{1}})") for op in ("min", "max")}


def _fields(kind: Any) -> Sequence[str]:
    """The words of a named tuple or a ctypes structure."""
    return kind._fields if issubclass(kind, tuple) else [name for name, _ in kind._fields_]


class _Translator(ast.NodeVisitor):
    """Emits one routine as text. Visiting an expression gives the name of a word."""

    def __init__(
        self, source: Callable[..., Any], routines: Collection[str], places: Mapping[str, int]
    ) -> None:
        self.constants: dict[str, Any] = _BUILT_IN | source.__globals__
        self.routines, self.places = routines, places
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

    def _expand(self, intrinsic: _Intrinsic, *args: object) -> str:
        name, rest = f"%{self._name()}", ", ".join(f"i64 {arg}" for arg in args[1:])
        self.lines.append(intrinsic.text.format(*args, rest=rest).replace("$", name))
        return name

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
        (target,), value = node.targets, self.visit(node.value)
        if isinstance(target, ast.Attribute):
            self._expand(poke, self.visit(target.value), self.places[target.attr], value)
        else:
            self._assign(target.id, value)

    def visit_AugAssign(self, node: Any) -> None:
        self.visit(ast.Assign([node.target], ast.BinOp(node.target, node.op, node.value), lineno=0))

    def visit_Attribute(self, node: ast.Attribute) -> str:
        return self._expand(peek, self.visit(node.value), self.places[node.attr])

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Constant(self, node: Any) -> str:
        return str((int(node.value) + 2**63) % 2**64 - 2**63)

    def visit_Name(self, node: ast.Name) -> str:
        if node.id in self.variables:
            return self._emit(f"load i64, ptr %var.{node.id}")
        if node.id in self.routines:
            return self._emit(f"ptrtoint ptr @{node.id} to i64")
        value = self.constants[node.id]
        return self.visit(ast.Constant(len(_fields(value)) if isinstance(value, type) else value))

    def visit_BinOp(self, node: ast.BinOp) -> str:
        left, right = self.visit(node.left), self.visit(node.right)
        return self._emit(f"{_OPERATORS[type(node.op)]} i64 {left}, {right}")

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

    def visit_Call(self, node: Any) -> str:
        name, args = node.func.id, [self.visit(arg) for arg in node.args]
        if name in self.routines:
            return self._emit(f"call i64 @{name}({', '.join(f'i64 {arg}' for arg in args)})")
        return self._expand(self.constants[name], *args)


class Native:
    """Routines that are compiled together, on first use. `native[routine](...)` calls one.

    Args:
        records: The kinds of record whose fields the routines use. No two fields may have one name.
        hold_gil: Keep the interpreter's lock during calls, as routines that read Python objects must.
    """

    def __init__(
        self, *routines: Callable[..., Any], records: Sequence[type] = (), hold_gil: bool = False
    ) -> None:
        self._places = {name: place for kind in records for place, name in enumerate(_fields(kind))}
        assert len(self._places) == sum(len(_fields(kind)) for kind in records)
        self._arities = {routine: len(inspect.signature(routine).parameters) for routine in routines}
        self._prototype = ctypes.PYFUNCTYPE if hold_gil else ctypes.CFUNCTYPE
        self._loaded: list[Any] = []
        self._callables: dict[Callable[..., Any], Callable[..., int]] = {}

    def text(self) -> str:
        """The routines as an LLVM module."""
        names = {routine.__name__ for routine in self._arities}
        return "\n".join(_Translator(routine, names, self._places).text for routine in self._arities)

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
