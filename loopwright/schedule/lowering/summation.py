"""Compensated summation, which keeps a long sum of floats accurate under any schedule.

Adding 1 to a float32 accumulator that has reached 2**24 changes nothing. So every few dozen terms
the accumulator is added to a *carry*, and keeps only the rounding error of that addition:

    for k in range(n):
        if k % 32 == 31:
            carry, acc = carry + acc, acc - ((carry + acc) - carry)
        acc += A[k]
    acc += carry

This is Kahan summation over blocks of terms. At any length, its error is that of one block.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Load, Op, Reduce, as_int
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import NOTHING, Allocation, Buffer, Stmt, block, branch
from loopwright.ir.visit import loads
from loopwright.schedule.lowering.domain import Loop
from loopwright.schedule.lowering.nest import Decorate, NestState, assign, nest, undecorated


class Limits(NamedTuple):
    """How many terms one accumulator may add in a row."""

    longest: int  # in a sum that has no carry
    block: int  # between two carries


_SUM_LIMITS = Limits(64, 32)  # about as in NumPy's pairwise sum
_CONTRACTION_LIMITS = Limits(8192, 512)  # about as in a BLAS, since contractions are compute-bound


def limits_of(reduce: Reduce, axes: Sequence[Axis], is_on_gpu: bool) -> Limits | None:
    """Returns the limits for a stage with these spatial axes, or None if it gets no carries."""
    if not _summed(reduce) or None in reduce.combiner.plain_ops:  # one total may read another
        return None
    operands = [x for x in loads(*reduce.values) if x.type.is_float]
    operands = [x for x in operands if not x.variables.isdisjoint(reduce.axes)]
    long = {axis for axis in axes if as_int(axis.extent) != 1}
    if len(operands) < 2 or all(long <= x.variables for x in operands):
        return _SUM_LIMITS
    return None if is_on_gpu else _CONTRACTION_LIMITS  # a GPU has no registers to spare


def is_long(limits: Limits | None, chain: Sequence[Loop], each: Sequence[Loop] = ()) -> bool:
    """Whether a sum over the loops `chain` needs a carry. Each term is itself a sum over `each`."""
    if limits is None:
        return False
    if limits is _CONTRACTION_LIMITS and _length(chain) == math.inf:
        return _length(each) < limits.block // 2  # a BLAS adds up its blocks plainly too
    return _length(chain) > limits.longest


def with_carries(
    reduce: Reduce,
    limits: Limits,
    acc: Sequence[Load],
    held: Sequence[Loop],
    loops: Sequence[Loop],
    scope: Scope,
    decorate: Decorate,
    add_terms: Callable[[Decorate], Stmt],
) -> Stmt:
    """Builds a compensated sum into `acc`, which has one element for each point of `held`.

    `add_terms` builds `loops`, which add the terms to `acc`.
    """
    chain = [x for x in loops if x.axis.reduces and x not in held]
    depth = next(n for n in reversed(range(len(chain))) if _length(chain[n:]) > limits.block)
    cut, period = chain[depth], int(limits.block // _length(chain[depth + 1 :]))
    inside = [x for x in held if loops.index(x) > loops.index(cut)]

    sums = [acc[n] for n in _summed(reduce)]
    extents = tuple(loop.extent for loop in held)
    buffers = [Buffer(f"{x.source.name}.carry", x.type, extents, _is_small(x)) for x in sums]
    carries = [Load(buffer, x.indices) for buffer, x in zip(buffers, sums, strict=True)]

    def each(over: Sequence[Loop], scope: Scope, do: Callable[[Load, Load, Scope], Stmt]) -> Stmt:
        def element(at: NestState) -> Stmt:
            return block(do(*pair, at.scope) for pair in zip(carries, sums, strict=True))

        return nest(over, (), NestState(scope, []), undecorated, element)

    def carrying(loop: Loop, body: Stmt, scope: Scope) -> Stmt:
        body = decorate(loop, body, scope)
        if loop.var is not cut.var or body is NOTHING:
            return body
        # An inner loop may end before its period does, so it carries as it begins.
        is_due = (loop.var % period).equal(0 if depth else period - 1)
        return block([branch(is_due, each(inside, scope, _carry)), body])

    steps = [each(held, scope, _clear), add_terms(carrying), each(held, scope, _join)]
    return block(steps, map(Allocation, buffers))


def _clear(carry: Load, acc: Load, scope: Scope) -> Stmt:
    return assign([carry], [arith.const(0, carry.type)], scope)


def _carry(carry: Load, acc: Load, scope: Scope) -> Stmt:
    total: Expr = carry + acc
    rest = acc - (total - carry)  # which is NaN once the total is infinite
    return assign([carry, acc], [total, arith.select(abs(total) < math.inf, rest, 0)], scope)


def _join(carry: Load, acc: Load, scope: Scope) -> Stmt:
    return assign([acc], [carry + acc], scope)


def _summed(reduce: Reduce) -> list[int]:
    """Returns the positions of the totals that are sums of floats."""
    pairs = enumerate(zip(reduce.combiner.plain_ops, reduce.values, strict=True))
    return [n for n, (op, value) in pairs if op is Op.ADD and value.type.is_float]


def _is_small(acc: Load) -> bool:
    return isinstance(acc.source, Buffer) and acc.source.is_accumulator


def _length(loops: Sequence[Loop]) -> float:
    counts = [as_int(loop.extent) for loop in loops]
    return math.inf if None in counts else math.prod(filter(None, counts))
