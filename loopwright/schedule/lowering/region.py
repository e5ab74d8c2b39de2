"""Bounds inference: finds the region of a tensor that some code touches, from its accesses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from math import inf
from typing import NamedTuple

from loopwright.ir import arith
from loopwright.ir.expr import (
    TRUE,
    ZERO,
    Apply,
    Expr,
    Load,
    Op,
    Source,
    Var,
    are_same,
    as_int,
    index,
)
from loopwright.ir.extremes import greatest, least
from loopwright.ir.linear import Linear, slack
from loopwright.ir.piecewise import bounds_by_cases, interior, is_piecewise
from loopwright.ir.scope import Range, Scope
from loopwright.ir.simplify import proves, simplify
from loopwright.ir.stmt import For, If, Invoke, Stmt
from loopwright.ir.tensor import Tensor, axes_over
from loopwright.ir.visit import accesses, children, nodes


class Span(NamedTuple):
    """The indices [base, base + extent) of one dimension. They may overhang the tensor.

    With a `period`, they wrap around the tensor instead. Of the offsets from `base`, only those in
    [begin, end) have to be computed. These two vary at run time, and None is no limit.
    """

    base: Expr
    extent: Expr
    period: Expr | None = None
    begin: Expr | None = None
    end: Expr | None = None

    def at(self, offset: Expr) -> Expr:
        """Returns the index that is `offset` from the base."""
        return self._wrapped(self.base + offset)

    def offset(self, position: Expr) -> Expr:
        """Inverts `at`."""
        return self._wrapped(position - self.base)

    def wants(self, offset: Expr) -> Expr:
        """Returns the condition that the element at `offset` has to be computed."""
        after = TRUE if self.begin is None else offset >= self.begin
        return after if self.end is None else after & (offset < self.end)

    def _wrapped(self, position: Expr) -> Expr:
        return position if self.period is None else position % self.period


Region = tuple[Span, ...]


class Pending(Var):
    """Stands for an index that is filled in later, and may turn out to depend on any loop."""

    __slots__ = ()


class Access(NamedTuple):
    """A load or a store, with the loops and guards between it and where the region is needed."""

    element: Load
    loops: tuple[Range, ...]
    guard: Expr = TRUE

    def scope(self, outside: Scope) -> Scope:
        return outside.over(self.loops).assume(self.guard)


class Footprint(defaultdict[Source, list[Access]]):
    """The accesses to each tensor in the statements added so far."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, root: Stmt) -> Footprint:
        pending: list[tuple[Stmt, tuple[Range, ...], Expr]] = [(root, (), TRUE)]
        while pending:
            stmt, loops, guard = pending.pop()
            for element in accesses(stmt):
                if isinstance(element.source, Tensor) and isinstance(stmt, Invoke):
                    axes = axes_over(element.source.extents)  # an extern, which takes all of it
                    self[element.source].append(Access(Load(element.source, axes), (*loops, *axes)))
                elif isinstance(element.source, Tensor):
                    self[element.source].append(Access(element, loops, guard))
            inside = (*loops, stmt) if isinstance(stmt, For) else loops
            for child in reversed(children(stmt)):
                is_tested = isinstance(stmt, If) and child is stmt.then and not stmt.condition.reads
                pending.append((child, inside, guard & stmt.condition if is_tested else guard))  # type: ignore[attr-defined]
        return self


def whole(source: Source) -> Region:
    """Returns the region that is all of `source`."""
    return tuple(Span(ZERO, extent) for extent in source.extents)


def covering(touched: Sequence[Access], scope: Scope) -> Region:
    """Returns a box around the accesses. Each extent is constant, or else that of the tensor."""
    everything = whole(touched[0].element.source)
    return tuple(_span(touched, n, scope) or span for n, span in enumerate(everything))


def needed(touched: Sequence[Access], scope: Scope) -> Region:
    """Returns a region around the accesses. Unlike `covering`, it may wrap around the tensor."""
    everything = whole(touched[0].element.source)
    return tuple(
        _span(touched, n, scope) or _wrapping_span(touched, n, scope) or span
        for n, span in enumerate(everything)
    )


