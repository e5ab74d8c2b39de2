"""Arithmetic on extents, which may be symbolic, and NumPy's broadcasting.

Two extents match only if they are equal at every call, so `n` matches neither `m` nor 4.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.ir import Apply, Axis, Expr, Op, Tensor, arith
from loopwright.ir.expr import TRUE, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ops._arguments import described, listed

Extent = int | Expr
Shape = tuple[Extent, ...]
Index = tuple[Extent, ...]


def extent(value: object, what: str = "an extent") -> Extent:
    """`value` in its simplest form: an int, if it is constant."""
    simple = simplify(arith.to_index(value, what), Scope())
    return simple if (size := as_int(simple)) is None else size


def as_shape(value: object) -> Shape:
    """One extent or a sequence of them, each in its simplest form."""
    return tuple(map(extent, listed(value)))


def surely(condition: bool | Expr) -> bool:
    """Whether `condition` holds whatever the symbolic sizes are."""
    return simplify(arith.convert(condition), Scope()) is TRUE


def same(a: Extent, b: Extent) -> bool:
    """Whether two extents are equal at every call."""
    return surely(a == b) or _factors(a) == _factors(b)


def same_shape(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def least(a: Extent, b: Extent) -> Extent:
    return extent(arith.minimum(a, b))


def greatest(a: Extent, b: Extent) -> Extent:
    return extent(arith.maximum(a, b))


def ceildiv(a: Extent, b: int) -> Extent:
    return extent((a + (b - 1)) // b)


def product(extents: Iterable[Extent]) -> Extent:
    return extent(arith.product(map(arith.convert, extents)))


def quotient(a: Extent, b: Extent) -> Extent | None:
    """`a / b`, if that is whole at every call."""
    (top, above), (bottom, below) = _factors(a), _factors(b)
    if not bottom or top % bottom or (top and not below <= above):
        return None
    return product([top // bottom, *(above - below).elements()])


def _factors(size: Extent) -> tuple[int, Counter[Expr]]:
    """The constant factor and the symbolic ones: (2 * n + 2) * m has 2, n + 1 and m."""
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
    """The shape that all of `shapes` broadcast to."""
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
    """The end of a message about two extents that had to match."""
    if surely(a != b):
        return f"{a} is not {b}."
    return f"{a} may not be {b}.\n  Use one te.var for extents that are equal."


def require_broadcasts(x: Tensor, shape: Shape) -> None:
    """Refuses `x` unless it broadcasts to exactly `shape`."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or not all(same(a, 1) or same(a, b) for a, b in pairs):
        raise LoopwrightError(f"{described(x)} does not broadcast to {shape}.")


def at(x: Tensor, index: Sequence[Extent]) -> Expr:
    """The element of `x` that broadcasts to `index`."""
    own = zip(x.shape, index[len(index) - x.ndim :], strict=True)
    return x(*(0 if same(size, 1) else i for size, i in own))


def replaced(items: Index, axis: int, *new: Extent) -> Index:
    """An index or a shape, with any number of items in place of the one at `axis`."""
    return (*items[:axis], *new, *items[axis + 1 :])


def ravel(index: Sequence[Extent], shape: Sequence[Extent]) -> Extent:
    """The position of `index` in row-major order."""
    position: Extent = 0
    for i, size in zip(index, shape, strict=True):
        position = position * size + i
    return position


def unravel(position: Extent, shape: Sequence[Extent]) -> Index:
    """The inverse of `ravel`."""
    if len(shape) <= 1:
        return (position,) * len(shape)
    return (*unravel(position // shape[-1], shape[:-1]), position % shape[-1])


def reduce_axes(shape: Sequence[Extent], name: str = "k") -> tuple[Axis, ...]:
    """An axis to reduce over for each extent."""
    names = [name] if len(shape) == 1 else [f"{name}{d}" for d in range(len(shape))]
    return tuple(map(te.reduce_axis, [(0, size) for size in shape], names))
