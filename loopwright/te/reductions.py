"""Reductions: `te.sum`, `te.min`, `te.max`, and `te.comm_reducer` to define others."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from loopwright import dtypes
from loopwright.dtypes import FLOAT32, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Combiner, Expr, Load, Op, Operand, Reduce, Var
from loopwright.ir.visit import combine, nodes, rewrite, substitute

Axes = Axis | Sequence[Axis]


class Reducer:
    """`reducer(expr, axis, where=None, init=None)` combines `expr` over one or more reduce axes.

    Terms count only `where` the condition holds, and `init` is one more term. If `expr` is a tuple,
    so is the result. Given several values and no axis, it combines the values: `te.max(a, b)` is
    the greater of the two.
    """

    def __init__(
        self, fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str
    ) -> None:
        self._combine, self._identity, self.name = fcombine, fidentity, name
        self._combiners: dict[tuple[object, ...], Combiner] = {}

    def __call__(
        self,
        expr: Any,
        *rest: Any,
        axis: Axes | None = None,
        where: Operand | None = None,
        init: Any = None,
    ) -> Any:
        if axis is not None or not rest or _is_axes(rest[0]):
            given = dict(zip(("axis", "where", "init"), rest, strict=False))
            return self._reduce(expr, **{"axis": axis, "where": where, "init": init, **given})
        if where is not None or init is not None:
            raise LoopwrightError(f"{self.name} takes where= and init= only with a reduce axis.")
        return functools.reduce(self._combine, rest, expr)

    def _reduce(self, expr: Any, axis: Any, where: Operand | None, init: Any) -> Any:
        axes, is_tuple = self._axes(axis), isinstance(expr, list | tuple)
        given = [arith.cast(x, x.type.stored) for x in map(arith.convert, _listed(expr))]
        combiner = self.combiner(is_tuple, *(value.type for value in given))
        # A sum of halves accumulates in float32: in float16, 2048 + 1 is 2048.
        kinds = zip(given, combiner.plain_ops, strict=True)
        wide = (FLOAT32 if op is Op.ADD and x.type.is_half else x.type for x, op in kinds)
        combiner = self.combiner(is_tuple, *wide)

        values = self._like(combiner.left, given, "expr")
        if where is not None:
            pairs = zip(values, combiner.identity, strict=True)
            values = tuple(arith.select(where, value, identity) for value, identity in pairs)
        totals: Sequence[Expr] = Reduce.over(combiner, axes, _without_shadows(values, axes)).results
        if init is not None:
            totals = combine(combiner, self._like(combiner.left, init, "init"), totals)
        results = self._like(given, totals, "fcombine")
        return results if is_tuple else results[0]

    def _axes(self, axis: object) -> tuple[Axis, ...]:
        axes = tuple(_listed(axis))
        for x in axes:
            if not (isinstance(x, Axis) and x.reduces):
                raise LoopwrightError(f"{self.name} needs axes made by te.reduce_axis, got `{x}`.")
        if len(set(axes)) < len(axes):
            raise LoopwrightError(f"{self.name} was given an axis twice: {list(axes)}.")
        ordered: list[Axis] = []  # a range that depends on another of the axes goes after it
        for x in axes:
            later = (
                n for n, y in enumerate(ordered) if x in y.begin.variables | y.extent.variables
            )
            ordered.insert(next(later, len(ordered)), x)
        return tuple(ordered)

    def combiner(self, is_tuple: bool, *types: DType) -> Combiner:
        """Returns the reducer's function and identity as IR, for values of these types."""
        if (key := (is_tuple, *types)) not in self._combiners:
            left, right = (tuple(Var(dtype, name) for dtype in types) for name in "xy")
            combined = self._combine(left, right) if is_tuple else self._combine(*left, *right)
            results = self._like(left, combined, "fcombine")
            identity = self._like(left, self._identity(*(t.name for t in types)), "fidentity")
            if any(isinstance(x, Load | Axis | Reduce) for x in nodes(*results, *identity)):
                raise LoopwrightError(
                    f"the functions of {self.name} may use their operands, numbers and te.var, but "
                    "no tensor and no axis."
                )
            self._combiners[key] = Combiner(self.name, left, right, results, identity)
        return self._combiners[key]

    def _like(self, models: Sequence[Expr], values: Any, source: str) -> tuple[Expr, ...]:
        """Converts `values` to the types of `models`. `source` names them in the error."""
        if len(listed := _listed(values)) != len(models) or not models:
            raise LoopwrightError(
                f"{self.name} reduces {len(models)} values, but {source} gives {len(listed)}."
            )
        pairs = zip(listed, models, strict=True)
        return tuple(arith.cast(arith.convert(x, model.type), model.type) for x, model in pairs)

    def __repr__(self) -> str:
        return f"<Reducer {self.name}>"


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Reducer:
    """Defines a reducer like `te.sum`. `fcombine` must be associative and commutative.

    `fcombine(x, y)` gets two values, or two tuples. `fidentity` gets the name of each dtype.
    """
    if not (callable(fcombine) and callable(fidentity) and isinstance(name, str)):
        raise LoopwrightError("te.comm_reducer takes two functions and a name.")
    return Reducer(fcombine, fidentity, name)


def min_value(dtype: object) -> Expr:
    """Returns the least value of a type. For a float, that is the least finite one."""
    return _limit(dtype, upper=False, finite=True)


def max_value(dtype: object) -> Expr:
    """Returns the greatest value of a type. For a float, that is the greatest finite one."""
    return _limit(dtype, upper=True, finite=True)


def _limit(dtype: object, upper: bool, finite: bool = False) -> Expr:
    return arith.limit(dtypes.parse(dtype), upper, finite)


def _without_shadows(values: Sequence[Expr], axes: Sequence[Axis]) -> tuple[Expr, ...]:
    """Gives new axes to any reduction inside `values` that also runs over one of `axes`."""
    fresh = {x: Axis(x.type, x.name, x.begin, x.extent, True) for x in axes}

    def rename(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or fresh.keys().isdisjoint(node.axes):
            return node
        own = {x: fresh.get(x, x) for x in node.axes}
        inner = node.with_operands([substitute(x, own) for x in node.operands])
        ranges = inner.begins, inner.extents
        return Reduce(node.combiner, tuple(own.values()), *ranges, inner.values, node.index)

    return tuple(rewrite(value, rename) for value in values)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_axes(value: object) -> bool:
    return all(isinstance(x, Axis) and x.reduces for x in _listed(value))


sum = Reducer(operator.add, lambda dtype: 0, "sum")
"""`te.sum(expr, axis, where=None, init=None)` adds `expr` up over one or more reduce axes.

Terms count only `where` the condition holds, and `init` is one more term. Halves are added in
float32, and rounded once.
"""

min = Reducer(arith.minimum, functools.partial(_limit, upper=True), "min")
"""Returns the least term, or NaN if any is NaN. Call it like `te.sum`, or as `te.min(a, b)`."""

max = Reducer(arith.maximum, functools.partial(_limit, upper=False), "max")
"""Returns the greatest term, or NaN if any is NaN. Call it like `te.sum`, or as `te.max(a, b)`."""
