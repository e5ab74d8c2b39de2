"""The rewrite behind `online_softmax`, which joins a maximum and the sums that depend on it.

For any shift m, `sum(exp(x[k] - m) * v[k])` is `exp(top - m) * sum(exp(x[k] - top) * v[k])`, where
`top` is the maximum of x. The maximum and such sums make one reduction, because a partial sum can
be corrected as the maximum moves:

    (top, total, weighted) + (top', total', weighted')
        = (t, total * exp(top - t) + total' * exp(top' - t), and so on),  t = max(top, top')

So each x is needed only once, and nothing has to store them all. No weight is above 1.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import NamedTuple

from loopwright.dtypes import FLOAT32, DType
from loopwright.ir import arith
from loopwright.ir.expr import (
    TRUE,
    Apply,
    Axis,
    Cast,
    Combiner,
    Expr,
    Load,
    Op,
    Reduce,
    Select,
    Var,
    are_same,
)
from loopwright.ir.masks import range_under
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, Tensor, reducing_axis, spatial_axis
from loopwright.ir.visit import loads, nodes, rewrite, rewrite_loads, substitute, with_totals
from loopwright.schedule.primitives.stage import Stage

_MOST_PARTS = 400  # of a score, with the stages that lead to it inlined
HIDDEN, LOWEST = (arith.limit(FLOAT32, upper=False, finite=x) for x in (False, True))
_ZERO, _ONE = (arith.const(n, FLOAT32) for n in (0, 1))


def _combiner() -> Combiner:
    left, right = (tuple(Var(FLOAT32, f"{name}{n}") for name in "msw") for n in "01")
    top = arith.maximum(arith.maximum(left[0], right[0]), LOWEST)  # as -inf - -inf is NaN
    a, b = (Apply(Op.EXP, (side[0] - top,)) for side in (left, right))
    sums = (x * a + y * b for x, y in zip(left[1:], right[1:], strict=True))
    return Combiner("online_softmax", left, right, (top, *sums), (HIDDEN, _ZERO, _ZERO))


ONLINE = _combiner()
"""Reduces terms (x, 1, v) to the maximum of x, the sum of the weights, and the weighted sum."""


class Online(NamedTuple):
    """The result of the rewrite."""

    op: Compute
    poison: Compute | None  # NaN for each column of v that is not finite, if a mask skips terms


def online(stage: Stage) -> Online | None:
    """Returns a stage's definition as one online reduction, or None if it has no such form."""
    op: Compute = stage.op
    node = op.reduction
    if node is None or not node.combiner.is_sum or node.type is not FLOAT32 or len(node.axes) > 1:
        return None
    (axis,), (term,) = node.axes, node.values
    ends = (*node.begins, *node.extents)
    if any(x.reads or x.variables & set(op.axis) for x in ends):
        return None
    match _bare(term):
        case Apply(Op.MUL, factors):
            for weight, value in (factors, factors[::-1]):
                power, factor = _unscaled(_expanded(stage, weight), axis, _rounded_to(op, node))
                if parts := _exponential(power, axis):
                    value = _expanded(stage, value, lambda x: _widens(stage, x))
                    score, value = (simplify(x, Scope()) for x in (parts[0], value))
                    return _Rewrite(stage, node, score).result(parts[1], value, factor)
    return None


