"""Emits the functions that test a sequence's sizes, and that give the shapes of its results.

    i32 SYMBOL.check(sizes...)
    i32 SYMBOL.shapes(sizes..., a pointer or null for each result)

The sizes are the sequence's scalar arguments, in order. Both functions return a status. SYMBOL is
that of the entry, without a suffix such as a GPU's `.launches`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from loopwright.codegen.llvm.builder import Builder, Value, i32, i64
from loopwright.codegen.llvm.context import NULL, OK
from loopwright.codegen.llvm.expressions import Expressions
from loopwright.dtypes import FLOAT64
from loopwright.ir import arith
from loopwright.ir.expr import Expr, Var, index
from loopwright.ir.limits import MAX_BUFFER_BYTES
from loopwright.ir.size_expressions import from_expr, magnitude
from loopwright.ir.sizes import Symbol, size_of
from loopwright.ir.stmt import Function
from loopwright.runtime.signature import Status

_SAFE = 2.0**62  # no step of computing an extent overflows below this


def sizes_of(function: Function) -> list[Var]:
    return [x for x in (*function.params, *function.sizes) if isinstance(x, Var)]


def emit_check(function: Function, symbol: str, requires: Sequence[tuple[Expr, Status]]) -> str:
    """Emits `check`. It tests that the arrays could exist, and then each of `requires`."""
    sizes = _parameters(function)
    b = Builder(f"hidden i32 @{symbol}.check", list(sizes.values()))
    exprs = Expressions(b, sizes)
    for condition, status in (*((x, Status.BAD_SIZE) for x in _limits(function)), *requires):
        b.return_if(exprs.emit(~condition), i32(status))
    return b.finish(OK)


def call_check(exprs: Expressions, function: Function, symbol: str) -> None:
    """Calls `check`, and returns from the current function if that fails."""
    b = exprs.b
    status = b.call("i32", f"@{symbol}.check", *map(exprs.emit, sizes_of(function)))
    b.return_if(b.compare("icmp ne", status, OK), status)


def emit_shapes(function: Function, symbol: str, shapes: Sequence[Sequence[Expr]]) -> str:
    """Emits `shapes`. It writes -1 for an extent that needs more than the sizes."""
    sizes = _parameters(function)
    places = [Value("ptr", f"%shape{n}") for n in range(len(shapes))]
    b = Builder(f"hidden i32 @{symbol}.shapes", [*sizes.values(), *places])
    call_check(exprs := Expressions(b, sizes), function, symbol)
    for place, shape in zip(places, shapes, strict=True):
        extents = [exprs.emit(n) if sizes.keys() >= set(n.variables) else i64(-1) for n in shape]
        with b.when(b.compare("icmp ne", place, NULL)):
            for d, extent in enumerate(extents):
                b.store_word(extent, place, d)
    return b.finish(OK)


def _parameters(function: Function) -> dict[Any, Value]:
    return {x: Value("i64", f"%size{n}") for n, x in enumerate(sizes_of(function))}


def _limits(function: Function) -> Iterator[Expr]:
    """Yields what the sizes must satisfy in any call. Each test relies on those before it."""
    symbols = {x: Symbol(x.name, n) for n, x in enumerate(sizes_of(function))}
    variables: dict[Symbol, Expr] = {symbol: x for x, symbol in symbols.items()}
    yield from (x >= 0 for x in symbols)
    arrays = [x for x in function.buffers if any(n.variables for n in x.extents)]
    extents = (n for x in arrays for n in x.extents if n.variables and not isinstance(n, Var))
    for size, extent in {from_expr(n, lambda x: size_of(symbols[x])): n for n in extents}.items():
        if size is not None:
            yield magnitude(size, variables) < arith.const(_SAFE, FLOAT64)
        yield extent >= 0
    for shape, width in dict.fromkeys((x.extents, x.type.bytes) for x in arrays):
        # An empty array counts as if it had a row, since loops may still walk its other axes.
        factors = (arith.maximum(n, index(1)).astype(FLOAT64) for n in shape)
        yield reduce(operator.mul, factors) < arith.const(MAX_BUFFER_BYTES / width, FLOAT64)
