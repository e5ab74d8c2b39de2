"""Builds the reduction of `online_softmax` on the tensor cores, a tile of terms at a time.

    for ko:
        x = score of each row and term, or -inf
        peak = max(top, row maximum of x);  scale = exp(top - peak);  top = peak
        weights = exp(x - top)
        total = total * scale + row sum of weights
        acc = acc * scale + weights @ v

If v is halves, the float32 weights are cut into two or three halves that add up to them, and each
multiplies v on the tensor cores. The loop covers only the tiles that the mask lets a block see.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from loopwright.dtypes import FLOAT16, FLOAT32, INDEX, INT32, DType
from loopwright.ir import arith
from loopwright.ir.expr import FALSE, ZERO, Apply, Expr, Load, Op, Reduce, Source, Var
from loopwright.ir.extremes import least
from loopwright.ir.linear import at_least_zero, slack
from loopwright.ir.masks import range_under, unmasked
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import proves, simplify
from loopwright.ir.stmt import BLOCKS, For, Stmt, block, branch
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import map_expressions, map_parts, substitute
from loopwright.schedule.intrinsics.wmma import matching_order
from loopwright.schedule.lowering.domain import Loop
from loopwright.schedule.lowering.nest import NestState, assign, nest, weakened
from loopwright.schedule.lowering.padding import without_redundant_guards
from loopwright.schedule.lowering.warp_tiles import WarpReduction, allocations, by_warp
from loopwright.schedule.primitives.online import HIDDEN, LOWEST
from loopwright.schedule.primitives.stage import Stage

_HEADROOM = 14  # weights are scaled by 2 to this power, or small ones would be subnormal in float16


class OnlineReduction(WarpReduction):
    """`tiles` has the definitions of the stage's operands in shared memory."""

    def __init__(self, stage: Stage, tiles: Mapping[Source, Compute], *rest: Any) -> None:
        super().__init__(stage, *rest)
        masks, terms = unmasked(self._reduce)
        self._masks = [substitute(x, self._domain.point) for x in masks]
        self._score, _, self._value = (substitute(x, self._domain.point) for x in terms)
        self._narrow = self._replaced.intrinsic.inputs[0].type
        self._is_uneven = False  # whether later blocks have more to do

        summed = self._replaced.intrinsic.definition.reduction
        assert summed is not None
        self._sum, values = (
            summed.combiner,
            Reduce.over(summed.combiner, self._reduce.axes, terms[2:]),
        )
        padded = without_redundant_guards(self._domain, values, tiles, Scope())
        tails = arith.all_of(x for x in padded.guards if x.variables & self._reducing)
        if not proves(Scope().over(padded.loops), tails):
            advice = "Give the values whole tiles with s.pack, in shared memory."
            self._replaced.refuse("the last tile of terms would be partial.", advice)

    def build(self, scope: Scope) -> Stmt:
        loops = super().build(scope)
        return _last_blocks_first(loops) if self._is_uneven else loops

    def _warp_tile(self, around: Sequence[Loop], state: NestState) -> Stmt:
        _, terms = self._guards_and_terms(around, state, [self._value])
        (value,) = terms(state.scope.over([*around, *self._replaced.loops]))
        rows, columns, depth = self._inner = self._ordered(around, state.scope, value)
        self._top, self._total = (self._fragment(x, FLOAT32, [rows]) for x in ("top", "total"))
        self._acc = self._fragment("acc", FLOAT32, [rows, columns])

        steps, position = self._visible(around[0], [rows, depth], state.scope)
        seen = [x for x in (*state.guards, *self._masks) if columns.var not in x.variables]
        parts = [substitute(x, {around[0].var: position}) for x in (self._score, value, *seen)]
        step = partial(self._step, parts[0], parts[1], parts[2:])

        unscale = 2.0**-_HEADROOM if self._narrow is FLOAT16 else 1.0
        results = self._results([self._top, self._total * unscale, self._acc * unscale])
        outputs = NestState(state.scope, self._spatial(state.guards))
        anywhere, zero = NestState(state.scope), arith.const(0, FLOAT32)
        body = [
            _each([rows], self._top, LOWEST, anywhere),
            _each([rows], self._total, zero, anywhere),
            _each([rows, columns], self._acc, zero, anywhere),
            nest([steps], anywhere, step, self._decorate),
            by_warp([rows, columns], partial(assign, self._outputs, results), outputs),
        ]
        return block(body, allocations(self._top, self._total, self._acc))

    def _step(self, score: Expr, value: Expr, seen: Sequence[Expr], at: NestState) -> Stmt:
        """Adds one tile of terms. A term counts only where all of `seen` hold."""
        rows, columns, depth = self._inner
        tile, top, total, acc = [rows, depth], self._top, self._total, self._acc
        x = self._fragment("scores", FLOAT32, tile)
        peak, scale = (self._fragment(name, FLOAT32, [rows]) for name in ("peak", "scale"))
        pieces = [self._fragment("weights", self._narrow, tile) for _ in range(self._pieces)]

        score = simplify(score, at.scope.over(tile).assume(arith.all_of(seen)))
        bounds = ((form := slack(test)) and least(form, tile, at.scope) for test in seen)
        is_whole = arith.all_of(at_least_zero(bound) if bound else FALSE for bound in bounds)
        masked = arith.guarded(seen, score, HIDDEN)
        # As data, so that a last tile with one row does not lose the variable that picks its lane.
        is_whole = simplify(is_whole, at.scope).astype(INT32).equal(1)
        steps = [
            branch(is_whole, _each(tile, x, score, at), _each(tile, x, masked, at)),
            _each([rows], peak, top, at),
            _each(tile, peak, Apply(Op.MAX, (peak, x)), at),
            _each([rows], scale, _exp(top - peak, 0), at),
            _each([rows], top, peak, at),
            _each([rows], total, total * scale, at),
            _each([rows, columns], acc, acc * scale, at),
            _each(tile, x, _exp(x - top, _HEADROOM * (self._narrow is FLOAT16)), at),
            _each(tile, total, Apply(Op.ADD, (total, x)), at),
        ]
        rest, added = x, acc
        for held in pieces:
            piece = rest if held is pieces[-1] else _truncated(rest, self._narrow)
            steps.append(_each(tile, held, piece.astype(self._narrow), at))
            rest, added = rest - piece, added + held.astype(FLOAT32) * value  # type: ignore[assignment]
        product = partial(assign, [acc], [added])
        steps.append(by_warp(self._inner, product, at, self._replaced.intrinsic.name))
        return block(steps, allocations(x, peak, scale, *pieces))

    @property
    def _pieces(self) -> int:
        """Two float16 have 22 bits. Two bfloat16 have 16, which is enough for a 16-bit result."""
        if not self._narrow.is_half:
            return 1
        return 2 if self._narrow is FLOAT16 or all(x.type.is_half for x in self._outputs) else 3

    def _visible(self, steps: Loop, tile: Sequence[Loop], scope: Scope) -> tuple[Loop, Expr]:
        """Returns a loop over the `steps` that the block's mask leaves, and its place in those."""
        inside = scope.uniform.inside(steps)
        tests = (weakened(mask, [*scope.threads, *tile], inside) for mask in self._masks)  # type: ignore[list-item]
        low, high = range_under(arith.all_of(tests), steps.var)
        first = ZERO if low is None else arith.maximum(low, 0)
        end = steps.extent if high is None else arith.minimum(high + 1, steps.extent)
        self._is_uneven = high is not None
        count = simplify(end - first, scope.uniform)
        loop = replace(steps, var=Var(INDEX, steps.var.name), extent=count)
        return loop, simplify(first, scope.uniform) + loop.var

    def _ordered(self, around: Sequence[Loop], scope: Scope, value: Expr) -> list[Loop]:
        """Returns the replaced loops as rows, columns and depth, or refuses them."""
        replaced, scope = self._replaced, scope.over([*around, *self._replaced.loops])
        varying = simplify(self._score, scope).variables
        tile = [x for x in replaced.loops if x.axis.reduces or x.var in varying]
        term = self._fragment("weights", self._narrow, tile).astype(FLOAT32) * value
        axes, given = replaced.as_axes([term], scope)
        order = matching_order(replaced.intrinsic, axes, self._sum, given)
        if len(around) != 1 or len(self._outputs) > 1 or not self._narrow.is_float:
            replaced.refuse("it needs a product of floats, with one reduce loop just outside it.")
        if "tf32" in replaced.intrinsic.name:
            replaced.refuse("its weights are not laid out for TF32.", 'Use "float32".')
        if order is None or replaced.loops[order[1]].var in varying:
            advice = "Give the values whole tiles with s.pack, in shared memory."
            replaced.refuse_mismatch(self._sum, given, advice)
        return [replaced.loops[n] for n in order]


