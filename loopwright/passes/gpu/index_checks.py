"""Keeps a failed index check on a GPU from becoming an out-of-bounds access.

A thread cannot return early, as others may wait for it at a barrier. So `checked` reports the
failure and gives index 0, which is in range unless the dimension is empty. Where it might be empty,
this pass guards the access itself.
"""

from __future__ import annotations

from loopwright.ir import arith
from loopwright.ir.expr import Expr, Load, as_int
from loopwright.ir.stmt import Function, Stmt, Store, branch
from loopwright.ir.visit import is_check, map_parts, nodes, rewrite_loads
from loopwright.passes.gpu.launches import map_kernels
from loopwright.target import Target


def contain_checks(function: Function, target: Target) -> Function:
    """Guards each access whose checked index is into a dimension that may be empty."""

    def load(element: Load) -> Expr:
        return arith.guarded([_is_safe(element)], element) if _may_be_empty(element) else element

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_parts(stmt, visit, lambda e: rewrite_loads(e, load))
        if isinstance(stmt, Store) and _may_be_empty(element := Load(stmt.target, stmt.indices)):
            return branch(_is_safe(element), stmt)
        return stmt

    return map_kernels(function, visit)


def _may_be_empty(element: Load) -> bool:
    checks = filter(is_check, nodes(*(i for i in element.indices if i.reads)))
    return any((as_int(check.operands[1]) or 0) <= 0 for check in checks)


def _is_safe(element: Load) -> Expr:
    return arith.in_range(element.indices, [arith.product(element.source.extents)])
