"""NumPy's broadcasting, of extents that may be symbolic.

Two extents match only if they are equal at every call, so `n` matches neither `m` nor 4.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, TypeAlias

from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import TRUE, Apply, Expr, Op
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.size_expressions import multiply_out_alike
from loopwright.ir.sizes import Condition, Size, mismatch_error

Extent: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Extent, ...]


def surely(condition: bool | Expr | Condition) -> bool:
    """Whether `condition` holds whatever the symbolic sizes are."""
    if isinstance(condition, Condition):
        return False
    return simplify(condition, Scope()) is TRUE if isinstance(condition, Expr) else bool(condition)


def same(a: Extent, b: Extent) -> bool:
    """Whether two extents are equal at every call."""
    if surely(equal := a == b):
        return True
    if not (isinstance(a, Expr) and isinstance(b, Expr)):
        return isinstance(equal, Expr) and factors(a) == factors(b)
    return factors(a) == factors(b) or (a.variables == b.variables and multiply_out_alike(a, b))


def factors(size: Extent) -> tuple[int, Counter[Expr]]:
    """Returns the constant factor and the symbolic ones: (2 * n + 2) * m has 2, n + 1 and m."""
    form = Linear.of(arith.convert(size))
    if not form.terms:
        return form.constant, Counter()
    scale = math.gcd(form.constant, *form.terms.values())
    match form.divide(scale)[0].expr():
        case Apply(Op.MUL, (a, b)):
            (x, left), (y, right) = factors(a), factors(b)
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
                listed = " and ".join(map(str, shapes))
                raise mismatch(f"the shapes {listed} do not broadcast", result[d], size)
    return tuple(result)


def mismatch(problem: str, a: Any, b: Any) -> Exception:
    """Returns the error about two extents that should be equal."""
    if Size in (type(a), type(b)):
        return mismatch_error(f"{problem}: {a} may not be {b}.", [(a, b)])
    if surely(a != b):
        return LoopwrightError(f"{problem}: {a} is not {b}.")
    advice = "Use one te.var for extents that are equal."
    return LoopwrightError(f"{problem}: {a} may not be {b}.\n  {advice}")
