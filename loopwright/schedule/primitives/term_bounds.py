"""Bounds all the terms that a mask hides at once, by interval arithmetic that runs in the kernel.

Under an additive mask, a hidden score is `Dot[i, k] - inf`. If q and r are the largest magnitudes
in Q and in K, `Dot` is within `depth * q * r` of zero. If that is finite, every such score is -inf.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import Apply, Cast, Combiner, Expr, Load, Op, Reduce, Select, Var, as_int
from loopwright.ir.extremes import greatest, least
from loopwright.ir.linear import Linear
from loopwright.ir.reference import folded
from loopwright.ir.scope import Scope
from loopwright.ir.tensor import Compute, Tensor, reducing_axis
from loopwright.ir.visit import is_check, loads, nodes, substitute
from loopwright.schedule.primitives.bounds_check import check_bounds
from loopwright.schedule.primitives.stage import Stage

_RISING = (Op.ROUNDED, Op.EXP, Op.EXP2, Op.TANH, Op.SIGMOID, Op.MIN, Op.MAX, Op.ADD)
_FALLING = (Op.SUB, Op.NEG)  # in the last operand


class UnboundedError(Exception):
    """A part of the term has no bound that costs less than the terms do."""


class Interval(NamedTuple):
    low: Expr
    high: Expr

    @property
    def is_centred(self) -> bool:
        """Whether it is [-x, x]. Most are, and one expression then does the work of several."""
        return self.high.type.is_float and self.low is -self.high

    @property
    def magnitude(self) -> Expr:
        if self.is_centred:
            return self.high
        return _hull([folded(abs(end)) for end in self]).high


class TermBounds:
    """Bounds expressions along the axes of a stage's reduction, in terms of its other axes.

    A bound holds, and the value is no NaN, wherever all `conditions` hold.
    """

    def __init__(self, stage: Stage, node: Reduce, mask: Expr) -> None:
        self._schedule, self._op = stage.schedule, stage.op
        self._ranges = {x: (x.begin, x.extent) for x in stage.op.axis}
        self._ranges |= {x: (begin, extent) for x, begin, extent in node.ranges}
        self._long = {x for x, (_, extent) in self._ranges.items() if as_int(extent) != 1}
        self._varying, self._masked = set(node.axes), mask.variables & self._ranges.keys()
        self._known: dict[Expr, Interval] = {}
        self.conditions: list[Expr] = []
        self.peaks: list[Compute] = []  # new stages, each the largest magnitude of an operand
        self.unread: list[Tensor] = []  # the sums that were bounded by their definitions

    def of(self, value: Expr) -> Interval:
        if value not in self._known:
            low, high = bound = self._known[value] = self._bound(value)
            # Infinities of both signs could meet in the next operation, and give NaN.
            if bound.is_centred:
                self.conditions.append(high < math.inf)
            elif low is not high:
                self.conditions.append(low.equal(high) | (high - low < math.inf))
        return self._known[value]

    def _bound(self, value: Expr) -> Interval:
        if value.variables.isdisjoint(self._varying):
            if not _is_safe(Compute(self._op.name, self._op.axis, (value,))):
                raise UnboundedError
            return Interval(value, value)
        if not value.type.is_float:
            return self._integer(value)
        try:
            return self._from_operands(value)
        except UnboundedError:
            if self._masked <= value.variables and not self._is_given(value):
                raise  # to measure it would be to compute all that the mask hides
            return self._measured(value)

    def _from_operands(self, value: Expr) -> Interval:
        match value:
            case Load() if self._masked <= value.variables:
                return self._element(value)
            case Reduce() if value.combiner.is_sum:
                return self._sum(value)
            case Cast(dtype, x) if x.type is INDEX and not x.reads:
                return Interval(*(arith.cast(end, dtype) for end in self._index(x)))
            case Cast(_, x) if x.type.is_float:
                return self._monotonic(value)
            case Apply(op) if op in _RISING or op in _FALLING:
                return self._monotonic(value)
            case Apply(Op.MUL, (x, y)) if self.of(x).is_centred or self.of(y).is_centred:
                return _centred(self.of(x).magnitude * self.of(y).magnitude)
            case Apply(Op.MUL | Op.DIV as op, (x, y)):
                if op is Op.DIV:
                    self.conditions.append((self.of(y).low > 0) | (self.of(y).high < 0))
                return _hull([value.with_operands([a, b]) for a in self.of(x) for b in self.of(y)])
            case Select(_, x, y):
                return _hull([*self.of(x), *self.of(y)])
        raise UnboundedError

    def _monotonic(self, value: Expr) -> Interval:
        """Bounds an operation that is monotonic in each operand, as rounding is too."""
        ends = [self.of(x) for x in value.operands]
        if isinstance(value, Apply) and value.op in _FALLING:
            ends[-1] = Interval(*ends[-1][::-1])
        return Interval(*(value.with_operands(side) for side in zip(*ends, strict=True)))

    def _integer(self, value: Expr) -> Interval:
        """Integers wrap, so all that is known of one is that a product with 0 is 0."""
        factors = value.operands if isinstance(value, Apply) and value.op is Op.MUL else ()
        for factor in (x for x in factors if x.variables.isdisjoint(self._varying)):
            self.conditions.append(self.of(factor).low.equal(0))
            return Interval(*[arith.const(0, value.type)] * 2)
        raise UnboundedError

    def _index(self, value: Expr) -> Interval:
        axes = [x for x in self._ranges if x in self._varying]
        form = Linear.of(substitute(value, {x: x + self._ranges[x][0] for x in axes}))
        low, high = least(form, axes, Scope()), greatest(form, axes, Scope())
        if not (low and high) or any(x.extent is not self._ranges[x][1] for x in axes):
            raise UnboundedError
        return Interval(low.expr(), high.expr())

    def _is_given(self, value: Expr) -> bool:
        return isinstance(value, Load) and value.source not in self.unread

    def _element(self, load: Load) -> Interval:
        """Bounds a sum by its definition, so that its hidden part need not be computed."""
        assert isinstance(load.source, Tensor)
        op = self._schedule[load.source].op
        if not isinstance(op, Compute) or op.reduction is None or len(op.body) > 1:
            raise UnboundedError
        self.unread.append(load.source)
        return self.of(op.at(load.indices, 0))

    def _sum(self, node: Reduce) -> Interval:
        ends = (*node.begins, *node.extents)
        if any(x.reads or x.variables & {*self._ranges, *node.axes} for x in ends):
            raise UnboundedError
        if not {*self._op.axis, *self._op.reduce_axis}.isdisjoint(node.axes):
            raise UnboundedError
        self._varying.update(node.axes)
        self._ranges |= {x: (begin, extent) for x, begin, extent in node.ranges}
        count = arith.cast(abs(arith.product(node.extents)) * 2, node.type)  # 2 allows for rounding
        return _centred(self.of(node.values[0]).magnitude * count)

    def _measured(self, value: Expr) -> Interval:
        """Adds a stage that finds the largest magnitude of `value`, which is NaN if any is."""
        used = ((x, *ends) for x, ends in self._ranges.items() if x in value.variables)
        axes = {x: reducing_axis(x.name, extent, begin) for x, begin, extent in used}
        a, b = Var(value.type, "x"), Var(value.type, "y")
        largest = Combiner("max", (a,), (b,), (arith.maximum(a, b),), (arith.const(0, a.type),))
        total = Reduce.over(largest, list(axes.values()), [abs(substitute(value, axes))])
        name = next((load.source.name for load in loads(value)), self._op.name)
        if self._long <= axes.keys() or not _is_safe(peak := Compute(f"{name}.peak", (), (total,))):
            raise UnboundedError
        self.peaks.append(peak)
        return _centred(Load(peak.output(0), ()))


def _centred(magnitude: Expr) -> Interval:
    return Interval(-magnitude, magnitude)


def _hull(values: list[Expr]) -> Interval:
    distinct = list(dict.fromkeys(values))
    return Interval(reduce(arith.minimum, distinct), reduce(arith.maximum, distinct))


def _is_safe(op: Compute) -> bool:
    """Whether `op` can be evaluated everywhere, even where the reduction has no terms."""
    return not any(map(is_check, nodes(*op.body))) and not check_bounds(op).checks
