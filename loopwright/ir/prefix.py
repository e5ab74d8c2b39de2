"""Recognises a prefix scan: one such as a running sum, whose steps can be grouped in any way."""

from __future__ import annotations

from loopwright.ir.expr import ASSOCIATIVE, ONE, Apply, Expr, Load, Op, Source
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Compute, Operation, Scan
from loopwright.ir.visit import loads

# A product of floats is left out, because a part of one can overflow where the whole does not.
_ON_FLOATS = frozenset({Op.ADD, Op.MIN, Op.MAX})


def is_prefix_scan(op: Operation) -> bool:
    """Whether `op` is a scan in which each element is the last one combined with a new term."""
    if not isinstance(op, Scan) or len(op.states) > 1 or len(op.body_ops) > 1:
        return False
    (state,), update = op.states, op.updates[0].op
    assert isinstance(update, Compute)
    pairs = (
        pair
        for load in loads(*update.body)
        if load.source is state
        for pair in zip(load.indices[1:], update.axis[1:], strict=True)
    )
    if update.reduction is not None or not all(i is x or x.extent is ONE for i, x in pairs):
        return False
    return step_parts(update.body[0], state, update.axis[0]) is not None


def step_parts(step: Expr, state: Source, time: Expr) -> tuple[Op, Expr] | None:
    """Returns (op, term) if `step` is `op(state[time - 1], term)`, for an associative op."""
    allowed = _ON_FLOATS if step.type.is_float else ASSOCIATIVE
    if not isinstance(step, Apply) or step.op not in allowed or step.type.is_half:
        return None
    for last, term in (step.operands, step.operands[::-1]):
        if isinstance(last, Load) and last.source is state:
            age = Linear.of(time - last.indices[0])
            is_previous = not age.terms and age.constant == 1
            if is_previous and all(load.source is not state for load in loads(term)):
                return step.op, term
    return None
