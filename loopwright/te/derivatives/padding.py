"""Makes a long sum of guarded products, as in a convolution's adjoint, as fast as a plain sum.

A guard around each product keeps the sum out of a register tile. Padding both factors with zeros
gives the same sum, unless a zero meets an infinity or a NaN, and then it gives NaN. So only an
element that comes out as NaN is summed again, with its guards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.ir import arith
from loopwright.ir.expr import TRUE, ZERO, Apply, Axis, Expr, Load, Op, as_int, index
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import reducing_axis, spatial_axis
from loopwright.ir.visit import nodes, substitute
from loopwright.te import reductions
from loopwright.te.derivatives.inversion import Solution, is_division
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

    axes, point, place = _by_phase(term, element)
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


def _by_phase(
    term: Expr, element: Sequence[Axis]
) -> tuple[list[Axis], dict[Expr, Expr], list[Expr]]:
    """Splits each axis that `term` uses as `(i + c) // s` into a quotient and a remainder axis.

    Returns the new axes, the old ones in terms of those, and the new in terms of the old.
    """
    strides: dict[Expr, tuple[int, int]] = {}
    for node in filter(is_division, nodes(term)):
        form, stride = Linear.of(node.operands[0]), as_int(node.operands[1]) or 1
        if list(form.terms.values()) == [1]:
            strides[next(iter(form.terms))] = stride, form.constant % stride
    outer, inner = list[tuple[Axis, Expr]](), list[tuple[Axis, Expr]]()
    point: dict[Expr, Expr] = {}
    for axis in element:
        if axis not in strides:
            (inner if point else outer).append((axis, axis))
            continue
        stride, shift = strides[axis]
        count = Linear.of((axis.extent + shift - 1) // stride + 1).expr()
        phase = spatial_axis(f"{axis.name}.phase", index(stride))
        step = spatial_axis(axis.name, count)
        point[axis] = step * stride + phase - shift
        outer.append((phase, (axis + shift) % stride))
        inner.append((step, (axis + shift) // stride))
    return [x for x, _ in outer + inner], point, [x for _, x in outer + inner]
