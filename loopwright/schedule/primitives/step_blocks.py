"""The rewrite behind `block_steps`, for a scan whose steps reduce over all the rows before them.

In forward substitution, step t needs `sum(L[t, k] * X[k, j] for k < t)`. Each step alone is a
vector times a matrix, which reuses nothing. But the steps of a block share the rows before it:

    for start in range(1, n, 6):
        Earlier[start : start + 6] = L[start : start + 6, :start] @ X[:start]   # a matrix product
        for t in range(start, start + 6):
            X[t] = f(Earlier[t] + L[t, start:t] @ X[start:t])                    # at most 5 terms
"""

from __future__ import annotations

from functools import reduce

from loopwright.ir import arith
from loopwright.ir.expr import Expr, Load, Reduce
from loopwright.ir.linear import Linear
from loopwright.ir.masks import range_under, unmasked
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, Scan, reducing_axis, spatial_axis
from loopwright.ir.visit import combine, loads, substitute, with_totals
from loopwright.schedule.primitives.inline import Inliner
from loopwright.schedule.primitives.scan_body import scans_of_stages
from loopwright.schedule.primitives.stage import Stage


def blocked(scan: Stage, factor: int) -> tuple[Compute, Compute] | None:
    """Returns the reduction over earlier blocks, and the update that adds its own block to that.

    Returns None unless the scan has one state, of which the update's term k reads row k.
    """
    if not isinstance(scan.op, Scan) or len(scan.tensors) > 1:
        return None
    s, now = scan.schedule, scan.op.scan_axis
    op: Compute = s[scan.op.updates[0]].op
    node, row = op.reduction, op.axis[0]
    if node is None or len(node.axes) > 1 or node.combiner.is_float_product:
        return None
    ((k, begin, extent),) = node.ranges
    if (begin + extent).reads or {*op.axis, now} & begin.variables:
        return None
    if {*op.axis[1:], now} & extent.variables:
        return None

    # The terms of a row, as they are once the scan has reached it.
    live = Scope().loop(row, now.extent, now.begin)
    inlined = Inliner(s.stages, of_scans=False)(op.name, node.values)
    terms = [simplify(substitute(term, {now: row}), live) for term in inlined]
    masks, _ = unmasked(Reduce.over(node.combiner, [k], terms))
    lasts = (range_under(mask, k)[1] for mask in masks)
    ends = [begin + extent, *(last + 1 for last in lasts if last is not None)]
    ends = [x for x in ends if x.variables.isdisjoint(op.axis[1:])]
    is_rising = all(Linear.of(x).stride(row) in (0, 1) for x in ends)
    if not is_rising or not _reads_the_past(scan, k, terms, ends):
        return None

    start = now.begin + (row - now.begin) // factor * factor
    end = reduce(arith.minimum, ends)
    cut = arith.maximum(substitute(end, {row: start}), begin)
    axes = {axis: spatial_axis(axis.name, axis.extent) for axis in op.axis}
    before = reducing_axis(k.name, substitute(cut - begin, axes), begin)
    pairs = zip(terms, node.combiner.identity, strict=True)
    early = [
        substitute(arith.guarded([now.begin <= row], term, identity), {**axes, k: before})
        for term, identity in pairs
    ]
    body = Reduce.over(node.combiner, [before], early).results
    earlier = Compute(f"{op.name}.earlier", tuple(axes.values()), body)

    within = reducing_axis(k.name, end - cut, cut)
    rest = Reduce.over(node.combiner, [within], [substitute(x, {k: within}) for x in node.values])
    totals = combine(node.combiner, [Load(x, op.axis) for x in earlier.outputs], rest.results)
    return earlier, op.mapped(lambda value: with_totals(value, totals))


def _reads_the_past(scan: Stage, k: Expr, terms: list[Expr], ends: list[Expr]) -> bool:
    """Whether the terms before a row's end read the state only before that row, in every block."""
    s, (state,) = scan.schedule, scan.op.states
    row, scans = s[scan.op.updates[0]].op.axis[0], scans_of_stages(s.stages)
    timed = [x for x in loads(*terms) if scans.get(s[x.source]) is scan]  # type: ignore[index]

    def is_past(load: Load) -> bool:
        ages = (Linear.of(row - end - (load.indices[0] - k)) for end in ends)
        is_row_k = load.source is state and not Linear.of(load.indices[0] - k).terms
        return is_row_k and any(not age.terms and age.constant >= 0 for age in ages)

    return bool(timed) and all(map(is_past, timed))
