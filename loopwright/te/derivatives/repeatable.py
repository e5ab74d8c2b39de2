"""Makes an expression give the same bits in every stage, so that its values can be compared.

The derivative of a maximum asks in several stages which term wins. A schedule may contract
`x + w * w` into a multiply-add in one of them and not in another, and then no term equals the
maximum. So those stages compare values whose products are all rounded. The same goes for each stage
that they read, since it may be inlined into them. A stage with a reduction is never inlined.
"""

from __future__ import annotations

from typing import TypeVar
from weakref import WeakKeyDictionary

from loopwright.ir import arith
from loopwright.ir.dag import postorder
from loopwright.ir.expr import Apply, Expr, Load, Op, Reduce, are_same
from loopwright.ir.tensor import Compute, Loops, Operation, Tensor
from loopwright.ir.visit import loads, rebuild, rewrite

_Stage = TypeVar("_Stage", bound=Loops)

_copies: WeakKeyDictionary[Operation, Compute | None] = WeakKeyDictionary()
"""For each stage that could be inlined, its repeatable copy, or None if it needs none."""


def repeatable(value: Expr) -> Expr:
    """Returns `value` with every product rounded, so that no schedule can contract one."""
    for op in postorder(_unseen(value), lambda op: _unseen(*op.body)):
        copy = op.mapped(lambda x: rewrite(x, _rounding))
        _copies[op] = None if are_same(op.expressions, copy.expressions) else copy
    return rewrite(value, _rounding)


def repeatable_stage(op: _Stage) -> _Stage:
    """Returns a copy of `op` whose expressions are repeatable, or `op` if they are already."""
    copy = op.mapped(repeatable)
    return op if are_same(op.expressions, copy.expressions) else copy


def _unseen(*values: Expr) -> list[Compute]:
    ops = (x.source.op for x in loads(*values) if isinstance(x.source, Tensor))
    return [x for x in ops if isinstance(x, Compute) and x.reduction is None and x not in _copies]


def _rounding(node: Expr) -> Expr:
    if isinstance(node, Load) and isinstance(source := node.source, Tensor):
        copy = _copies.get(source.op)
        return node if copy is None else Load(copy.output(source.value_index), node.indices)
    if isinstance(node, Reduce) or (isinstance(node, Apply) and node.op in (Op.MUL, Op.ROUNDED)):
        return node
    return rebuild(node, [arith.rounded(x) for x in node.operands])
