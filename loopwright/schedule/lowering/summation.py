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
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import NOTHING, Allocation, Buffer, Stmt, block, branch
from loopwright.ir.visit import loads
from loopwright.schedule.lowering.domain import Loop
from loopwright.schedule.lowering.nest import Decorate, NestState, assign, nest


class Limits(NamedTuple):
    """How many terms one accumulator may add in a row."""

    longest: int  # in a sum that has no carry
    block: int  # between two carries


_SUM_LIMITS = Limits(64, 32)  # about as in NumPy's pairwise sum
_CONTRACTION_LIMITS = Limits(8192, 512)  # about as in a BLAS, since contractions are compute-bound


class Summation:
    """Decides where the sums of one reduction need a carry, and builds the loops that have one."""

    def __init__(self, reduce: Reduce, axes: Sequence[Axis], is_on_gpu: bool) -> None:
        """Finds the float sums in `reduce`, and their limits. `axes` are the spatial axes."""
        ops = reduce.combiner.plain_ops
        floats = [n for n, value in enumerate(reduce.values) if value.type.is_float]
        self._sums = [n for n in floats if ops[n] is Op.ADD]  # the positions among the totals
        operands = [x for x in loads(*reduce.values) if x.type.is_float]
        operands = [x for x in operands if not x.variables.isdisjoint(reduce.axes)]
        long = {axis for axis in axes if as_int(axis.extent) != 1}
        is_contraction = len(operands) > 1 and not all(long <= x.variables for x in operands)
        self._limits = _CONTRACTION_LIMITS if is_contraction else _SUM_LIMITS
        # With a custom combiner, one total may read another. A GPU has no registers to spare.
        if None in ops or (is_contraction and is_on_gpu):
            self._sums = []

    def is_long(self, chain: Sequence[Loop], scope: Scope, each: Sequence[Loop] = ()) -> bool:
        """Whether a sum over the `chain` loops needs compensating. A term sums the `each` loops."""
        most = (scope.bounds(Linear.of(loop.extent))[1] for loop in chain)
        if not self._sums or math.prod(max(n, 1) for n in most) <= self._limits.longest:
            return False
        if self._limits is _CONTRACTION_LIMITS and _length(chain) == math.inf:
            return _length(each) < self._limits.block // 2  # a BLAS adds up its blocks plainly too
        return True

    def is_short(self, chain: Sequence[Loop]) -> Expr:
        """Returns the test, at run time, that a sum over the `chain` loops needs no carry."""
        return arith.product(loop.extent for loop in chain) <= self._limits.longest

    def with_carries(
        self,
        acc: Sequence[Load],
        held: Sequence[Loop],
        loops: Sequence[Loop],
        scope: Scope,
        add_terms: Callable[[Decorate], Stmt],
        decorate: Decorate,
    ) -> Stmt:
        """Builds a compensated sum into `acc`, which has one element for each point of `held`.

        `add_terms` builds `loops`, which add the terms to `acc`.
        """
        chain, most = [x for x in loops if x.axis.reduces and x not in held], self._limits.block
        depth = next(n for n in reversed(range(len(chain))) if _length(chain[n:]) > most)
        cut, period = chain[depth], int(most // _length(chain[depth + 1 :]))
        inside = [x for x in held if loops.index(x) > loops.index(cut)]

        sums = [acc[n] for n in self._sums]
        extents = tuple(loop.extent for loop in held)
        buffers = [Buffer(f"{x.source.name}.carry", x.type, extents, _is_small(x)) for x in sums]
        pairs = [(Load(buffer, x.indices), x) for buffer, x in zip(buffers, sums, strict=True)]

        def each(over: Sequence[Loop], scope: Scope, do: Callable[..., Stmt]) -> Stmt:
            return nest(over, NestState(scope), lambda at: block(do(*pair, at) for pair in pairs))

        def carrying(loop: Loop, body: Stmt, scope: Scope) -> Stmt:
            body = decorate(loop, body, scope)
            if loop.var is not cut.var or body is NOTHING:
                return body
            # An inner loop may end before its period does, so it carries as it begins.
            is_due = (loop.var % period).equal(0 if depth else period - 1)
            return block([branch(is_due, each(inside, scope, _carry)), body])

        steps = [each(held, scope, _clear), add_terms(carrying), each(held, scope, _join)]
        return block(steps, map(Allocation, buffers))


def _clear(carry: Load, acc: Load, at: NestState) -> Stmt:
    return assign([carry], [arith.const(0, carry.type)], at)


def _carry(carry: Load, acc: Load, at: NestState) -> Stmt:
    total: Expr = carry + acc
    rest = acc - (total - carry)  # which is NaN once the total is infinite
    return assign([carry, acc], [total, arith.select(abs(total) < math.inf, rest, 0)], at)


def _join(carry: Load, acc: Load, at: NestState) -> Stmt:
    return assign([acc], [carry + acc], at)


def _is_small(acc: Load) -> bool:
    return isinstance(acc.source, Buffer) and acc.source.is_accumulator


def _length(loops: Sequence[Loop]) -> float:
    counts = [as_int(loop.extent) for loop in loops]
    return math.inf if None in counts else math.prod(filter(None, counts))
