"""Compiles small Python functions over 64-bit integers, so that native support code reads as Python.

A routine may use assignment, `if`, `while`, `for ... in range(stop)` or `range(start, stop, step)` with a
positive step, `break`, `continue`, `return`, integer operators, `min`, `max`, the intrinsics below, integer
constants of its module, and other routines of the same `Native`. Arithmetic is signed and wraps; `//` and
`%` truncate toward zero; `>>` shifts zeros in; `and` and `or` short-circuit, and give 0 or 1.
"""

from __future__ import annotations

import ast
import ctypes
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from stepfuse.backends.llvm import jit

_WORD, _HALF, _BYTE, _FLAG, _POINTER = (*map(ir.IntType, (64, 32, 8, 1)), ir.PointerType())
_OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "lshr"},
}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


def _intrinsic(*args: Any) -> int:
    raise AssertionError("intrinsics exist only in compiled routines")


peek = _intrinsic  # (address, index): the index-th 64-bit word
poke = _intrinsic  # (address, index, value)
peek32 = _intrinsic  # (address, index): the index-th 32-bit word, sign-extended
poke32 = _intrinsic  # (address, index, value)
fetch_add = _intrinsic  # (address, amount): adds atomically, and gives the old word
stack = _intrinsic  # (size): the address of that many bytes, 64-aligned, until the routine returns
copy = _intrinsic  # (target, source, size)
clear = _intrinsic  # (target, size)
prefetch = _intrinsic  # (address)
call = _intrinsic  # (function address, *words): the word that it returns
entry = _intrinsic  # (routine): its address


