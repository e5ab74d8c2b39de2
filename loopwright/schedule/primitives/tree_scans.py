"""The rewrite behind `tree_scan`, which turns a prefix scan into stages that have no order.

The terms form groups, the groups form larger ones, and so on. With groups of 4 and then of 32:

    totals0[g] = sum(x[4 * g + j] for j in range(4))
    totals1[g] = sum(x[128 * g + j] for j in range(128))
    before1[g] = start + sum(totals1[j] for j in range(g))
    before0[g] = before1[g // 32] + sum(totals0[g // 32 * 32 + j] for j in range(g % 32))
    running[t] = before0[t // 4] + sum(x[t // 4 * 4 + j] for j in range(t % 4 + 1))

The totals of the whole block come straight from the terms. So a GPU's block can work out the lower
levels for itself, once an earlier kernel has stored the totals of all blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf, prod
from typing import NamedTuple

from loopwright.ir import arith
from loopwright.ir.expr import ONE, ZERO, Axis, Combiner, Expr, Load, Op, Reduce, Var, as_int, index
from loopwright.ir.prefix import is_prefix_scan, step_parts
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, axes_over, reducing_axis
from loopwright.ir.visit import substitute
from loopwright.schedule.primitives.stage import Stage

_MOST_BLOCKS = 4096  # that each add up all those before them; more than that form groups too

Element = Callable[[Sequence[Expr], Expr], Expr]
"""Gives the element of a sequence in a column, at a position."""


class Tree(NamedTuple):
    """The result of the rewrite. The new stages have the steps as their last dimension."""

    stages: Sequence[Compute]  # producers first; the last has the running totals
    scan: Compute


def tree_of(stage: Stage, factors: Sequence[int]) -> Tree | None:
    """Returns the stages that replace a prefix scan, or None if the stage is not one."""
    origin = stage.tensors[0].op
    if not (is_prefix_scan(origin) and is_prefix_scan(stage.op)):
        return None
    scan, (tensor,) = stage.op, stage.tensors
    update, now, (start,) = stage.schedule[scan.updates[0]].op, scan.scan_axis, scan.starts
    if now.begin is not ONE or update.reduction is not None:
        return None
    (step,) = axes_over([now.extent])
    row, *columns = update.axis
    value = substitute(update.body[0], {row: step + 1, now: step + 1})
    scope = Scope.of_shapes([tensor]).over([*columns, step])
    if not (parts := step_parts(simplify(value, scope), scan.states[0], step + 1)):
        return None

    def term(column: Sequence[Expr], position: Expr) -> Expr:
        return substitute(
            arith.rounded(parts[1]), dict(zip((*columns, step), (*column, position), strict=True))
        )

    def first(column: Sequence[Expr]) -> Expr:
        return arith.rounded(start.at([ZERO, *column]))

    builder = _Builder(stage.name, parts[0], tensor.extents[1:], first)
    running = builder.running(term, simplify(arith.maximum(now.extent, 0), scope), factors)
    time, *others = axes = axes_over(tensor.extents)
    body = arith.select(time < 1, first(others), Load(running.output(0), (*others, time - 1)))
    return Tree(builder.stages, Compute(stage.name, axes, (body,)))


class _Builder:
    def __init__(
        self, name: str, op: Op, columns: Sequence[Expr], first: Callable[[Sequence[Expr]], Expr]
    ) -> None:
        self._name, self._columns, self._first = name, columns, first
        dtype = first([ZERO] * len(columns)).type
        self._combine, self._identity = partial(arith.binary, op), arith.identity(op, dtype)
        x, y = Var(dtype, "x"), Var(dtype, "y")
        self._combiner = Combiner(
            op.name.lower(), (x,), (y,), (self._combine(x, y),), (self._identity,)
        )
        self.stages: list[Compute] = []

    def running(self, term: Element, length: Expr, factors: Sequence[int]) -> Compute:
        levels = [self._totals(term, length, factors[0])]
        for factor in factors[1:-1]:
            levels.append(self._totals(*levels[-1], factor))
        sizes, count = list(factors[1:]), arith.ceildiv(length, prod(factors))
        if count is not ONE:
            levels.append(self._totals(term, length, prod(factors)))
            sizes.append(0)
        if (as_int(count) or inf) > _MOST_BLOCKS:
            levels.append(self._totals(*levels[-1], _MOST_BLOCKS))
            sizes[-1:] = [_MOST_BLOCKS, 0]
        before: Element = lambda column, _: self._first(column)  # noqa: E731
        for (totals, count), size in reversed(list(zip(levels, sizes, strict=True))):
            before = self._before(totals, count, size, before)

        def element(column: Sequence[Expr], position: Expr) -> Expr:
            group, place = position // factors[0], position % factors[0]
            own = (
                arith.select(place >= n, term(column, group * factors[0] + n), self._identity)
                for n in range(factors[0])
            )
            return self._combine(before(column, group), reduce(self._combine, own))

        self._stage("running", length, element)
        return self.stages[-1]

    def _totals(self, term: Element, length: Expr, size: int) -> tuple[Element, Expr]:
        """Returns the total of each `size` terms, and the number of those."""

        def total(column: Sequence[Expr], group: Expr) -> Expr:
            n = reducing_axis("n", index(size))
            position = group * size + n
            return self._reduced(n, position < length, term(column, position))

        count = arith.ceildiv(length, size)
        return self._stage("totals", count, total), count

    def _before(self, totals: Element, count: Expr, size: int, outer: Element) -> Element:
        """Returns the total before each of `totals`, given that before each `size` of them.

        A size of 0 stands for all of them.
        """

        def total(column: Sequence[Expr], position: Expr) -> Expr:
            n, group = reducing_axis("n", index(size) if size else count), position // (size or 1)
            own = group * size + n
            earlier = self._reduced(n, own < position, totals(column, own))
            return self._combine(outer(column, group), earlier)

        return self._stage("before", count, total)

    def _reduced(self, axis: Axis, counts: Expr, term: Expr) -> Expr:
        return Reduce.over(self._combiner, [axis], [arith.select(counts, term, self._identity)])

    def _stage(self, role: str, count: Expr, element: Element) -> Element:
        *column, position = axes = axes_over([*self._columns, count])
        body = simplify(element(column, position), Scope().over(axes))
        self.stages.append(op := Compute(f"{self._name}.{role}", axes, (body,)))
        return lambda column, position: Load(op.output(0), (*column, position))
