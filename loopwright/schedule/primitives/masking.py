"""The rewrite behind `skip_masked`, which gives a reduction a mask that lowering can use.

Causal attention hides scores with `select(k <= i, s, -inf)`, several stages before it adds up
`p[i, k] * V[k, d]`. Where the mask hides it, that term is `exp(-inf - top[i]) * V[k, d]`. This is
nearly always zero, but not if the row is all hidden or V holds a NaN. So the reduction becomes

    seen[i, d] = sum(p[i, k] * V[k, d] for k in range(n) if k <= i)
    out[i, d] = seen[i, d] + sum(hidden term for k in range(0 if they are zero else n) if k > i)

The test is cheap, and the answer is that of the definition for every input.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from loopwright.ir import arith
from loopwright.ir.expr import (
    TRUE,
    ZERO,
    Apply,
    Axis,
    Cast,
    Const,
    Expr,
    Load,
    Op,
    Reduce,
    Select,
    as_int,
)
from loopwright.ir.extremes import greatest, least
from loopwright.ir.linear import Linear
from loopwright.ir.masks import range_under, unmasked
from loopwright.ir.reference import folded
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, Tensor, reducing_axis, spatial_axis
from loopwright.ir.visit import (
    combine,
    is_check,
    loads,
    nodes,
    rewrite,
    rewrite_loads,
    substitute,
    unconditional,
    with_totals,
)
from loopwright.schedule.primitives.bounds_check import check_bounds
from loopwright.schedule.primitives.stage import Stage

_MOST_STAGES = 8  # in a row, between a mask and the reduction
_HUGE = 1e4  # a fill beyond this is meant to lose to every real term
_MOST_PARTS = 400  # of a term, with those stages inlined


class Skipping(NamedTuple):
    """The result of the rewrite."""

    seen: Compute  # the reduction, under its mask
    rest: Compute | None  # reads `seen`, and adds the hidden terms; None if they never count
    checks: Sequence[Compute] = ()  # each is 0 if an operand is all finite, and else NaN
    is_likely: bool = True  # whether the hidden terms count for nothing, on ordinary values


def skipping(stage: Stage) -> Skipping | None:
    """Returns the stages that replace a reduction, or None if it has no terms to skip."""
    op: Compute = stage.op
    if (node := op.reduction) is None or any(x.reads for x in (*node.begins, *node.extents)):
        return None
    if any(x.variables & {*op.axis, *node.axes} for x in (*node.begins, *node.extents)):
        boxed = _boxed(node, op.axis)
        return None if boxed is None else Skipping(_with_reduction(op, boxed), None)
    if node.combiner.plain_ops not in ([Op.ADD], [Op.MAX], [Op.MIN]):
        return None
    found = (_apart(stage, node, *choice) for choice in _masks(stage, node))
    return next(filter(None, found), None)


def _boxed(node: Reduce, axes: Sequence[Axis]) -> Reduce | None:
    """Turns ranges such as [0, i + 1) into ranges that are the same for all i, and a mask."""
    scope, masks, new = Scope(), [], dict[Axis, Axis]()
    for axis, begin, extent in node.ranges:
        low = least(Linear.of(begin), axes, scope)
        high = greatest(Linear.of(begin + extent), axes, scope)
        if not (low and high) or (begin + extent).variables & set(node.axes):
            return None
        first, end = (simplify(x.expr(), scope) for x in (low, high))
        new[axis] = reducing_axis(axis.name, simplify(arith.maximum(end - first, 0), scope), first)
        masks += [begin <= new[axis], new[axis] < begin + extent]
    mask = simplify(arith.all_of(masks), scope.over(axes))
    pairs = zip(node.values, node.combiner.identity, strict=True)
    terms = [arith.select(mask, substitute(term, new), identity) for term, identity in pairs]
    return Reduce.over(node.combiner, list(new.values()), terms)


def _masks(stage: Stage, node: Reduce) -> Iterator[tuple[Expr, Expr]]:
    """Yields each condition that may be a mask, with what the term is where that fails."""
    known, (term,) = unmasked(node)
    for _ in range(_MOST_STAGES):
        term = rewrite_loads(term, lambda load: _expanded(stage, load, node.axes))
        if next(islice(nodes(term), _MOST_PARTS, None), None) is not None:
            return
    for condition in known:
        term = _assuming(term, condition)
    for condition, mask in _conditions(term, node):
        hidden, seen = _assuming(term, ~condition), _assuming(term, condition)
        for inner, more in _conditions(seen, node):  # such as the two ends of a window, one by one
            mask &= more if _assuming(seen, ~inner) is hidden else TRUE
        yield mask, hidden


def _expanded(stage: Stage, load: Load, axes: Sequence[Axis]) -> Expr:
    """Returns the definition of an element that differs from term to term, if it is a formula."""
    assert isinstance(load.source, Tensor)
    op = stage.schedule[load.source].op
    if not isinstance(op, Compute) or op.reduction is not None or load.variables.isdisjoint(axes):
        return load
    return arith.rounded(op.at(load.indices, load.source.value_index))


def _conditions(term: Expr, node: Reduce) -> Iterator[tuple[Expr, Expr]]:
    """Yields the selects' conditions and their opposites, each with the mask that it implies.

    Only a mask that ties a reduce axis to an output is of use.
    """
    for select in (x for x in unconditional(term) if isinstance(x, Select)):
        for condition in (select.condition, ~select.condition):
            mask: Expr = TRUE
            for axis in node.axes:
                first, last = range_under(condition, axis)
                mask &= TRUE if first is None else first <= axis
                mask &= TRUE if last is None else axis <= last
            mask = simplify(mask, Scope())
            if any(isinstance(var, Axis) for var in mask.variables.difference(node.axes)):
                yield condition, mask


def _assuming(term: Expr, condition: Expr) -> Expr:
    def decide(node: Expr) -> Expr:
        if isinstance(node, Select) and node.condition is condition:
            return node.then
        return node.otherwise if isinstance(node, Select) and ~node.condition is condition else node

    return rewrite(term, decide)


def _apart(stage: Stage, node: Reduce, mask: Expr, hidden: Expr) -> Skipping | None:
    """Splits a reduction at `mask`. Returns None unless `hidden` is cheap to rule out."""
    op: Compute = stage.op
    (identity,), (term,), (known, _) = node.combiner.identity, node.values, unmasked(node)
    masked = node.with_operands([*node.begins, *node.extents, arith.select(mask, term, identity)])
    if folded(hidden) is identity:
        return Skipping(_with_reduction(op, masked), None)

    axes = {axis: spatial_axis(axis.name, axis.extent) for axis in op.axis}
    seen = Compute(f"{stage.name}.seen", tuple(axes.values()), (substitute(masked, axes),))
    total, checks = Load(seen.output(0), op.axis), list[Compute]()
    if node.combiner.is_sum:
        is_needless = _is_zero(hidden, op, node, checks)
    elif hidden.variables.isdisjoint(node.axes) and _is_safe(hidden, op):
        is_needless = combine(node.combiner, [total], [hidden])[0].equal(total)
    else:
        return None
    if is_needless is None:
        return None
    rare = {x: reducing_axis(x.name, extent, begin) for x, begin, extent in node.ranges}
    first, begin, extent = node.ranges[0]
    rare[first] = reducing_axis(first.name, arith.select(is_needless, ZERO, extent), begin)
    rest = substitute(arith.guarded([*known, ~mask], hidden, identity), rare)
    totals = combine(
        node.combiner, [total], [Reduce.over(node.combiner, list(rare.values()), [rest])]
    )
    is_likely = _vanishes(hidden, node.combiner.identity[0])
    return Skipping(seen, op.mapped(lambda value: with_totals(value, totals)), checks, is_likely)


def _vanishes(hidden: Expr, identity: Expr) -> bool:
    """Guesses whether hidden terms will not count, by trying them with 1 for every load."""
    trial = rewrite_loads(hidden, lambda load: arith.const(1, load.type))
    trial = folded(substitute(trial, {var: arith.const(1, var.type) for var in trial.variables}))
    if not isinstance(trial, Const) or not isinstance(identity, Const):
        return False
    is_far_off = abs(trial.value) >= _HUGE and trial.value * identity.value > 0  # -1e9, for a max
    return trial.value == identity.value or is_far_off


def _is_zero(term: Expr, op: Compute, node: Reduce, checks: list[Compute]) -> Expr | None:
    """Returns a test, free of the reduce axes, that holds only if `term` is zero all along them."""
    if term.variables.isdisjoint(node.axes):
        return folded(term.equal(0)) if _is_safe(term, op) else None
    match term:
        case Apply(Op.ROUNDED | Op.NEG, (x,)) | Cast(_, x):
            return _is_zero(x, op, node, checks)
        case Apply(Op.DIV, (x, y)) if y.variables.isdisjoint(node.axes) and _is_safe(y, op):
            is_zero = _is_zero(x, op, node, checks)
            return None if is_zero is None else is_zero & (abs(y) > 0)
        case Apply(Op.MUL, factors):
            # The hidden factor is the one that the mask has cut off from most axes.
            x, y = sorted(factors, key=lambda x: not x.variables.isdisjoint(node.axes))
            if (is_zero := _is_zero(x, op, node, checks)) is not None:
                is_finite = _is_finite(y, op, node, checks)
                return None if is_finite is None else is_zero & is_finite
    return None


def _is_finite(factor: Expr, op: Compute, node: Reduce, checks: list[Compute]) -> Expr | None:
    """Returns a test that `factor` is finite everywhere, and adds the stage that makes it."""
    if not factor.type.is_float:
        return TRUE
    if factor.variables.isdisjoint(node.axes):
        return abs(factor) < math.inf if _is_safe(factor, op) else None
    ranges = [*((x, x.begin, x.extent) for x in op.axis), *node.ranges]
    axes = {x: reducing_axis(x.name, n, begin) for x, begin, n in ranges if x in factor.variables}
    if all(x in axes or as_int(n) == 1 for x, _, n in ranges):
        return None  # it would cost as much as the terms do
    value = arith.cast(substitute(factor, axes), node.type)
    name = next((load.source.name for load in loads(factor)), op.name)
    total = Reduce.over(node.combiner, list(axes.values()), [value - value])
    check = Compute(f"{name}.finite", (), (total,))
    if check_bounds(check).checks or any(map(is_check, nodes(value))):
        return None
    checks.append(check)
    return Load(check.output(0), ()).equal(0)


def _is_safe(value: Expr, op: Compute) -> bool:
    """Whether `value` can be evaluated for each output, even for one that has no terms."""
    is_checked = any(map(is_check, nodes(value)))
    return not is_checked and not check_bounds(Compute(op.name, op.axis, (value,))).checks


def _with_reduction(op: Compute, node: Reduce) -> Compute:
    return op.mapped(lambda value: with_totals(value, node.results))
