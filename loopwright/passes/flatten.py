"""Turns the indices of each access into one offset, in elements, from the start of its buffer."""

from __future__ import annotations

from dataclasses import replace

from loopwright.ir.expr import ZERO, Expr, Load
from loopwright.ir.stmt import Function
from loopwright.ir.visit import map_accesses
from loopwright.passes.simplify import simplify
from loopwright.target import Target


def flatten(function: Function, target: Target) -> Function:
    """Gives every access a single index: its offset in row-major order."""
    return simplify(replace(function, body=map_accesses(function.body, _flat)))


def _flat(element: Load) -> Load:
    if len(element.indices) == 1:
        return element
    offset: Expr = ZERO
    for index, extent in zip(element.indices, element.source.extents, strict=True):
        offset = offset * extent + index
    return Load(element.source, (offset,))
