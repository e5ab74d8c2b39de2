"""Finds the operands of a tensor-core (WMMA) operation in the loops that it replaces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loopwright.errors import ScheduleError
from loopwright.ir.expr import Expr, Load, Source, Var
from loopwright.ir.linear import Linear
from loopwright.ir.stmt import For, Section, Store
from loopwright.ir.visit import loads, statements
from loopwright.passes.gpu.wide_accesses import known_factor

ALIGNMENT, _PITCH_ALIGNMENT = 32, 16  # bytes, of the start of a tile and of each line in it


class Tile(NamedTuple):
    """A matrix in memory, whose contiguous rows or columns start `pitch` elements apart."""

    source: Source
    start: Expr
    pitch: int
    is_row_major: bool


class WmmaOp(NamedTuple):
    """A tensor-core operation on an accumulator: a clear, a store or a multiply-add."""

    accumulator: Tile
    tiles: Sequence[Tile]  # none: clear it; one: store it there; two: add their product to it


def match_wmma(section: Section) -> WmmaOp:
    """Recognises the operation in a flattened section, whose loops are in the intrinsic's order."""
    match list(statements(section.body)):
        case [For(i), For(j), Store(target, indices, Load() as acc)]:
            return WmmaOp(_tile(acc, i, j), [_operand(section, Load(target, indices), i, j)])
        case [For(i), For(j), Store(target, indices)]:
            return WmmaOp(_tile(Load(target, indices), i, j), [])
        case [For(i), For(j), For(k), Store(target, indices, value)]:
            factors = [x for x in loads(value) if k in x.variables]
            a, b = ([x for x in factors if var in x.variables] for var in (i, j))
            if len(a) == len(b) == 1:
                tiles = [_operand(section, a[0], i, k), _operand(section, b[0], k, j)]
                return WmmaOp(_tile(Load(target, indices), i, j), tiles)
    raise ScheduleError(f"these loops are no step of {section.role}:\n{section}")


def _tile(element: Load, row: Var, column: Var) -> Tile:
    """Returns the matrix that `element` covers. Its pitch is 0 if neither axis is contiguous."""
    form = Linear.of(element.indices[0])
    down, across = form.stride(row) or 0, form.stride(column) or 0
    start = form.without(row).without(column).expr()
    pitch = down if across == 1 else across if down == 1 else 0
    return Tile(element.source, start, pitch, across == 1)


def _operand(section: Section, element: Load, row: Var, column: Var) -> Tile:
    tile, size = _tile(element, row, column), element.type.bytes
    is_aligned = known_factor(tile.start, {}) * size % ALIGNMENT == 0 and not tile.start.reads
    if not (0 < tile.pitch < 2**31 and tile.pitch * size % _PITCH_ALIGNMENT == 0 and is_aligned):
        raise ScheduleError(
            f"{section.role} cannot reach the tile at `{element}`. Its rows or its columns must be "
            f"contiguous, and a constant multiple of {_PITCH_ALIGNMENT} bytes apart, and it must "
            f"start at a multiple of {ALIGNMENT}.\n"
            "  Copy it to shared memory with s.pack, and keep to that with any storage_align."
        )
    return tile
