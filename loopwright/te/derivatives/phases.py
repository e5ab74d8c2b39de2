"""Computes the adjoint of a strided load phase by phase, so that its own loads are contiguous.

With stride 2, element i reads `i // 2` of the taps `i % 2`. The even elements are one phase, and
the odd ones the other.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Load, as_int, index
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import spatial_axis
from loopwright.ir.visit import is_division, nodes, substitute
from loopwright.te import reductions
from loopwright.te.derivatives.inversion import Solution
from loopwright.te.derivatives.stages import stage


def phased_sum(term: Load, solution: Solution, element: Sequence[Axis], name: str) -> Expr:
    """Sums the load `term` over the solution's points."""
    axes, point, place = by_phase(term, element)
    scope = Scope().over([*axes, *solution.free])
    load = Load(term.source, tuple(simplify(substitute(x, point), scope) for x in term.indices))
    guards = (
        simplify(x, scope) for x in (substitute(solution.condition, point), arith.in_bounds(load))
    )
    total = reductions.sum(arith.guarded(list(guards), load), axis=solution.free)
    return stage(axes, total, f"{name}.phases")(*place)


def by_phase(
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
