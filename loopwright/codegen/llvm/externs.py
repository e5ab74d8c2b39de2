"""Emits calls to external C functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loopwright.codegen.export.resolver import pointer_symbol
from loopwright.codegen.llvm.builder import Builder, Value, constant, extension, i64, type_of
from loopwright.dtypes import BOOL
from loopwright.errors import LoopwrightError
from loopwright.ir.dag import postorder
from loopwright.ir.expr import Call
from loopwright.ir.stmt import Function, Section
from loopwright.ir.visit import children, expressions, nodes


def calls_in(functions: Iterable[Function]) -> list[Call]:
    """Returns one `Call` for each C function that the CPU calls. Refuses calls that disagree."""
    first: dict[str, Call] = {}
    bodies = (function.body for function in functions)
    on_cpu = postorder(bodies, lambda stmt: () if isinstance(stmt, Section) else children(stmt))
    for node in nodes(*(expr for stmt in on_cpu for expr in expressions(stmt))):
        if isinstance(node, Call):
            other = first.setdefault(node.function, node)
            if (_prototype(other), other.library) != (_prototype(node), node.library):
                raise LoopwrightError(
                    f"the calls of {node.function} differ in their types or their library: "
                    f"`{other}` and `{node}`."
                )
    return list(first.values())


def declaration(node: Call) -> str:
    """Returns the LLVM declaration of the C function that `node` calls.

    A function in a user's library is declared as a pointer, as its name may not be unique. Any
    other is `nobuiltin`, since even one named `exp` need not be the C library's.
    """
    if node.library:
        return f"@{pointer_symbol(node.function)} = external constant ptr"
    return f"declare {_prototype(node)} nounwind nobuiltin"


def _prototype(node: Call) -> str:
    params = ", ".join(type_of(x.type.scalar) + extension(x.type) for x in node.operands)
    return f"{type_of(node.type.scalar)} @{node.function}({params})"


def call(b: Builder, node: Call, operands: Sequence[Value], mask: Value | None) -> Value:
    """Emits a call for each lane in `mask`, or for every lane. The other lanes get zero."""
    if node.type.lanes == 1:
        return _once(b, node, operands)
    result = type_of(node.type)
    held = b.alloca(result, 64)
    b.do(f"store {constant(0, node.type)}, {held}")
    mask = mask or constant(True, BOOL.vector(node.type.lanes))
    with (
        b.when(b.any_lane(mask)),
        b.loop(i64(0), i64(node.type.lanes)) as lane,
        b.when(b.value("i1", f"extractelement {mask}, {lane}")),
    ):
        scalars = [
            b.value(type_of(operand.type.scalar), f"extractelement {vector}, {lane}")
            for operand, vector in zip(node.operands, operands, strict=True)
        ]
        item, before = _once(b, node, scalars), b.load(result, held)
        b.do(f"store {b.value(result, f'insertelement {before}, {item}, {lane}')}, {held}")
    return b.load(result, held)


def _once(b: Builder, node: Call, scalars: Sequence[Value]) -> Value:
    pairs = zip(node.operands, scalars, strict=True)
    args = (Value(value.type + extension(operand.type), value.name) for operand, value in pairs)
    callee = f"@{node.function}"
    if node.library:
        callee = b.value("ptr", f"load ptr, ptr @{pointer_symbol(node.function)}").name
    return b.call(type_of(node.type.scalar), callee, *args)