def _each(loops: Sequence[Loop], element: Load, value: Expr, at: NestState) -> Stmt:
    return by_warp(loops, partial(assign, [element], [value]), at)


def _exp(x: Expr, exponent: int) -> Expr:
    """Returns `exp(x) * 2 ** exponent` for x <= 0, to about the rounding error of x itself."""
    power = x * math.log2(math.e)
    power = power + exponent if exponent else power
    return arith.select(power < -126, 0, Apply(Op.EXP2, (power,)))


def _truncated(x: Expr, half: DType) -> Expr:
    """Returns the leading bits of `x`, as many as a `half` has."""
    dropped = 13 if half is FLOAT16 else 16
    return arith.bitcast(arith.bitcast(x, INT32) & -(1 << dropped), FLOAT32)


def _last_blocks_first(stmt: Stmt) -> Stmt:
    """Reverses the loops over blocks. The longest then start first, and none ends alone."""
    if not (isinstance(stmt, For) and stmt.kind in BLOCKS):
        return stmt if isinstance(stmt, For) else map_parts(stmt, _last_blocks_first)
    mirrored = {stmt.var: stmt.extent - 1 - stmt.var}
    body = map_expressions(_last_blocks_first(stmt.body), lambda e: substitute(e, mirrored))
    return replace(stmt, body=body)
