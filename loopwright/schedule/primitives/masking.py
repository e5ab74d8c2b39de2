"""The rewrite behind `skip_masked`, which gives a reduction a mask that lowering can use.

Causal attention hides scores with `select(k <= i, s, -inf)`, several stages before it adds up
`p[i, k] * V[k, d]`. Where the mask hides it, that term is `exp(-inf - top[i]) * V[k, d]`. This is
nearly always zero, but not if the row is all hidden or V holds a NaN. So the reduction becomes

    seen[i, d] = sum(p[i, k] * V[k, d] for k in range(n) if k <= i)
    out[i, d] = seen[i, d] + sum(hidden term for k in range(0 if they are zero else n) if k > i)

The test is cheap (see `term_bounds`), and the answer is that of the definition for every input. An
additive mask leaves the score in a hidden term. The second sum then computes its own scores.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from loopwright.ir import arith
from loopwright.ir.expr import (
    TRUE,
    ZERO,
    Axis,
    Const,
    Expr,
    Load,
    Op,
    Reduce,
    Select,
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
    loads,
    nodes,
    redirect,
    rewrite,
    rewrite_loads,
    substitute,
    unconditional,
    with_totals,
)
from loopwright.schedule.primitives.stage import Stage
from loopwright.schedule.primitives.term_bounds import TermBounds, UnboundedError

_MOST_STAGES = 8  # in a row, between a mask and the reduction
_HUGE = 1e4  # a fill beyond this is meant to lose to every real term
_LOOSE = 1e7  # what the bound on a sum may come to, on ordinary values
_MOST_PARTS = 400  # of a term, with those stages inlined


class Skipping(NamedTuple):
    """The result of the rewrite."""

    seen: Compute  # the reduction, under its mask
    rest: Compute | None  # reads `seen`, and adds the hidden terms; None if they never count
    peaks: Sequence[Compute] = ()  # the largest magnitudes of operands, for the test
    copies: Sequence[Compute] = ()  # of earlier stages, for `rest` to compute term by term
    is_likely: bool = True  # whether the hidden terms count for nothing, on ordinary values


def skipping(stage: Stage, along: Sequence[Axis] = ()) -> Skipping | None:
    """Returns the stages that replace a reduction, or None if it has no terms to skip.

    Given the reduce axes to skip `along`, it passes over masks that limit only other ones.
    """
    op: Compute = stage.op
    if (node := op.reduction) is None or any(x.reads for x in (*node.begins, *node.extents)):
        return None
    if any(x.variables & {*op.axis, *node.axes} for x in (*node.begins, *node.extents)):
        boxed = _boxed(node, op.axis)
        return None if boxed is None else Skipping(_with_reduction(op, boxed), None)
    if node.combiner.plain_ops not in ([Op.ADD], [Op.MAX], [Op.MIN]):
        return None
    masks = (x for x in _masks(stage, node) if x[0].variables.intersection(along or node.axes))
    found = (_apart(stage, node, *choice) for choice in masks)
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

    seen = _renamed(Compute(op.name, op.axis, (masked,)), "seen")
    total, bounds = Load(seen.output(0), op.axis), TermBounds(stage, node, mask)
    try:
        ends = bounds.of(hidden)
    except UnboundedError:
        return None
    if node.combiner.is_sum:
        tests = [ends.magnitude.equal(0)]
    else:
        tests = [combine(node.combiner, [total], [end])[0].equal(total) for end in ends]
    is_needless = arith.all_of(map(folded, dict.fromkeys([*bounds.conditions, *tests])))
    if is_needless is TRUE:
        return Skipping(_with_reduction(op, masked), None)

    read = {load.source for load in loads(hidden)}
    copies = {x: _renamed(stage.schedule[x].op, "hidden") for x in bounds.unread if x in read}
    rare = {x: reducing_axis(x.name, extent, begin) for x, begin, extent in node.ranges}
    first, begin, extent = node.ranges[0]
    rare[first] = reducing_axis(first.name, arith.select(is_needless, ZERO, extent), begin)
    term = rewrite_loads(hidden, redirect({x: copy.output(0) for x, copy in copies.items()}))
    term = substitute(arith.guarded([*known, ~mask], term, identity), rare)
    totals = combine(
        node.combiner, [total], [Reduce.over(node.combiner, list(rare.values()), [term])]
    )
    rest = op.mapped(lambda value: with_totals(value, totals))
    is_likely = _vanishes(hidden, identity, bounds.unread)
    return Skipping(seen, rest, bounds.peaks, list(copies.values()), is_likely)


def _renamed(op: Compute, role: str) -> Compute:
    """Returns a copy of `op` with axes of its own."""
    axes = {axis: spatial_axis(axis.name, axis.extent) for axis in op.axis}
    body = tuple(substitute(value, axes) for value in op.body)
    return Compute(f"{op.name}.{role}", tuple(axes.values()), body)


def _vanishes(hidden: Expr, identity: Expr, unread: Sequence[Tensor]) -> bool:
    """Guesses whether the test will rule the hidden terms out, by trying 1 for most loads."""
    trial = rewrite_loads(
        hidden, lambda x: arith.const(_LOOSE if x.source in unread else 1, x.type)
    )
    trial = folded(substitute(trial, {var: arith.const(1, var.type) for var in trial.variables}))
    if not isinstance(trial, Const) or not isinstance(identity, Const):
        return False
    is_far_off = abs(trial.value) >= _HUGE and trial.value * identity.value > 0  # -1e9, for a max
    return trial.value == identity.value or is_far_off


def _with_reduction(op: Compute, node: Reduce) -> Compute:
    return op.mapped(lambda value: with_totals(value, node.results))
