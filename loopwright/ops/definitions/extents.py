"""Arithmetic on extents, which may be symbolic, and NumPy's broadcasting.

Two extents match only if they are equal at every call, so `n` matches neither `m` nor 4.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from loopwright.errors import LoopwrightError
from loopwright.ir import Apply, Expr, Op, arith
from loopwright.ir.expr import TRUE, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ops.definitions.arguments import described
from loopwright.ops.definitions.namespace import Array, Extent, Shape


def extent(value: object, what: str = "an extent") -> Extent:
    """Simplifies `value`, to an int if it is constant. `what` names it in the error."""
    if type(value) is int:
        return value
    simple = simplify(arith.to_index(value, what), Scope())
    return simple if (size := as_int(simple)) is None else size


def surely(condition: bool | Expr) -> bool:
    """Whether `condition` holds whatever the symbolic sizes are."""
    return simplify(condition, Scope()) is TRUE if isinstance(condition, Expr) else bool(condition)


def same(a: Extent, b: Extent) -> bool:
    """Whether two extents are equal at every call."""
    return surely(equal := a == b) or (isinstance(equal, Expr) and _factors(a) == _factors(b))


def same_shape(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def least(a: Extent, b: Extent) -> Extent:
    return extent(arith.minimum(a, b))


def greatest(a: Extent, b: Extent) -> Extent:
    return extent(arith.maximum(a, b))


def ceildiv(a: Extent, b: int) -> Extent:
    return extent((a + (b - 1)) // b)


def product(extents: Iterable[Extent]) -> Extent:
    return extent(math.prod(extents))


def quotient(a: Extent, b: Extent) -> Extent | None:
    """Returns `a / b` if that is whole at every call, else None."""
    (top, above), (bottom, below) = _factors(a), _factors(b)
    if not bottom or top % bottom or (top and not below <= above):
        return None
    return product([top // bottom, *(above - below).elements()])


def _factors(size: Extent) -> tuple[int, Counter[Expr]]:
    """Returns the constant factor and the symbolic ones: (2 * n + 2) * m has 2, n + 1 and m."""
    form = Linear.of(arith.convert(size))
    if not form.terms:
        return form.constant, Counter()
    scale = math.gcd(form.constant, *form.terms.values())
    match form.divide(scale)[0].expr():
        case Apply(Op.MUL, (a, b)):
            (x, left), (y, right) = _factors(a), _factors(b)
            return scale * x * y, left + right
        case rest:
            return scale, Counter([rest])


def broadcast(*shapes: Shape) -> Shape:
    """Returns the shape that all of `shapes` broadcast to."""
    result: list[Extent] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for d, size in enumerate(shape, -len(shape)):
            if same(result[d], 1):
                result[d] = size
            elif not (same(size, 1) or same(size, result[d])):
                raise LoopwrightError(
                    f"the shapes {' and '.join(map(str, shapes))} do not broadcast: "
                    f"{mismatch(result[d], size)}"
                )
    return tuple(result)


def mismatch(a: Extent, b: Extent) -> str:
    """Returns the end of an error message about two extents that should be equal."""
    if surely(a != b):
        return f"{a} is not {b}."
    return f"{a} may not be {b}.\n  Use one te.var for extents that are equal."


def require_broadcasts(x: Array, shape: Shape) -> None:
    """Refuses `x` unless it broadcasts to exactly `shape`."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or not all(same(a, 1) or same(a, b) for a, b in pairs):
        raise LoopwrightError(f"{described(x)} does not broadcast to {shape}.")


def replaced(items: Shape, axis: int, *new: Extent) -> Shape:
    """Replaces the item at `axis` of a shape or an index by any number of new ones."""
    return (*items[:axis], *new, *items[axis + 1 :])
