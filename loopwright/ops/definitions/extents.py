"""Arithmetic on extents, which may be symbolic. Operators take `ir.broadcasting` from here too.

A symbolic extent is an expression for `ops`, and a `Size` for `graph`. One shape never has both.
"""

# mypy: implicit-reexport

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from loopwright.ir import arith, sizes
from loopwright.ir.broadcasting import broadcast, factors, mismatch, same, surely  # noqa: F401
from loopwright.ir.expr import as_int
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.sizes import Size, mismatch_error
from loopwright.ops.definitions.arguments import described
from loopwright.ops.definitions.namespace import Array, Extent, Shape


def extent(value: object, what: str = "an extent") -> Extent:
    """Simplifies `value`, to an int if it is constant. `what` names it in the error."""
    if type(value) in (int, Size):
        return value  # type: ignore[return-value]
    simple = simplify(arith.to_index(value, what), Scope())
    return simple if (size := as_int(simple)) is None else size


def same_shape(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def least(a: Any, b: Any) -> Extent:
    return extent((sizes if Size in (type(a), type(b)) else arith).minimum(a, b))


def greatest(a: Any, b: Any) -> Extent:
    return extent((sizes if Size in (type(a), type(b)) else arith).maximum(a, b))


def ceildiv(a: Extent, b: int) -> Extent:
    return extent((a + (b - 1)) // b)


def product(extents: Iterable[Extent]) -> Extent:
    return extent(math.prod(extents))


def quotient(a: Any, b: Any) -> Extent | None:
    """Returns `a / b` if that is whole at every call, else None."""
    if Size in (type(a), type(b)):
        return sizes.divided(a, b)  # type: ignore[return-value]
    (top, above), (bottom, below) = factors(a), factors(b)
    if not bottom or top % bottom or (top and not below <= above):
        return None
    return product([top // bottom, *(above - below).elements()])


def require_broadcasts(x: Array, shape: Shape) -> None:
    """Refuses `x` unless it broadcasts to exactly `shape`."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    wrong = [(a, b) for a, b in pairs if not (same(a, 1) or same(a, b))]
    if wrong or x.ndim > len(shape):
        raise mismatch_error(f"{described(x)} does not broadcast to {shape}.", wrong)


def replaced(items: Shape, axis: int, *new: Extent) -> Shape:
    """Replaces the item at `axis` of a shape or an index by any number of new ones."""
    return (*items[:axis], *new, *items[axis + 1 :])
