"""Proves that an output may share the memory of an input: no element is read once it is written.

Each write is compared with each read. For a loop around both, it is enough that equal indices imply
the same iteration. That follows by undoing splits and fuses: if `i * 8 + j` is `i' * 8 + j'`, with
j and j' in [0, 8), then i is i' and j is j'.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from loopwright.dtypes import INDEX
from loopwright.ir import (
    Block,
    Buffer,
    For,
    If,
    Invoke,
    LoopKind,
    Role,
    Section,
    Stmt,
    Store,
    arith,
)
from loopwright.ir.expr import Apply, Expr, Load, Op, Var
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.visit import children, expressions, loads, statements, substitute

_Path = tuple[tuple[Stmt, int], ...]
"""The statements around a point, outermost first, each with the position of the child taken."""


class _Access(NamedTuple):
    indices: Sequence[Expr]
    path: _Path


def is_copy(stmt: Stmt, old: Buffer, new: Buffer) -> bool:
    """Whether `stmt` is `new[i] = old[i]`."""
    return isinstance(stmt, Store) and stmt.target is new and stmt.value is Load(old, stmt.indices)


def may_read_overwritten(body: Stmt, old: Buffer, new: Buffer, scope: Scope) -> bool:
    """Whether a read of `old` may follow, or race with, a write to that element of `new`.

    A plain copy counts only as a read. If the answer is no, it would store what is there already.
    """
    reads, writes = [], []
    for stmt, path in _with_paths(body, ()):
        found = [_Access(x.indices, path) for x in loads(*expressions(stmt)) if x.source is old]
        if isinstance(stmt, Invoke):  # it may touch any element, in any order
            is_writer = stmt.tiles[0].source is new
            if found and is_writer:
                return True
            reads += [_anywhere(old, path)] * bool(found)
            writes += [_anywhere(new, path)] * is_writer
            continue
        if found and not isinstance(stmt, Store):
            return True  # a pass may evaluate a condition or an extent again, further in
        reads += found
        if isinstance(stmt, Store) and stmt.target is new and not is_copy(stmt, old, new):
            writes.append(_Access(stmt.indices, path))
    scope = scope.assume(arith.all_of(extent > 0 for extent in old.extents))
    return not all(_is_safe(write, read, scope) for write in writes for read in reads)


def _anywhere(buffer: Buffer, path: _Path) -> _Access:
    return _Access([Var(INDEX, "any") for _ in buffer.extents], path)


def _with_paths(stmt: Stmt, path: _Path) -> Iterator[tuple[Stmt, _Path]]:
    yield stmt, path
    for position, child in enumerate(children(stmt)):
        yield from _with_paths(child, (*path, (stmt, position)))


def _is_safe(write: _Access, read: _Access, scope: Scope) -> bool:
    pairs = zip(write.path, read.path, strict=False)
    common = [step[0] for step, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    if _has_other_threads(common):
        return False
    for depth, loop in enumerate(common):
        if isinstance(loop, For) and not _Meeting(write, read, depth, scope).is_safe_in(loop):
            return False
    if (depth := len(common)) == len(write.path):
        return True  # they are in one store, which reads first
    (parent, written_at), (_, read_at) = write.path[depth], read.path[depth]
    is_read_later = isinstance(parent, Block) and written_at < read_at
    return not is_read_later or _Meeting(write, read, depth, scope).is_impossible()


def _has_other_threads(around: Sequence[Stmt]) -> bool:
    """Whether a GPU's kernel has threads that are no loop in `around`, and so all run its body."""
    kernels = (x for x in around if isinstance(x, Section) and x.role == Role.KERNEL)
    launched = {x.kind for kernel in kernels for x in statements(kernel) if isinstance(x, For)}
    return any(x.is_bound for x in launched - {x.kind for x in around if isinstance(x, For)})