class _Translator(ast.NodeVisitor):
    """Emits one routine. Visiting an expression gives a word."""

    def __init__(self, source: Callable[..., Any], routines: dict[str, Any]) -> None:
        self.constants, self.routines = source.__globals__, routines
        self.function = routines[source.__name__]
        self.frame = ir.IRBuilder(self.function.append_basic_block())
        start = self.function.append_basic_block()
        self.out = ir.IRBuilder(start)
        self.variables: dict[str, Any] = {}
        self.loops: list[tuple[Any, Any]] = []
        for name, value in zip(inspect.signature(source).parameters, self.function.args):
            self._assign(name, value)
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(source))).body
        assert isinstance(definition, ast.FunctionDef)
        self._run(definition.body[ast.get_docstring(definition) is not None :])
        self.out.ret(_WORD(0))
        self.frame.branch(start)

    def generic_visit(self, node: ast.AST) -> None:
        raise AssertionError(f"a native routine cannot hold {ast.unparse(node)!r}")

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def _assign(self, name: str, value: Any) -> None:
        if name not in self.variables:
            self.variables[name] = self.frame.alloca(_WORD)
        self.out.store(value, self.variables[name])

    def _test(self, node: ast.expr) -> Any:
        return self.out.icmp_signed("!=", self.visit(node), _WORD(0))

    def _leave(self) -> None:
        self.out.position_at_end(self.function.append_basic_block())

    def _loop(self, test: Callable[[], Any], body: list[ast.stmt], advance: Callable[[], None]) -> None:
        head, inside, tail, end = (self.function.append_basic_block() for _ in range(4))
        self.out.branch(head)
        self.out.position_at_end(head)
        self.out.cbranch(test(), inside, end)
        self.out.position_at_end(inside)
        self.loops.append((tail, end))
        self._run(body)
        self.loops.pop()
        self.out.branch(tail)
        self.out.position_at_end(tail)
        advance()
        self.out.branch(head)
        self.out.position_at_end(end)

    def visit_While(self, node: ast.While) -> None:
        self._loop(lambda: self._test(node.test), node.body, lambda: None)

    def visit_For(self, node: Any) -> None:
        bounds = [self.visit(arg) for arg in node.iter.args]
        start, stop, step = [_WORD(0), *bounds, _WORD(1)] if len(bounds) == 1 else [*bounds, _WORD(1)][:3]
        self._assign(node.target.id, start)
        self._loop(
            lambda: self.out.icmp_signed("<", self.visit(node.target), stop),
            node.body,
            lambda: self._assign(node.target.id, self.out.add(self.visit(node.target), step)),
        )

    def visit_If(self, node: ast.If) -> None:
        with self.out.if_else(self._test(node.test)) as sides:
            for side, statements in zip(sides, (node.body, node.orelse)):
                with side:
                    self._run(statements)

    def visit_Continue(self, node: ast.Continue) -> None:
        self.out.branch(self.loops[-1][0])
        self._leave()

    def visit_Break(self, node: ast.Break) -> None:
        self.out.branch(self.loops[-1][1])
        self._leave()

    def visit_Return(self, node: ast.Return) -> None:
        self.out.ret(self.visit(node.value) if node.value else _WORD(0))
        self._leave()

    def visit_Assign(self, node: Any) -> None:
        self._assign(node.targets[0].id, self.visit(node.value))

    def visit_AugAssign(self, node: Any) -> None:
        self._assign(node.target.id, self.visit(ast.BinOp(node.target, node.op, node.value)))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Constant(self, node: Any) -> Any:
        return _WORD((int(node.value) + 2**63) % 2**64 - 2**63)

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id in self.variables:
            return self.out.load(self.variables[node.id], typ=_WORD)
        if node.id in self.routines:
            return self.out.ptrtoint(self.routines[node.id], _WORD)
        return self.visit(ast.Constant(self.constants[node.id]))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return getattr(self.out, _OPERATORS[type(node.op)])(self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.out.zext(self.out.not_(self._test(node.operand)), _WORD)
        return (self.out.neg if isinstance(node.op, ast.USub) else self.out.not_)(self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        (op,), (right,) = node.ops, node.comparators
        holds = self.out.icmp_signed(_COMPARISONS[type(op)], self.visit(node.left), self.visit(right))
        return self.out.zext(holds, _WORD)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        result = self.frame.alloca(_WORD)
        with self.out.if_else(self._test(node.test)) as sides:
            for side, value in zip(sides, (node.body, node.orelse)):
                with side:
                    self.out.store(self.visit(value), result)
        return self.out.load(result, typ=_WORD)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        every = isinstance(node.op, ast.And)
        result: ast.expr = ast.Constant(every)
        for value in reversed(node.values):
            stop = ast.Constant(not every)
            result = ast.IfExp(value, result, stop) if every else ast.IfExp(value, stop, result)
        return self.visit(result)

    def visit_Call(self, node: Any) -> Any:
        name, args, out = node.func.id, [self.visit(arg) for arg in node.args], self.out
        if name in self.routines:
            return out.call(self.routines[name], args)
        if name in ("min", "max"):
            return out.select(out.icmp_signed("<" if name == "min" else ">", *args), *args)
        if name == "entry":
            return args[0]
        if name == "stack":
            memory = out.alloca(_BYTE, args[0])
            memory.align = 64
            return out.ptrtoint(memory, _WORD)
        if name == "call":
            signature = ir.FunctionType(_WORD, [_WORD] * (len(args) - 1))
            return out.call(out.inttoptr(args[0], signature.as_pointer()), args[1:])
        if name in ("peek", "poke", "peek32", "poke32"):
            kind = _HALF if name.endswith("32") else _WORD
            place = out.inttoptr(out.add(args[0], out.mul(args[1], _WORD(kind.width // 8))), _POINTER)
            if name.startswith("peek"):
                return out.sext(out.load(place, typ=kind), _WORD)
            return out.store(out.trunc(args[2], kind), place)
        return self._on_memory(name, out.inttoptr(args[0], _POINTER), *args[1:])

    def _on_memory(self, name: str, place: Any, *args: Any) -> Any:
        if name == "fetch_add":
            return self.out.atomic_rmw("add", place, args[0], "monotonic")
        if name == "copy":
            symbol, rest = "llvm.memcpy.p0.p0.i64", [self.out.inttoptr(args[0], _POINTER), args[1], _FLAG(0)]
        elif name == "clear":
            symbol, rest = "llvm.memset.p0.i64", [_BYTE(0), args[0], _FLAG(0)]
        else:
            assert name == "prefetch", f"a native routine cannot call {name}"
            symbol, rest = "llvm.prefetch.p0", [_HALF(0), _HALF(3), _HALF(1)]
        module = self.function.module
        signature = ir.FunctionType(ir.VoidType(), [_POINTER, *(arg.type for arg in rest)])
        return self.out.call(
            module.globals.get(symbol) or ir.Function(module, signature, symbol), [place, *rest]
        )


class Native:
    """Routines that are compiled together, on first use. `native[routine](...)` calls one.

    Args:
        hold_gil: Keep the interpreter's lock during calls, as routines that read Python objects must.
    """

    def __init__(self, *routines: Callable[..., Any], hold_gil: bool = False) -> None:
        self._arities = {routine: len(inspect.signature(routine).parameters) for routine in routines}
        self._prototype = ctypes.PYFUNCTYPE if hold_gil else ctypes.CFUNCTYPE
        self._loaded: list[Any] = []

    def text(self) -> str:
        """The routines as an LLVM module."""
        module = ir.Module()
        functions = {
            routine.__name__: ir.Function(module, ir.FunctionType(_WORD, [_WORD] * arity), routine.__name__)
            for routine, arity in self._arities.items()
        }
        for routine in self._arities:
            _Translator(routine, functions)
        return str(module)

    @functools.cached_property
    def _callables(self) -> dict[Callable[..., Any], Callable[..., int]]:
        library = jit.load(self.text(), [routine.__name__ for routine in self._arities], optimize=True)
        self._loaded.append(library)  # threads that race to compile must each keep their code
        return {
            routine: self._prototype(*[ctypes.c_int64] * (arity + 1))(library[routine.__name__])
            for routine, arity in self._arities.items()
        }

    def __getitem__(self, routine: Callable[..., Any]) -> Callable[..., int]:
        return self._callables[routine]
