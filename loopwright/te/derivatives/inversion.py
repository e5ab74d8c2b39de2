"""Solves the indices of a load, to find the points of a stage that read a given element.

`X[y * 2 + r]`, with r under 3, reads element p where r = p % 2 + 2 * k and y = p // 2 - k. So the
adjoint of X is a sum over k under 2, which costs about what the stage did.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import TRUE, ZERO, Axis, Expr, Load, Op, as_int, index
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.visit import is_division, nodes, rewrite, substitute

_ASSUMED_SIZE = 1000  # of a symbolic extent
_MAX_WASTE = 16  # a gather may do this many times the work of a scatter, and still be faster


class Solution(NamedTuple):
    """The iterations of a stage that read one given element of a tensor.

    Each value of the `free` axes at which `condition` holds gives one such iteration. `point` maps
    the stage's axes to their values in it.
    """

    point: dict[Expr, Expr]
    free: Sequence[Axis]
    condition: Expr
    scope: Scope  # the facts that hold at those points


def solve(load: Load, axes: Sequence[Axis], element: Sequence[Axis]) -> Solution | None:
    """Finds the values of `axes` at which `load` reads `element`, or None if a scatter is cheaper.

    `axes` must run from 0, and be marked as reducing.
    """
    if any(x.reads for x in load.indices):
        return None
    system = _System(axes)
    for left, right in _equations(load, element, Scope().over(axes)):
        system.add(left, right)
    solution = system.solved(element)
    work = volume([*element, *solution.free])
    return solution if work <= _MAX_WASTE * (volume(axes) + volume(element)) else None


def _equations(load: Load, element: Sequence[Axis], scope: Scope) -> list[tuple[Expr, Expr]]:
    """Returns the equations `index == element`.

    The divided indices of a reshape become one equation on the flat offset, where they cancel.
    """
    pairs = [(simplify(i, scope), x) for i, x in zip(load.indices, element, strict=True)]
    divided = [d for d, (i, _) in enumerate(pairs) if any(map(is_division, nodes(i)))]
    if len(divided) < 2:
        return list(pairs)
    first, end = divided[0], divided[-1] + 1
    extents = [x.extent for x in element[first:end]]
    flat = simplify(arith.ravel((i for i, _ in pairs[first:end]), extents), scope)
    if not all(isinstance(atom, Axis) for atom in Linear.of(flat).terms):
        return list(pairs)
    return [*pairs[:first], (flat, arith.ravel(element[first:end], extents)), *pairs[end:]]


class _System:
    """Solves index equations `left == right`, eliminating one unknown axis with each."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes, self._unknowns = axes, list(axes)
        self._point: dict[Expr, Expr] = {x: ZERO for x in axes if as_int(x.extent) == 1}
        self._conditions: list[Expr] = []
        self._parts: dict[tuple[Expr, ...], tuple[Expr, Expr]] = {}

    def add(self, left: Expr, right: Expr) -> None:
        pending: list[tuple[Expr, Expr]] = []
        linear = rewrite(left, lambda x: self._without_division(x, pending))
        for pair in ((linear, right), *reversed(pending)):
            self._solve(Linear.of(substitute(pair[0] - pair[1], self._point)))

    def solved(self, element: Sequence[Axis]) -> Solution:
        free = [x for x in self._unknowns if x not in self._point]
        scope = Scope().over([*element, *free])
        ranges = [c for x in self._unknowns if x in self._point for c in (x >= 0, x < x.extent)]
        conditions = []
        for condition in (*self._conditions, *ranges):
            if (simple := simplify(substitute(condition, self._point), scope)) is not TRUE:
                conditions.append(simple)
        scope = scope.assume(condition := arith.all_of(conditions))
        point: dict[Expr, Expr] = {x: simplify(self._point.get(x, x), scope) for x in self._axes}
        return Solution(point, free, condition, scope)

    def _without_division(self, node: Expr, pending: list[tuple[Expr, Expr]]) -> Expr:
        """Replaces `e // c` and `e % c` by new unknowns q and r, with `e == q * c + r`."""
        if not is_division(node) or not (node.variables & set(self._unknowns)):
            return node
        if node.operands not in self._parts:
            dividend, divisor = node.operands[0], as_int(node.operands[1]) or 1
            low, high = Scope().over(self._unknowns).bounds(Linear.of(dividend))
            if low == -math.inf:
                return node
            first = int(low) // divisor
            most = substitute(dividend, {x: x.extent - 1 for x in self._unknowns})
            is_rising = all(
                c > 0 and isinstance(x, Axis) for x, c in Linear.of(dividend).terms.items()
            )
            if high == math.inf and not is_rising:
                return node
            last = most // divisor if high == math.inf else index(int(high) // divisor)
            q, r = self._unknown(last - first + 1) + first, self._unknown(index(divisor))
            self._parts[node.operands] = q, r
            pending.append((dividend, q * divisor + r))
        return self._parts[node.operands][node.op is Op.MOD]  # type: ignore[attr-defined]

    def _unknown(self, extent: Expr) -> Expr:
        if as_int(extent := simplify(extent, Scope())) == 1:
            return ZERO
        self._unknowns.append(Axis(INDEX, "k", ZERO, extent, True))
        return self._unknowns[-1]

    def _solve(self, form: Linear, fixed: frozenset[Expr] = frozenset()) -> None:
        """Solves `form == 0` for the unknown whose term has the widest range."""
        open_ones = [x for x in self._unknowns if x not in self._point and x not in fixed]
        steps = {x: c for x in open_ones if (c := form.stride(x))}
        if not steps:
            self._conditions.append(form.expr().equal(0))
            return
        pivot = max(steps, key=lambda x: (abs(steps[x]) * _size(x), -abs(steps[x])))
        if (step := steps.pop(pivot)) < 0:
            form, step, steps = -form, -step, {x: -c for x, c in steps.items()}
        others = Linear(dict(steps.items()))
        known = (others - form.without(pivot)).expr()  # so that step * pivot + others == known
        low, high = Scope().over(list(steps)).bounds(others)
        count = (high - low) // step + 1 if high - low < math.inf else math.inf
        if step == 1 or not steps or count >= volume(list(steps)):
            rest = known - others.expr()
            self._conditions += [(rest % step).equal(0)] * (step > 1)
            self._set(pivot, rest // step if step > 1 else rest)
            return
        # The others can only take the values that leave a multiple of the step.
        shifted, k = known - int(low), self._unknown(index(int(count)))
        self._set(pivot, shifted // step - k)
        self._solve(others - Linear.of(shifted % step + k * step + int(low)), fixed | {k})

    def _set(self, unknown: Axis, value: Expr) -> None:
        self._point = {x: substitute(y, {unknown: value}) for x, y in self._point.items()}
        self._point[unknown] = value


def _size(axis: Axis) -> int:
    return _ASSUMED_SIZE if (size := as_int(axis.extent)) is None else size


def volume(axes: Sequence[Axis]) -> int:
    """Returns the number of points, with a guess for each symbolic extent."""
    return math.prod(map(_size, axes))