def limited(region: Region, touched: Sequence[Access], scope: Scope) -> Region:
    """Limits each span to what the guards of the accesses let them reach.

    Under the guard `j <= i`, the rows [i0, i0 + 8) read only the columns before i0 + 8.
    """

    def limit(span: Span, dimension: int, sign: int) -> Expr | None:
        """Returns a bound on `sign * offset`, or None if the guards give no useful one."""
        bounds = []
        for access in touched:
            form = Linear.of(access.element.indices[dimension] - span.base) * sign
            if not (own := list(_guarded_bounds(form, access, scope))):
                return None
            bounds.append(reduce(arith.minimum, own))
        bound = simplify(reduce(arith.maximum, bounds), scope)
        trivial = span.extent - 1 if sign > 0 else ZERO
        return None if not bound.variables or proves(scope, bound >= trivial) else bound

    spans = []
    for n, span in enumerate(region):
        last, first = (limit(span, n, sign) if span.period is None else None for sign in (1, -1))
        begin, end = None if first is None else -first, None if last is None else last + 1
        spans.append(span._replace(begin=begin, end=end))
    return tuple(spans)


def _guarded_bounds(form: Linear, access: Access, scope: Scope) -> Iterator[Expr]:
    """Yields upper bounds on `form`. Each comes from adding a guard that cancels its main loop."""
    own = {loop.var for loop in access.loops}
    moving = [atom for atom in form.terms if atom.variables & own]
    if not moving or any(atom.reads for atom in form.terms):
        return
    main = max(moving, key=lambda atom: abs(form.terms[atom]))
    known = own.union(*(extent.variables for extent in access.element.source.extents))
    for condition in arith.conjuncts(access.guard):
        if condition.variables <= known or not (guard := slack(condition)):
            continue  # such as the test of a tail
        if any(isinstance(var, Pending) for var in condition.variables):
            continue
        c, d = form.terms[main], guard.terms.get(main, 0)
        cancelled = (form * abs(d)).plus(guard, abs(c))
        if c * d < 0 and (most := greatest(cancelled, access.loops, scope)):
            yield most.expr() // abs(d)


def _span(touched: Sequence[Access], dimension: int, scope: Scope) -> Span | None:
    """Returns a span of a constant extent that is less than the tensor's, if there is one."""
    uses = list({(x.element.indices[dimension], x.loops, x.guard): x for x in touched}.values())
    indices = [x.element.indices[dimension] for x in uses]
    limit = touched[0].element.source.extents[dimension]
    span = _around(indices, uses, scope, limit)
    if not any(map(is_piecewise, nodes(*indices))):
        return span

    # A clamped or mirrored window is about as long as the plain one, and starts near it.
    plain = [interior(i, scope.over(x.loops)) for i, x in zip(indices, uses, strict=True)]
    if are_same(plain, indices) or not (near := _around(plain, uses, scope, limit)):
        return span
    pairs = zip(indices, uses, strict=True)
    lows, highs = zip(
        *(bounds_by_cases(i - near.base, x.scope(scope)) for i, x in pairs), strict=True
    )
    shorter = _between(Linear.of(near.base), min(lows), max(highs), span.extent if span else limit)
    return shorter or span


def _wrapping_span(touched: Sequence[Access], dimension: int, scope: Scope) -> Span | None:
    """Returns a span for indices such as `(y + 1) % n`, where n is the tensor's extent."""
    period, plain = touched[0].element.source.extents[dimension], list[Expr]()
    if not (length := as_int(period)):
        return None
    for access in touched:
        position = simplify(access.element.indices[dimension], scope.over(access.loops))
        match position:
            case Apply(Op.MOD, (x, divisor)) if divisor is period:
                position = x
        form = Linear.of(position)  # whole turns change nothing, so take the nearest to the first
        turns = round((form - Linear.of(plain[0])).constant / length) if plain else 0
        plain.append((form - turns * length).expr())
    span = _around(plain, touched, scope, period)
    return span and span._replace(period=period)


def _around(
    indices: Sequence[Expr], touched: Sequence[Access], scope: Scope, limit: Expr
) -> Span | None:
    """Returns a span that holds each of `indices` over the loops of its access."""
    lows, highs = [], []
    for position, access in zip(indices, touched, strict=True):
        form = Linear.of(position)
        low, high = least(form, access.loops, scope), greatest(form, access.loops, scope)
        if low is None or high is None:
            return None
        lows.append(Linear.of(simplify(low.expr(), scope)))
        highs.append(Linear.of(simplify(high.expr(), scope)))

    # Measure from one of the lower ends: neighbouring accesses are a constant away from it.
    origin = lows[0]
    before = min(scope.bounds(low - origin)[0] for low in lows)
    after = max(scope.bounds(high - origin)[1] for high in highs)
    return _between(origin, before, after, limit)


def _between(origin: Linear, first: float, last: float, limit: Expr) -> Span | None:
    """Returns the span from `origin + first` to `origin + last`, if it is shorter than `limit`."""
    size, most = max(last - first + 1, 1), as_int(limit)
    if not size < (inf if most is None else most):
        return None
    return Span((origin + int(first)).expr(), index(int(size)))
