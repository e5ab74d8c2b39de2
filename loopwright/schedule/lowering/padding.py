"""Removes the guards from a loop over a packed tile in shared memory, as an intrinsic requires.

`pack` pads the last tile with zeros, and 0 * 0 adds nothing to a sum. So that loop can run to its
end without a test.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from loopwright.ir import arith
from loopwright.ir.expr import Expr, Load, Reduce, Source
from loopwright.ir.reference import folded
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import proves, simplify
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import loads, rewrite_loads, substitute
from loopwright.schedule.lowering.domain import Domain
from loopwright.schedule.primitives.rewrites import derived_axes, root_ranges
from loopwright.schedule.primitives.stage import Stage


def indexed_by_loops(body: Sequence[Expr], stage: Stage, domain: Domain) -> list[Expr]:
    """Replaces a packed load's indices, such as `i // 8, i % 8`, by the loops that they equal.

    The simplifier cannot always prove that. The stage must be computed whole, so that its loops are
    as long as `pack` assumed.
    """
    ranges = root_ranges(stage.op)
    if any(n.reads or n.variables & ranges.keys() for _, n in ranges.values()):
        return list(body)
    _, values = derived_axes(stage)
    known = {x: domain.values[axis] for axis, x in values.items() if x.operands}

    def direct(load: Load) -> Load:
        return Load(load.source, tuple(known.get(index, index) for index in load.indices))

    return [rewrite_loads(value, direct) for value in body]


def without_redundant_guards(
    domain: Domain, reduce: Reduce, tiles: Mapping[Source, Compute], scope: Scope
) -> Domain:
    """Drops each guard that only skips terms which padding already makes the identity.

    `tiles` has the definitions of the operands that may be padded.
    """
    terms = [substitute(value, domain.point) for value in reduce.values]
    if not all(load.source in tiles for load in loads(*terms)):
        return domain
    scope = scope.over(domain.loops)
    scope = scope.assume(simplify(domain.facts, scope))
    terms = [simplify(term, scope) for term in terms]
    reducing = {loop.var for loop in domain.loops if loop.axis.reduces}
    bounds = (test for x in loads(*terms) for test in arith.conjuncts(arith.in_bounds(x)))
    if not all(proves(scope, test) for test in bounds if test.variables & reducing):
        return domain

    inlined = (rewrite_loads(term, lambda x: tiles[x.source].at(x.indices)) for term in terms)
    expanded = [simplify(term, scope) for term in inlined]

    def is_redundant(guard: Expr) -> bool:
        if guard.reads or guard.variables.isdisjoint(reducing):
            return False
        outside = scope.assume(simplify(~guard, scope))
        pairs = zip(expanded, reduce.combiner.identity, strict=True)
        return all(folded(simplify(term, outside)) is identity for term, identity in pairs)

    return replace(domain, guards=[guard for guard in domain.guards if not is_redundant(guard)])
