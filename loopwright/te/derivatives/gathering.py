"""Writes the adjoint of a load as a sum over the iterations that read each element."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Load
from loopwright.ir.simplify import simplify
from loopwright.ir.visit import substitute
from loopwright.te import reductions
from loopwright.te.derivatives.elementary import Path
from loopwright.te.derivatives.inversion import solve
from loopwright.te.derivatives.padding import padded_sum
from loopwright.te.derivatives.phases import phased_sum
from loopwright.te.derivatives.presumming import presummed


def gathered(
    load: Load, axes: Sequence[Axis], path: Path, value: Expr, element: Sequence[Axis], name: str
) -> Expr | None:
    """Sums `value` over the `axes` at which `path` holds and `load` reads `element`.

    Returns None if a scatter would be cheaper. Any new stages are named after `name`.
    """
    if not (solution := solve(load, axes, element)):
        return None
    parts = presummed(load, axes, path, value, solution, name)
    shorter = parts and solve(load, parts.axes, element)
    if parts and shorter:
        solution, value = shorter, parts.value
    term = simplify(substitute(arith.guarded(path, value), solution.point), solution.scope)
    if shorter and solution.free and isinstance(term, Load):
        return phased_sum(term, solution, element, name)
    if (whole := padded_sum(term, solution, element, name)) is not None:
        return whole
    whole = arith.guarded((solution.condition,), term)
    return reductions.sum(whole, axis=solution.free) if solution.free else whole
