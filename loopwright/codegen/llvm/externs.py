"""Emits calls to external C functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from loopwright.codegen.export.resolver import pointer_symbol
from loopwright.codegen.llvm.builder import Builder, Value, constant, extension, i64, type_of
from loopwright.dtypes import BOOL
from loopwright.errors import LoopwrightError
from loopwright.ir.dag import postorder
from loopwright.ir.expr import Call, Expr
from loopwright.ir.stmt import CFunction, Function, Invoke, Section
from loopwright.ir.visit import children, expressions, nodes


class Prototype(NamedTuple):
    """A C function as it is called, with its types in LLVM's spelling."""

    function: str
    library: str
    result: str
    params: tuple[str, ...]


def calls_in(functions: Iterable[Function]) -> list[Prototype]:
    """Returns each C function that the CPU calls. Refuses calls that disagree."""
    first: dict[str, tuple[Prototype, object]] = {}
    bodies = (function.body for function in functions)
    on_cpu = list(postorder(bodies, lambda x: () if isinstance(x, Section) else children(x)))
    for use in (*on_cpu, *nodes(*(expr for stmt in on_cpu for expr in expressions(stmt)))):
        if own := _prototype(use):
            other, earlier = first.setdefault(own.function, (own, use))
            if other != own:
                raise LoopwrightError(
                    f"the calls of {own.function} differ in their types or their library: "
                    f"`{earlier}` and `{use}`."
                )
    return [own for own, _ in first.values()]


def _prototype(use: object) -> Prototype | None:
    def types(scalars: Sequence[Expr]) -> Iterable[str]:
        return (type_of(x.type.scalar) + extension(x.type) for x in scalars)

    if isinstance(use, Call):
        result = type_of(use.type.scalar)
        return Prototype(use.function, use.library, result, tuple(types(use.operands)))
    if isinstance(use, Invoke) and isinstance(code := use.routine.implementation, CFunction):
        params = (*["ptr"] * len(use.tiles), *types(use.args[len(use.tiles) :]))
        return Prototype(code.name, code.library, "void", params)
    return None


def declaration(own: Prototype) -> str:
    """Returns the LLVM declaration of a C function.

    A function in a user's library is declared as a pointer, as its name may not be unique. Any
    other is `nobuiltin`, since even one named `exp` need not be the C library's.
    """
    if own.library:
        return f"@{pointer_symbol(own.function)} = external constant ptr"
    return f"declare {own.result} @{own.function}({', '.join(own.params)}) nounwind nobuiltin"


def call(b: Builder, node: Call, operands: Sequence[Value], mask: Value | None) -> Value:
    """Emits a call for each lane in `mask`, or for every lane. The other lanes get zero."""
    if node.type.lanes == 1:
        return call_once(b, node, operands)
    result = type_of(node.type)
    held = b.alloca(result, 64)
    b.do(f"store {constant(0, node.type)}, {held}")
    mask = mask or constant(True, BOOL.vector(node.type.lanes))
    with (
        b.when(b.any_lane(mask)),
        b.loop(i64(0), i64(node.type.lanes)) as loop,
        b.when(b.value("i1", f"extractelement {mask}, {loop.counter}")),
    ):
        lane = loop.counter
        scalars = [
            b.value(type_of(operand.type.scalar), f"extractelement {vector}, {lane}")
            for operand, vector in zip(node.operands, operands, strict=True)
        ]
        item, before = call_once(b, node, scalars), b.load(result, held)
        b.do(f"store {b.value(result, f'insertelement {before}, {item}, {lane}')}, {held}")
    return b.load(result, held)


def call_once(b: Builder, use: Call | Invoke, values: Sequence[Value]) -> Value:
    own = _prototype(use)
    assert own is not None
    args = (Value(kind, value.name) for kind, value in zip(own.params, values, strict=True))
    callee = f"@{own.function}"
    if own.library:
        callee = b.value("ptr", f"load ptr, ptr @{pointer_symbol(own.function)}").name
    return b.call(own.result, callee, *args)
