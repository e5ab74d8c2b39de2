"""Lets an intrinsic read an operand where it lies, if it is a dense tile there already.

Lowering gathers every operand into a buffer of its own, as it does not know the final layouts.
"""

from __future__ import annotations

from dataclasses import replace

from loopwright import ir
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, Source
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Function, Stmt, block
from loopwright.ir.visit import invocations, substitute
from loopwright.passes.simplify import map_scoped
from loopwright.target import Target


def pass_tiles_in_place(function: Function, target: Target) -> Function:
    """Removes each loop that only copies consecutive elements for an `Invoke`."""

    def visit(stmt: Stmt, scope: Scope) -> Stmt:
        match stmt:
            case ir.Block((*gathers, ir.Invoke(callee, (output, *inputs))), allocations):
                tiles = {x.buffer for x in allocations if x.buffer.is_accumulator}
                found = {x: copy for x in gathers if (copy := _copied(x, tiles, scope))}
                places = dict(found.values())
                own = (places.get(x.source, x) if isinstance(x, ir.Load) else x for x in inputs)
                rest = [*(x for x in gathers if x not in found), ir.Invoke(callee, (output, *own))]
                return block(rest, (x for x in allocations if x.buffer not in places))
        return map_scoped(stmt, scope, visit)

    if not invocations(function.body):
        return function
    return replace(function, body=visit(function.body, Scope.of_shapes(function.buffers)))


def _copied(stmt: Stmt, tiles: set[ir.Buffer], scope: Scope) -> tuple[Source, Expr] | None:
    """Returns the tile that `stmt` fills and the first element that it copies, if it is a copy."""
    match stmt:
        case ir.For(lane, _, _, ir.Store(tile, (place,), ir.Load(source, indices) as load)):
            offset = simplify(arith.ravel(indices, source.extents), scope.inside(stmt))
            is_whole = place is lane and tile in tiles and stmt.extent is tile.extents[0]
            if is_whole and not offset.reads and Linear.of(offset).stride(lane) == 1:
                return tile, simplify(substitute(load, {lane: ZERO}), scope)
    return None
