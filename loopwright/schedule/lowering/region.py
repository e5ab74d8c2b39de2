"""Bounds inference: finds the region of a tensor that some code touches, from its accesses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from loopwright.ir.expr import ZERO, Expr, Load, Source, as_int, index
from loopwright.ir.extremes import greatest, least
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Range, Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Stmt
from loopwright.ir.tensor import Tensor
from loopwright.ir.visit import accesses, statements_in_loops


class Span(NamedTuple):
    """The indices [base, base + extent) of one dimension. They may overhang the tensor."""

    base: Expr
    extent: Expr


Region = tuple[Span, ...]


class Access(NamedTuple):
    """A load or a store, with the loops between it and the point where the region is needed."""

    element: Load
    loops: tuple[Range, ...]


class Footprint(defaultdict[Source, list[Access]]):
    """The accesses to each tensor in the statements added so far."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, root: Stmt) -> Footprint:
        for stmt, loops in statements_in_loops(root):
            for element in accesses(stmt):
                if isinstance(element.source, Tensor):
                    self[element.source].append(Access(element, loops))
        return self


def whole(source: Source) -> Region:
    """Returns the region that is all of `source`."""
    return tuple(Span(ZERO, extent) for extent in source.extents)


def covering(touched: Sequence[Access], scope: Scope) -> Region:
    """Returns a box around the accesses. Each extent is constant, or else that of the tensor."""
    everything = whole(touched[0].element.source)
    return tuple(_span(touched, n, scope, span) for n, span in enumerate(everything))


def _span(touched: Sequence[Access], dimension: int, scope: Scope, everything: Span) -> Span:
    lows, highs = [], []
    for element, loops in touched:
        form = Linear.of(element.indices[dimension])
        low, high = least(form, loops, scope), greatest(form, loops, scope)
        if low is None or high is None:
            return everything
        lows.append(Linear.of(simplify(low.expr(), scope)))
        highs.append(Linear.of(simplify(high.expr(), scope)))

    # Measure from one of the lower ends: neighbouring accesses are a constant away from it.
    origin = lows[0]
    before = min(scope.bounds(low - origin)[0] for low in lows)
    after = max(scope.bounds(high - origin)[1] for high in highs)
    size, limit = max(after - before + 1, 1), as_int(everything.extent)
    if not size < (inf if limit is None else limit):
        return everything
    return Span((origin + int(before)).expr(), index(int(size)))
