"""Cuts vectorized loops down to the width of the target's registers.

With 8 lanes, a vectorized loop of 20 becomes two unrolled vectors of 8 and one of 4. A long loop
becomes a serial loop over vectors, and one of unknown length gets a guard.
"""

from __future__ import annotations

from dataclasses import replace

from loopwright import ir
from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import Expr, as_int, index
from loopwright.ir.stmt import Function, Stmt, block, branch
from loopwright.ir.visit import accesses, all_nodes, invocations, is_slow
from loopwright.passes.simplify import require_small, simplify
from loopwright.target import Target

_MAX_UNROLLED = 8  # vectors; a register tile is never wider


def fit_vectors(function: Function, target: Target) -> Function:
    """Splits each vectorized loop into vectors of a constant width that suits the target."""

    def visit(stmt: Stmt) -> Stmt:
        stmt = ir.map_parts(stmt, visit)
        if isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTORIZED:
            return _fit(stmt, target)
        if isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.UNROLLED:
            require_small(stmt)
        return stmt

    return simplify(replace(function, body=visit(function.body)))


def _fit(loop: ir.For, target: Target) -> Stmt:
    count = as_int(loop.extent)
    if not _runs_in_lockstep(loop):
        return replace(loop, kind=_plain_kind(count))
    lanes = target.vector_bytes // _widest_element(loop.body)
    if _gains_from_interleaving(loop.body):
        lanes *= next((n for n in (4, 3, 2) if count and count % (n * lanes) == 0), 1)
    if count is not None and count <= lanes:
        return loop
    return split_into_vectors(loop, lanes)


def split_into_vectors(loop: ir.For, lanes: int) -> Stmt:
    """Splits a vectorized loop into a loop over vectors of `lanes` lanes, and a remainder."""
    count, vector = as_int(loop.extent), ir.Var(INDEX, f"{loop.var.name}.vector")

    def vector_loop(start: Expr, width: int) -> Stmt:
        lane = ir.Var(INDEX, f"{loop.var.name}.lane")
        body = ir.map_expressions(loop.body, lambda e: ir.substitute(e, {loop.var: start + lane}))
        body = branch(start + lane < loop.extent, body) if count is None else body
        return ir.For(lane, index(width), ir.LoopKind.VECTORIZED, body)

    full = vector_loop(vector * lanes, lanes)
    if count is None:
        return ir.For(vector, arith.ceildiv(loop.extent, lanes), ir.LoopKind.SERIAL, full)
    whole, rest = divmod(count, lanes)
    last = [vector_loop(index(whole * lanes), rest)] if rest else []
    return block([ir.For(vector, index(whole), _plain_kind(whole), full), *last])


def _gains_from_interleaving(body: Stmt) -> bool:
    """Whether `body` runs faster on vectors that are several registers wide.

    A math function is a long chain of dependent steps. LLVM splits a wide vector step by step,
    which interleaves several chains so that the CPU can overlap them. But an accumulator stays in
    registers only if every access to it is one register wide.
    """
    touched = (x.source for stmt in ir.statements(body) for x in accesses(stmt))
    if any(isinstance(buffer, ir.Buffer) and buffer.is_accumulator for buffer in touched):
        return False
    return any(map(is_slow, all_nodes(body)))


def _plain_kind(count: int | None) -> ir.LoopKind:
    return ir.LoopKind.UNROLLED if count and count <= _MAX_UNROLLED else ir.LoopKind.SERIAL


def _runs_in_lockstep(loop: ir.For) -> bool:
    """Whether every lane runs the same inner loops, and none of those is a vector loop itself."""
    inner = [x for x in ir.statements(loop.body) if isinstance(x, ir.For)]
    varies = any(x.extent.reads or loop.var in x.extent.variables for x in inner)
    varies |= bool(invocations(loop.body))  # a routine takes dense tiles, not a lane of each
    return not varies and all(x.kind is not ir.LoopKind.VECTORIZED for x in inner)


def _widest_element(body: Stmt) -> int:
    """Returns the bytes of the widest data type. A 16-bit float counts as a float32."""
    data = (node.type for node in all_nodes(body) if node.type is not INDEX)
    return max((4 if dtype.is_half else dtype.bytes for dtype in data), default=1)
