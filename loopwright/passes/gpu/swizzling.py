"""Lays out swizzled tiles, so that the same 16 bytes of eight rows fall in different banks.

A tile is cut into *panels* of up to 128 bytes a row, one after another. In a panel, each 16 bytes
of a row move by an exclusive or with the row's number. For 64 halves a row, that is

    A[row, column]   ->   A[0, row, column // 8 ^ row % 8, column % 8]

`wgmma` reads just these layouts, and `ldmatrix` reads them with no bank conflict.
"""

from __future__ import annotations

from dataclasses import replace

from loopwright import ir
from loopwright.errors import ScheduleError
from loopwright.ir.expr import Expr, Source, as_int, index
from loopwright.ir.stmt import Function
from loopwright.ir.visit import allocated, map_buffers
from loopwright.passes.simplify import simplify
from loopwright.target import Target

CHUNK_BYTES, _BANKS_BYTES = 16, 128
PERIOD_BYTES = 8 * _BANKS_BYTES


def swizzle(function: Function, target: Target) -> Function:
    """Gives each swizzled buffer its layout."""
    laid_out: dict[Source, ir.Buffer] = {}
    for buffer in (x for x in allocated(function.body) if x.is_swizzled):
        chunk, panel = CHUNK_BYTES // buffer.type.bytes, panel_bytes(buffer) // buffer.type.bytes
        *others, rows, columns = buffer.extents
        extents = (*others, columns // panel, rows, index(panel // chunk), index(chunk))
        laid_out[buffer] = replace(buffer, extents=extents)

    def move(element: ir.Load) -> tuple[Expr, ...]:
        (*others, row, column), size = element.indices, element.type.bytes
        chunk, panel = CHUNK_BYTES // size, panel_bytes(element.source) // size
        turn = row // (_BANKS_BYTES // size // panel) % (panel // chunk)
        return (*others, column // panel, row, (column % panel // chunk) ^ turn, column % chunk)

    if not laid_out:
        return function
    return simplify(replace(function, body=map_buffers(function.body, laid_out, move)))


def panel_bytes(buffer: Source) -> int:
    """Returns the width of a swizzled buffer's panels, or refuses a shape that has none."""
    rows, columns = (0, 0, *(as_int(n) or 0 for n in buffer.extents))[-2:]
    widths = (n for n in (128, 64, 32) if rows and columns and columns * buffer.type.bytes % n == 0)
    if not (width := next(widths, 0)):
        raise ScheduleError(
            f"{buffer.name} has the shape {list(buffer.extents)}, so it cannot be swizzled.\n"
            "  It needs two dimensions of constant length, and rows of a multiple of 32 bytes."
        )
    return width
