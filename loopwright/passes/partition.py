"""Gets guards out of the loops where the time goes. Tails, padding and clamps are treated alike.

A guard is *steady* in the iterations of a loop where it has its usual outcome throughout the loops
inside. From the outside in, each loop is

- trimmed, to the iterations in which its body does anything;
- peeled, into a steady part and edges: always if it is innermost, and otherwise only where the
  bounds are constants, which gives edges that know their exact size;
- versioned, if it is innermost, on the guards that it does not change: `if steady: ... else: ...`.

The copies are limited by a budget of code size. Any guards that are left become branches or masks.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import FALSE, ZERO, Expr, Load, Var, as_int
from loopwright.ir.extremes import greatest
from loopwright.ir.linear import Linear, slack
from loopwright.ir.piecewise import is_piecewise
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import NOTHING, Buffer, For, Function, If, LoopKind, Stmt, block, branch
from loopwright.ir.visit import (
    accesses,
    all_nodes,
    elements_written,
    map_expressions,
    map_parts,
    rewrite_loads,
    statements,
    substitute,
)
from loopwright.passes.guards import (
    Guards,
    find_guards,
    is_long,
    plain_if_inside,
    steady_test,
    steady_version,
    without,
    work,
)
from loopwright.passes.simplify import code_size, map_scoped, simplified
from loopwright.target import Target

_BUDGET = 640  # stores that one nest may grow to by peeling its outer loops
_SHARE = 8  # an outer loop is peeled if its guards control at least 1 / _SHARE of its work
_LARGEST_COPIED = 1024  # the most stores in an innermost loop that gets a steady copy


def partition_loops(function: Function, target: Target) -> Function:
    """Trims, peels and versions loops, so that their steady state has no guards."""
    scope = Scope.of_shapes(function.buffers)
    body = _partition(_trim(function.body, scope), scope, _BUDGET)
    has_edges = any(map(is_piecewise, all_nodes(body)))
    return replace(function, body=_version_loads(body, scope) if has_edges else body)


def _version_loads(stmt: Stmt, scope: Scope) -> Stmt:
    """Leaves a gather only for the vectors that really meet an edge, in the tiles that do."""
    if not (isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED):
        return map_scoped(stmt, scope, _version_loads)
    if not any(is_piecewise(x) and stmt.var in x.variables for x in all_nodes(stmt)):
        return stmt
    version = partial(plain_if_inside, lanes=stmt, scope=scope)
    return map_expressions(stmt, lambda expr: rewrite_loads(expr, version))


def _trim(stmt: Stmt, scope: Scope) -> Stmt:
    """Shortens every loop whose whole body is under a guard on its variable."""
    if isinstance(stmt, For) and (bounding := _bounding_forms(stmt, scope)):
        begin, end = _solve(bounding, stmt, scope)
        is_fixed = as_int(begin) is not None and as_int(end) is not None
        is_shorter = begin is not ZERO or end is not stmt.extent
        if is_shorter and (is_fixed or not stmt.kind.is_expanded):
            stmt = _part(stmt, begin, end, scope)
    if isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED:
        return stmt  # its lanes must go through the loops inside it together
    return map_scoped(stmt, scope, _trim)


def _bounding_forms(loop: For, scope: Scope) -> list[Linear]:
    """Returns linear forms that are >= 0 in every iteration of `loop` that does anything."""
    inside = scope.loop(loop.var, loop.extent)
    forms, between, stmt = [], [], loop.body
    while True:
        if isinstance(stmt, For):
            between.append(stmt)
            stmt = stmt.body
        elif isinstance(stmt, If) and stmt.otherwise is NOTHING:
            for part in arith.conjuncts(stmt.condition):
                form = slack(part) if loop.var in part.variables and not part.reads else None
                if (most := form and greatest(form, between, inside)) and most.stride(loop.var):
                    forms.append(most)
            stmt = stmt.then
        else:
            return forms


def _partition(stmt: Stmt, scope: Scope, budget: int) -> Stmt:
    if not isinstance(stmt, For):
        return map_scoped(stmt, scope, lambda child, inner: _partition(child, inner, budget))
    loop, size = stmt, code_size(stmt)
    is_innermost = loop.kind is LoopKind.VECTORIZED or not any(map(is_long, statements(loop.body)))
    if loop.kind.is_expanded and is_innermost:
        version = steady_version(loop, scope) if size <= _LARGEST_COPIED else None
        return branch(*version, loop) if version else loop
    if loop.kind is LoopKind.SERIAL:
        guards = find_guards(loop.body, scope.loop(loop.var, loop.extent), loop.var)
        fixed = {
            c: g for c, g in guards.items() if g.variables == {loop.var} and g.is_affine(loop.var)
        }
        is_worth_it = _SHARE * sum(guard.work for guard in fixed.values()) >= work(loop.body)
        if fixed and is_worth_it and as_int(loop.extent) and 2 * size <= budget:
            before, steady, after = _peel(loop, fixed, scope)
            if is_long(steady):
                before, after = _rolled(before), _rolled(after)
            pieces = [piece for piece in (before, steady, after) if piece is not NOTHING]
            if len(pieces) > 1:
                share = budget // len(pieces)
                return block(_partition(_trim(piece, scope), scope, share) for piece in pieces)
        if guards and is_innermost and size <= _LARGEST_COPIED:
            return _specialise(loop, guards, scope)
    return map_scoped(loop, scope, lambda body, inner: _partition(body, inner, budget))


def _specialise(loop: For, guards: Guards, scope: Scope) -> Stmt:
    """Versions an innermost loop: a copy without its guards runs when the invariant ones hold.

    The copy peels its ends to drop the guards that are affine in the loop variable.
    """
    unchanged = {c: g for c, g in guards.items() if loop.var not in g.variables}
    moving = {c: g for c, g in guards.items() if c not in unchanged and g.is_affine(loop.var)}
    test = steady_test(unchanged, scope)
    if test is FALSE:
        return loop
    inside = scope.assume(test)
    plain = replace(loop, body=without(unchanged, loop.body, inside.loop(loop.var, loop.extent)))
    before, steady, after = _peel(plain, moving, inside) if moving else (NOTHING, plain, NOTHING)
    if isinstance(steady, For) and steady.kind.is_expanded:  # the body of a loop that ran once
        steady = _partition(steady, inside, 0)
    else:
        steady = map_scoped(steady, inside, lambda body, inner: _partition(body, inner, 0))
    return branch(test, block([_rolled(before), steady, _rolled(after)]), _rolled(loop))


def _rolled(stmt: Stmt) -> Stmt:
    """Makes unrolled loops serial, for edge code that runs too seldom to unroll.

    It keeps those that pick registers, or neighbours that may be transposed or meet an edge.
    """
    stmt = map_parts(stmt, _rolled)
    if not (isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED):
        return stmt
    stores = list(elements_written(stmt))
    is_kept = not stores
    if any(stmt.var in element.variables for element in stores):
        elements = (x for inner in statements(stmt) for x in accesses(inner))
        is_kept = any(stmt.var in i.variables for x in elements for i in _worth_unrolling(x))
    return stmt if is_kept else replace(stmt, kind=LoopKind.SERIAL)


def _worth_unrolling(element: Load) -> Sequence[Expr]:
    is_in_registers = isinstance(element.source, Buffer) and element.source.is_accumulator
    return element.indices if is_in_registers else element.indices[-1:]


def _peel(loop: For, guards: Guards, scope: Scope) -> tuple[Stmt, Stmt, Stmt]:
    """Splits `loop` into the iterations before, while and after `guards` are steady."""
    begin, end = _solve((form for guard in guards.values() for form in guard.steady), loop, scope)
    begin = simplify(arith.minimum(begin, arith.maximum(loop.extent, 0)), scope)
    end = simplify(arith.maximum(begin, end), scope)
    steady = replace(loop, body=without(guards, loop.body, scope.loop(loop.var, loop.extent)))
    return (
        _part(loop, ZERO, begin, scope),
        _part(steady, begin, end, scope),
        _part(loop, end, loop.extent, scope),
    )


def _solve(forms: Iterable[Linear], loop: For, scope: Scope) -> tuple[Expr, Expr]:
    """Returns the range of iterations in which every form is >= 0. It may end before it begins."""
    begin: Expr = ZERO
    end = loop.extent
    for form in forms:
        stride, rest = form.terms[loop.var], form.without(loop.var)
        if stride > 0:
            begin = arith.maximum(begin, arith.ceildiv((-rest).expr(), stride))
        else:
            end = arith.minimum(end, rest.expr() // -stride + 1)
    return simplify(begin, scope), simplify(end, scope)


def _part(loop: For, begin: Expr, end: Expr, scope: Scope) -> Stmt:
    """Returns iterations [begin, end) of `loop`, as a loop from 0."""
    var = Var(INDEX, loop.var.name)
    body = map_expressions(loop.body, lambda expr: substitute(expr, {loop.var: begin + var}))
    return simplified(For(var, end - begin, loop.kind, body), scope)