class _Meeting:
    """What follows if a write and a read touch one element, in one iteration of the outer loops.

    Those are the loops above `depth` in the paths. For the others, the read has its own variables.
    Nothing that is loaded counts as known, since memory may change between the two.
    """

    def __init__(self, write: _Access, read: _Access, depth: int, scope: Scope) -> None:
        inner = (x for x, _ in read.path[depth:] if isinstance(x, For))
        self._twins = twins = {loop.var: Var(INDEX, loop.var.name) for loop in inner}
        self._scope = _inside(read.path[depth:], twins, _inside(write.path, {}, scope))
        pairs = zip(write.indices, read.indices, strict=True)
        self._equations = [
            (Linear.of(a), Linear.of(substitute(b, twins)))
            for a, b in pairs
            if not (a.reads or b.reads)
        ]
        self._equal: dict[Expr, Expr] = {}  # atoms of the write, and their equals in the read

    def is_impossible(self, *conditions: Expr) -> bool:
        scope = self._scope.assume(arith.all_of(conditions))
        gaps = (gap for a, b in self._equations for gap in (a - b, b - a))
        return any(scope.is_nonnegative(gap - 1) for gap in gaps)

    def is_safe_in(self, loop: For) -> bool:
        """Whether the read is surely in the write's iteration of `loop`, or in one that is over."""
        var, twin = loop.var, self._twins[loop.var]
        known = -1
        while known < (known := len(self._equal)):
            for a, b in [*self._equations, *self._unfused()]:
                self._learn(a, b)
        if self._equal.get(var) is twin:
            return True
        is_ordered = loop.kind in (LoopKind.SERIAL, LoopKind.UNROLLED)
        return self.is_impossible(var < twin) and (is_ordered or self.is_impossible(twin < var))

    def _learn(self, a: Linear, b: Linear) -> None:
        """Notes the equal atoms that `a == b` implies."""
        a, b = self._cancelled(a, b)
        if len(a.terms) == len(b.terms) == 1 and a.constant == b.constant:
            ((x, c),), ((y, d),) = a.terms.items(), b.terms.items()
            if c == d:
                self._equal.setdefault(x, y)
        for base, (high_a, low_a), (high_b, low_b) in _digits(a, b):
            gap = low_a - low_b  # a multiple of `base`
            if self._scope.is_nonnegative(base - gap - 1) and self._scope.is_nonnegative(
                base + gap - 1
            ):
                self._learn(high_a, high_b)
                self._learn(low_a, low_b)
                return

    def _cancelled(self, a: Linear, b: Linear) -> tuple[Linear, Linear]:
        """Drops the terms that are known to be equal on both sides."""
        for atom, c in list(a.terms.items()):
            if b.terms.get(other := self._equal.get(atom, atom)) == c:
                a, b = a.without(atom), b.without(other)
        return a, b

    def _unfused(self) -> Iterator[tuple[Linear, Linear]]:
        """Yields (x, y) wherever `x % n == y % n` and `x // n == y // n` are both known."""
        for pair in list(self._equal.items()):
            match pair:
                case Apply(Op.MOD, (x, n)), Apply(Op.MOD, (y, m)) if n is m:
                    a, b = self._cancelled(
                        *(Linear.of(simplify(z // n, self._scope)) for z in (x, y))
                    )
                    if a == b and not a.terms and self._scope.is_nonnegative(Linear.of(n) - 1):
                        yield Linear.of(x), Linear.of(y)


_Digits = tuple[Linear, Linear]


def _digits(a: Linear, b: Linear) -> Iterator[tuple[Linear, _Digits, _Digits]]:
    """Yields ways to write both forms as `high * base + low`, with one base and simpler parts."""
    for base in sorted({abs(c) for c in (*a.terms.values(), *b.terms.values())}, reverse=True):
        if base > 1:
            yield Linear({}, base), a.divide(base), b.divide(base)
    for x, y in ((x, y) for x in a.terms for y in b.terms if a.terms[x] == b.terms[y] == 1):
        match x, y:
            case Apply(Op.MUL, (i, n)), Apply(Op.MUL, (j, m)) if n is m:  # a symbolic split
                yield Linear.of(n), (Linear.of(i), a.without(x)), (Linear.of(j), b.without(y))


def _inside(path: _Path, renaming: dict[Var, Var], scope: Scope) -> Scope:
    for stmt, position in path:
        if isinstance(stmt, For):
            var = renaming.get(stmt.var, stmt.var)
            is_known = not stmt.extent.reads
            scope = scope.loop(var, substitute(stmt.extent, renaming)) if is_known else scope
        elif isinstance(stmt, If) and not stmt.condition.reads:
            condition = substitute(stmt.condition, renaming)
            scope = scope.assume(~condition if position else condition)
    return scope