class _Rewrite:
    def __init__(self, stage: Stage, node: Reduce, score: Expr) -> None:
        self._stage, self._node, self._score = stage, node, score
        self._sources = {stage.schedule[x.source] for x in loads(score)}  # type: ignore[index]

    def result(self, shift: Expr, value: Expr, factor: Expr) -> Online:
        op, node, mask = self._stage.op, self._node, self._mask()
        pairs = zip((self._score, _ONE, value), ONLINE.identity, strict=True)
        terms = [arith.select(mask, term, identity) for term, identity in pairs]
        joint = Reduce(ONLINE, node.axes, node.begins, node.extents, tuple(terms), 0)
        peak, self._total, weighted = joint.results
        self._top = arith.select(self._total.equal(0), HIDDEN, peak)
        poison = None if mask is TRUE else self._poison(value)
        total = weighted if poison is None else weighted + poison[1]
        total = total * Apply(Op.EXP, (self._top - self._joined(shift),))
        total = total if factor is _ONE else total * self._joined(factor)
        hole = Var(FLOAT32, "total")
        rest = (self._joined(with_totals(x, [hole])) for x in op.body)
        body = tuple(substitute(x, {hole: arith.rounded(total)}) for x in rest)
        return Online(Compute(op.name, op.axis, body), poison and poison[0])

    def _mask(self) -> Expr:
        """Returns inequalities outside which the score is -inf."""
        (axis,), score = self._node.axes, self._score
        mask: Expr = TRUE
        while isinstance(score, Select | Cast):
            if isinstance(score, Cast):
                score = score.value
                continue
            hidden = [getattr(x, "value", 0) == HIDDEN.value for x in (score.then, score.otherwise)]
            if hidden[0] == hidden[1]:
                break
            first, last = range_under(~score.condition if hidden[0] else score.condition, axis)
            mask &= (TRUE if first is None else first <= axis) & (
                TRUE if last is None else axis <= last
            )
            score = score.otherwise if hidden[0] else score.then
        return simplify(mask, Scope())

    def _poison(self, value: Expr) -> tuple[Compute, Load]:
        """Returns the sum of `0 * value`, which is what the skipped terms add, and a load of it."""
        op, ((axis, begin, extent),) = self._stage.op, self._node.ranges
        used = [x for x in op.axis if x in value.variables]
        own = {x: spatial_axis(x.name, x.extent) for x in used}
        along = reducing_axis(axis.name, extent, begin)
        term = Apply(Op.MUL, (substitute(value, own | {axis: along}), _ZERO))
        body = Reduce.over(self._node.combiner, [along], [term])
        poison = Compute(f"{op.name}.poison", tuple(own.values()), (body,))
        return poison, Load(poison.output(0), tuple(used))

    def _joined(self, root: Expr) -> Expr:
        """Replaces each statistic of the scores that `root` reads by the joint reduction's."""

        def is_downstream(load: Load) -> bool:
            upstream = self._stage.schedule[load.source].upstream()  # type: ignore[index]
            return not self._sources.isdisjoint(upstream)

        def statistic(load: Load) -> Expr:
            assert isinstance(load.source, Tensor)
            op, (axis,) = self._stage.schedule[load.source].op, self._node.axes
            if not (isinstance(op, Compute) and op.reduction is not None and is_downstream(load)):
                return load
            value = op.at(load.indices, load.source.value_index)
            node = next((x for x in nodes(value) if isinstance(x, Reduce)), self._node)
            ends, wanted = ((*x.begins, *x.extents) for x in (node, self._node))
            if node is self._node or not are_same(ends, wanted):
                return load
            term = _expanded(self._stage, substitute(node.values[0], {node.axes[0]: axis}))
            parts = _exponential(term, axis) if node.combiner.is_sum else None
            if node.combiner.plain_ops == [Op.MAX] and self._is_score(term):
                total = arith.maximum(self._top, node.combiner.identity[0])
            elif parts and self._is_score(parts[0]):
                total = self._total * Apply(Op.EXP, (self._top - self._joined(parts[1]),))
            else:
                return load
            hole = Var(FLOAT32, "total")
            return substitute(
                self._joined(with_totals(value, [hole])), {hole: arith.rounded(total)}
            )

        return rewrite_loads(_expanded(self._stage, root, is_downstream), statistic)

    def _is_score(self, term: Expr) -> bool:
        scope = Scope().over([*self._stage.op.axis, *self._node.axes])
        return simplify(term, scope) is simplify(self._score, scope)


def _unscaled(weight: Expr, axis: Axis, half: DType | None) -> tuple[Expr, Expr]:
    """Splits off a factor that `axis` does not change, such as one over a softmax's total.

    Weights that are rounded to `half` keep their precision, if the sum is rounded to that too.
    """
    match _bare(weight):
        case Cast(_, Cast(via, wide)) if via is half and wide.type is FLOAT32:
            return _unscaled(wide, axis, None)
        case Apply(Op.DIV, (power, total)) if axis not in total.variables:
            return _bare(power), _ONE / total
        case Apply(Op.MUL, (a, b)) if axis not in a.variables & b.variables:
            return (_bare(a), b) if axis in a.variables else (_bare(b), a)
    return _bare(weight), _ONE


def _rounded_to(op: Compute, node: Reduce) -> DType | None:
    """Returns the type of 16 bits that each use of a sum first converts it to."""
    uses = [x for x in nodes(*op.body) if any(_bare(y) is node for y in x.operands)]
    types = {x.type if isinstance(x, Cast) else None for x in uses if _bare(x) is not node}
    half = types.pop() if len(types) == 1 else None
    return half if half and half.is_half else None


def _exponential(weight: Expr, axis: Axis) -> tuple[Expr, Expr] | None:
    """Returns (x, m) if `weight` is `exp(x - m)`, and only x depends on `axis`."""
    match weight:
        case Apply(Op.EXP, (Apply(Op.SUB, (x, m)),)) if axis in x.variables - m.variables:
            return x, m
    return None


def _widens(stage: Stage, load: Load) -> bool:
    """Whether a load is of a stage that converts halves, which the tensor cores can take as is."""
    op = stage.schedule[load.source].op  # type: ignore[index]
    return (
        isinstance(op, Compute)
        and not load.type.is_half
        and any(x.type.is_half for x in loads(*op.body))
    )


def _bare(value: Expr) -> Expr:
    return value.operands[0] if isinstance(value, Apply) and value.op is Op.ROUNDED else value


def _expanded(stage: Stage, root: Expr, is_wanted: Callable[[Load], bool] = lambda _: True) -> Expr:
    """Inlines the elementwise stages that `root` reads, unless that would make it huge."""

    @cache
    def expand(node: Expr) -> Expr:
        if not (isinstance(node, Load) and isinstance(node.source, Tensor) and is_wanted(node)):
            return node
        op = stage.schedule[node.source].op
        is_formula = isinstance(op, Compute) and op.reduction is None
        return arith.rounded(op.at(node.indices, node.source.value_index)) if is_formula else node

    while (longer := rewrite(root, expand)) is not root:
        if next(islice(nodes(longer), _MOST_PARTS, None), None) is not None:
            break
        root = longer
    return root
