"""Pushes guards down through a piece of code, so that the loops in it no longer depend on them.

if c:                       for k:
    for k: fetch; use   ->      if c: fetch
                                if c: use
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwright.ir import arith
from loopwright.ir.expr import Expr
from loopwright.ir.stmt import NOTHING, For, If, Stmt, block, branch
from loopwright.ir.visit import map_parts

Conditions = Sequence[Expr]


@dataclass(frozen=True)
class GuardSinker:
    """Moves the guards for which `varies` holds inside loops, unless a loop's extent varies too."""

    varies: Callable[[Expr], bool]
    is_whole: Callable[[Stmt], bool]  # whether to stop at this statement
    finish: Callable[[Stmt, Conditions], Stmt]  # rewrites it, given the guards that reached it

    def __call__(self, stmt: Stmt, guards: Conditions = ()) -> Stmt:
        if stmt is NOTHING:
            return stmt
        if self.is_whole(stmt) or (isinstance(stmt, For) and self._moves(stmt.extent, guards)):
            return self.finish(stmt, guards)
        if isinstance(stmt, If) and self._moves(stmt.condition, guards):
            arms = ((stmt.condition, stmt.then), (~stmt.condition, stmt.otherwise))
            return block(self._arm(condition, arm, guards) for condition, arm in arms)
        return map_parts(stmt, lambda child: self(child, guards))

    def _arm(self, condition: Expr, arm: Stmt, guards: Conditions) -> Stmt:
        parts = list(arith.conjuncts(condition))
        staying = arith.all_of(x for x in parts if not self._moves(x, guards))
        return branch(staying, self(arm, [*guards, *(x for x in parts if self._moves(x, guards))]))

    def _moves(self, expr: Expr, guards: Conditions) -> bool:
        """Whether `expr` must sink: it varies, or has a load that sinking `guards` may protect."""
        return self.varies(expr) or (expr.reads and bool(guards))


def guarded(stmt: Stmt, guards: Conditions) -> Stmt:
    """Puts `stmt` under `guards`. Those that read memory go innermost, in their order."""
    for guard in reversed([x for x in guards if x.reads]):
        stmt = branch(guard, stmt)
    return branch(arith.all_of(x for x in guards if not x.reads), stmt)
