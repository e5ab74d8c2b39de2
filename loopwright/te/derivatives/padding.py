"""Makes a long sum of guarded products, as in a convolution's adjoint, as fast as a plain sum.

A guard around each product keeps the sum out of a register tile. Padding both factors with zeros
gives the same sum, unless a zero meets an infinity or a NaN, and then it gives NaN. So only an
element that comes out as NaN is summed again, with its guards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.ir import arith
from loopwright.ir.expr import TRUE, ZERO, Apply, Axis, Expr, Load, Op, as_int
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import reducing_axis
from loopwright.ir.visit import substitute
from loopwright.te import reductions
from loopwright.te.derivatives.inversion import Solution
from loopwright.te.derivatives.phases import by_phase
from loopwright.te.derivatives.stages import stage

_LONG = 64  # with this many terms, the extra test of each element for NaN costs little


def padded_sum(term: Expr, solution: Solution, element: Sequence[Axis], name: str) -> Expr | None:
    """Sums the product `term` over the solution's points, with zero-padded factors and no guard.

    Returns None if the sum is short or unguarded, or if padding cannot replace its guard.
    """
    free, condition = solution.free, solution.condition
    operands = term.operands if isinstance(term, Apply) and term.op is Op.MUL else ()
    factors = [x for x in operands if isinstance(x, Load)]
    is_long = math.prod(as_int(x.extent) or _LONG for x in free) >= _LONG
    if condition is TRUE or not is_long or len(factors) != 2:
        return None
    scope = Scope().over([*element, *free]).assume(arith.all_of(map(arith.in_bounds, factors)))
    if simplify(condition, scope) is not TRUE:
        return None

    axes, point, place = by_phase(term, element)
    scope = Scope().over([*axes, *free])
    moved = (Load(x.source, simplify(substitute(x, point), scope).operands) for x in factors)
    a, b = (arith.guarded([simplify(arith.in_bounds(x), scope)], x) for x in moved)
    quick = stage(axes, reductions.sum(a * b, axis=free), f"{name}.padded")(*place)

    first, *rest = free
    again = reducing_axis(first.name, arith.select(quick != quick, first.extent, ZERO))
    guards = [again < first.extent, substitute(condition, {first: again})]
    exact = arith.guarded(guards, substitute(term, {first: again}))
    total = stage(element, reductions.sum(exact, axis=[again, *rest]), f"{name}.exact")
    return arith.select(quick != quick, total(*element), quick)
