"""Builds the loops of a reduction, with its innermost part accumulated in registers.

The *tile* starts at the outermost reduce loop inside which every spatial loop is unrolled or
vectorized. With loops `ko, i, ki, j` and `j` vectorized, it starts at `ki`:

    for ko, for i:
        acc = registers(float32[16])
        for j: acc[j] = 0
        for ki, for j: acc[j] += A[i, k] * B[k, j]
        for j: C[i, j] = acc[j] if ko == 0 else C[i, j] + acc[j]

A blocked reduction thus stays in registers, and needs no pass to clear the output. Where `acc` or
the running totals would add many terms in a row, `summation` makes the sum a compensated one.

A vectorized reduce loop in the tile adds a dimension to `acc`, which a tree reduction combines at
the end. So does a reduce loop that is bound to threads, and each thread holds one element of that.

On a CPU, a mask such as `k <= i` becomes a guard, and so the range of a loop. A mask of the outputs
alone, such as `j <= i`, skips the tiles that it hides whole, and the others are computed whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf, prod
from typing import Any

from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import ONE, TRUE, ZERO, Call, Expr, Load, Reduce, Var, as_int, index
from loopwright.ir.linear import Linear
from loopwright.ir.masks import unmasked
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Allocation, Buffer, LoopKind, Role, Stmt, block, branch, section
from loopwright.ir.visit import (
    combine,
    is_check,
    is_slow,
    loads,
    nodes,
    rewrite_loads,
    substitute,
    with_totals,
)
from loopwright.schedule.lowering.domain import Domain, Loop
from loopwright.schedule.lowering.nest import Decorate, NestState, assign, nest, weakened
from loopwright.schedule.lowering.summation import Summation
from loopwright.schedule.lowering.tails import by_rows_left, last_rows
from loopwright.schedule.primitives.stage import MAX_REDUCED_LANES

MAX_TILE = 512  # elements: 32 registers of 16 lanes
_MANY_ROUNDS, _FEW_OUTPUTS = 16, 8192

Values = Sequence[Expr]


class Reduction:
    """Lowers a stage whose `body` holds `reduce`, and is stored in `outputs` over `domain`."""

    def __init__(
        self,
        domain: Domain,
        outputs: Sequence[Load],
        body: Values,
        reduce: Reduce,
        summation: Summation,
        decorate: Decorate,
        is_on_gpu: bool,
    ) -> None:
        self._domain, self._outputs, self._body, self._reduce = domain, outputs, body, reduce
        self._summation, self._is_on_gpu = summation, is_on_gpu
        self._decorate, self._combine = decorate, partial(combine, reduce.combiner)
        self._reducing = {loop.var for loop in domain.loops if loop.axis.reduces}
        masks, terms = ([], reduce.values) if is_on_gpu else unmasked(reduce)
        masks = [substitute(mask, domain.point) for mask in masks]
        self._terms = [substitute(value, domain.point) for value in terms]
        self._output_masks = self._spatial(masks)
        self._term_masks = [mask for mask in masks if mask not in set(self._output_masks)]

    def build(self, scope: Scope) -> Stmt:
        loops = self._domain.loops
        first = next((n for n, loop in enumerate(loops) if loop.axis.reduces), len(loops))
        outer, inner = loops[:first], loops[first:]
        return self._each_output(outer, inner, scope, partial(self._reduce_over, inner))

    def _each_output(
        self,
        outer: Sequence[Loop],
        inner: Sequence[Loop],
        scope: Scope,
        do: Callable[[NestState], Stmt],
    ) -> Stmt:
        # An element with no terms is stored all the same, so the terms' guards stay inside it.
        of_elements = self._spatial(self._domain.guards)
        of_terms = [guard for guard in self._domain.guards if guard not in set(of_elements)]

        def element(at: NestState) -> Stmt:
            return do(NestState(at.scope, [*at.guards, *of_terms, *self._term_masks]))

        return nest(outer, NestState(scope, of_elements), element, self._decorate, later=inner)

    def _reduce_over(self, loops: Sequence[Loop], state: NestState) -> Stmt:
        """Builds the nest from the first reduce loop inwards."""
        start = 0 if _threads(loops) else self._tile_start(loops)  # threads combine only once
        lanes = _lanes(loops[start:]) if start is not None else []
        loops = [
            replace(x, kind=LoopKind.SERIAL) if _is_across_lanes(x) and x not in lanes else x
            for x in loops
        ]
        if start == 0:
            return self._tile(loops, state, lambda acc: self._finish(loops, state, acc))

        blocks, tile, held = loops[:start], loops[len(loops[:start]) :], _spatial(loops)
        is_long = self._summation.is_long(_reducing(blocks), state.scope, _reducing(tile))
        is_apart = is_long or self._is_scattered(loops) or self._is_contended(blocks, held)
        is_in_place = self._has_no_epilogue() and not is_apart  # running totals are in the outputs
        buffers = [] if is_in_place else self._buffers("total", held, False)
        totals = _elements(buffers, held) if buffers else self._outputs
        steps = []
        if start is None or is_long or not self._first_block_always_runs():
            where = NestState(state.scope) if is_long else state  # carries ignore the guards
            steps.append(self._each_element(loops, where, totals, self._reduce.combiner.identity))
        is_first = arith.all_of(loop.var.equal(0) for loop in _reducing(blocks))
        is_first &= not steps

        def add_block(at: NestState) -> Stmt:
            def merge(acc: Values) -> Stmt:
                return branch(
                    simplify(is_first, at.scope),
                    self._each_element(tile, at, totals, acc),
                    self._each_element(tile, at, totals, self._combine(totals, acc)),
                )

            if start is None:
                return assign(totals, self._combine(totals, self._masked(self._terms)), at)
            return self._tile(tile, at, merge)

        add_terms = partial(nest, blocks, state, add_block, later=tile)
        if is_long:
            parts = totals, held, [*blocks, *_spatial(tile)], state.scope, add_terms
            add_terms = partial(self._summation.with_carries, *parts)
        steps.append(add_terms(self._decorate))
        if buffers:
            steps.append(self._finish(loops, state, totals))
        return block(steps, map(Allocation, buffers))

    def _tile(self, loops: Sequence[Loop], state: NestState, use: Callable[[Values], Stmt]) -> Stmt:
        """Reduces over `loops` into accumulators, and passes them to `use`."""
        held = [*_spatial(loops), *_threads(loops), *_lanes(loops)]
        buffers = self._buffers("acc", held, True)
        acc = _elements(buffers, held)
        identity, anywhere = self._reduce.combiner.identity, NestState(state.scope)
        steps = [nest(held, anywhere, partial(assign, acc, identity), self._decorate)]
        chain = [x for x in loops if x not in held]

        def add_all(own: Sequence[Loop], scope: Scope) -> Stmt:
            add_terms = partial(self._add_terms, own, acc, NestState(scope, state.guards))
            if not self._summation.is_long(chain, scope):
                return add_terms(self._decorate)
            adding = self._summation.with_carries(
                acc, held, loops, scope, add_terms, self._decorate
            )
            if any(begin.reads for begin in self._reduce.begins):  # most ragged rows are short
                return branch(self._summation.is_short(chain), add_terms(self._decorate), adding)
            return adding

        has_versions = self._can_overhang(state) and not (self._is_on_gpu or _lanes(loops))
        overhang = self._spatial(state.guards) if has_versions else []
        adding = by_rows_left(loops, overhang, state.scope, add_all)
        steps.append(branch(self._is_seen(loops, state), adding))
        if _lanes(loops):
            steps += self._fold(acc, held, anywhere)
            acc = [_at(element, ZERO) for element in acc]
        if _threads(loops):
            totals = self._buffers("total", _spatial(loops), True)
            own, acc, buffers = acc, _elements(totals, _spatial(loops)), [*buffers, *totals]
            steps += [self._fold_threads(own, acc, loops, anywhere)]
        return block([*steps, use(self._masked(acc))], map(Allocation, buffers))

    def _add_terms(
        self, loops: Sequence[Loop], acc: Sequence[Load], state: NestState, decorate: Decorate
    ) -> Stmt:
        """Builds the `loops` of a tile, which combine its terms into `acc`."""
        tested, terms = self._guards_and_terms(loops, state, self._terms)

        def update(at: NestState) -> Stmt:
            own = terms(at.scope) if self._can_overhang(state) else self._masked(self._terms)
            return assign(acc, self._combine(acc, own), at)

        return nest(loops, tested, update, decorate)

    def _tile_start(self, loops: Sequence[Loop]) -> int | None:
        """Returns the position of the loop at which the register tile starts, if one fits."""
        for start, loop in enumerate(loops):
            inside = [x for x in _spatial(loops[start:]) if not x.kind.is_bound]
            sizes = [
                as_int(x.extent) if x.kind.is_expanded or x.extent is ONE else None
                for x in (*inside, *_lanes(loops[start:]))
            ]
            known = [size for size in sizes if size is not None]
            if loop.axis.reduces and len(known) == len(sizes) and prod(known) <= MAX_TILE:
                return start
        return None if loops else 0

    def _guards_and_terms(
        self, loops: Sequence[Loop], state: NestState, values: Values
    ) -> tuple[NestState, Callable[[Scope], Values]]:
        """Returns the guards that a tile must test, and a function that gives `values` in a scope.

        Where a tile overhangs the output, its spare accumulators are computed anyway, and
        discarded. So the hot loop tests, or clamps, only the loads that would go out of range.
        """
        can_overhang = self._can_overhang(state)
        overhang = self._spatial(state.guards) if can_overhang else []
        rows = (
            {} if self._is_on_gpu else last_rows(loops, self._domain.loops, overhang, state.scope)
        )

        def terms(scope: Scope) -> Values:
            if not (can_overhang and (overhang or self._output_masks)):
                return values
            scope = scope.assume(simplify(self._domain.facts, scope))
            is_inside = simplify(arith.all_of(overhang), scope)
            if is_inside is TRUE and not self._output_masks:  # as in a tile of the rows left
                return [simplify(term, scope) for term in values]
            exact = scope.assume(is_inside)
            in_range = partial(_in_range, rows=rows, scope=state.scope.over(loops))
            safe = (rewrite_loads(simplify(term, exact), in_range) for term in values)
            return [simplify(term, scope) for term in safe]

        return NestState(state.scope, [x for x in state.guards if x not in set(overhang)]), terms

    def _masked(self, values: Values) -> Values:
        """Returns `values`, with the identity for each output that a mask hides."""
        shown = arith.all_of(self._output_masks)
        pairs = zip(values, self._reduce.combiner.identity, strict=True)
        return [arith.select(shown, value, identity) for value, identity in pairs]

    def _is_seen(self, tile: Sequence[Loop], state: NestState) -> Expr:
        """Returns a test that fails only if the masks hide all the outputs of a tile."""
        tests = (weakened(mask, _spatial(tile), state.scope) for mask in self._output_masks)
        return arith.all_of(tests)

    def _fold(self, acc: Sequence[Load], held: Sequence[Loop], state: NestState) -> Iterator[Stmt]:
        """Combines the vector lanes, the last loop of `held`, into lane 0 by a tree reduction."""
        *spatial, lanes = held
        count = as_int(lanes.extent) or 0
        while count > 1:
            kept = 1 << (count - 1).bit_length() - 1
            values = self._combine(acc, [_at(x, lanes.var + kept) for x in acc])
            loops = [*spatial, replace(lanes, extent=index(count - kept))]
            yield nest(loops, state, partial(assign, acc, values), self._decorate)
            count = kept

    def _fold_threads(
        self, parts: Sequence[Load], totals: Sequence[Load], loops: Sequence[Loop], state: NestState
    ) -> Stmt:
        """Builds the all-reduce of each thread's `parts` into `totals`, which all threads get."""
        add = partial(assign, totals, self._combine(totals, parts))

        def hand_back(at: NestState) -> Stmt:
            return block(assign([x], [y], at) for x, y in zip(parts, totals, strict=True))

        def element(at: NestState) -> Stmt:
            steps = (nest(_threads(loops), at, step) for step in (add, hand_back))
            across = section(Role.ACROSS_THREADS, block(steps))
            return block([assign(totals, self._reduce.combiner.identity, at), across])

        return nest(_spatial(loops), state, element)

    def _finish(self, loops: Sequence[Loop], state: NestState, totals: Values) -> Stmt:
        """Builds the epilogue. A slow one reads a copy of the tile, so its vectors can be wider."""
        held, results = _spatial(loops), self._results(totals)
        is_in_registers = any(getattr(x.source, "is_accumulator", False) for x in loads(*totals))
        is_wide = bool(held) and held[-1].kind is LoopKind.VECTORIZED and not self._is_on_gpu
        if not (is_in_registers and is_wide and any(map(is_slow, nodes(*results)))):
            return self._each_element(loops, state, self._outputs, results)
        buffers = self._buffers("tile", held, False)
        tile = _elements(buffers, held)
        copy = nest(held, NestState(state.scope), partial(assign, tile, totals))
        parts: list[Any] = [*self._outputs, *self._results(tile), *self._spatial(state.guards)]
        is_bare = len(held) > 1 and self._domain.attached.isdisjoint(x.axis for x in held[-2:])
        if is_bare and _are_one_run(held[-2], held[-1], self._outputs[0]):
            outer, inner = held[-2:]
            both = replace(
                inner, var=Var(INDEX, inner.var.name), extent=outer.extent * inner.extent
            )
            point = {outer.var: both.var // inner.extent, inner.var: both.var % inner.extent}
            held, parts = [*held[:-2], both], [substitute(x, point) for x in parts]
        count = len(self._outputs)
        store = partial(assign, parts[:count], parts[count : 2 * count])
        stores = nest(held, NestState(state.scope, parts[2 * count :]), store, self._decorate)
        return block([copy, stores], map(Allocation, buffers))

    def _results(self, totals: Values) -> Values:
        """Returns the stage's values, with `totals` in place of its reduction."""
        return [substitute(with_totals(value, totals), self._domain.point) for value in self._body]

    def _each_element(
        self, loops: Sequence[Loop], state: NestState, targets: Sequence[Load], values: Values
    ) -> Stmt:
        """Stores `values` in `targets`, in a nest of only the spatial loops among `loops`."""
        state = NestState(state.scope, self._spatial(state.guards))
        return nest(_spatial(loops), state, partial(assign, targets, values), self._decorate)

    def _buffers(self, role: str, loops: Sequence[Loop], is_accumulator: bool) -> list[Buffer]:
        extents = tuple(loop.extent for loop in loops)
        name = f"{self._outputs[0].source.name}.{role}"
        return [Buffer(name, term.type, extents, is_accumulator) for term in self._terms]

    def _spatial(self, guards: Values) -> list[Expr]:
        return [guard for guard in guards if guard.variables.isdisjoint(self._reducing)]

    def _has_no_epilogue(self) -> bool:
        results = [x.index if isinstance(x, Reduce) else None for x in self._body]
        return results == list(range(len(self._terms)))

    def _is_scattered(self, loops: Sequence[Loop]) -> bool:
        """Whether the innermost loop is vectorized, but not along the output's last dimension."""
        last = loops[-1]
        is_vector = last.kind is LoopKind.VECTORIZED and not last.axis.reduces
        return is_vector and not any(last.var in i.variables for i in self._outputs[0].indices[-1:])

    def _is_contended(self, blocks: Sequence[Loop], held: Sequence[Loop]) -> bool:
        """Whether threads update a few outputs so often that they fight over cache lines."""
        is_parallel = any(x.kind is LoopKind.PARALLEL for x in self._domain.loops if x not in held)
        rounds = prod(as_int(x.extent) or _MANY_ROUNDS for x in _reducing(blocks))
        size = prod(as_int(x.extent) or inf for x in held)
        return is_parallel and rounds >= _MANY_ROUNDS and size <= _FEW_OUTPUTS

    def _first_block_always_runs(self) -> bool:
        return not self._term_masks and all((as_int(n) or 0) > 0 for n in self._reduce.extents)

    def _can_overhang(self, state: NestState) -> bool:
        """Whether it is safe to evaluate the terms for a tile's elements past the output's edge."""
        checks = (isinstance(x, Call) or is_check(x) for x in nodes(*self._terms))
        return not any(checks) and not any(guard.reads for guard in state.guards)


def _spatial(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if not loop.axis.reduces]


def _reducing(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if loop.axis.reduces]


def _threads(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if loop.axis.reduces and loop.kind.is_bound]


def _is_across_lanes(loop: Loop) -> bool:
    return loop.axis.reduces and loop.kind is LoopKind.VECTORIZED


def _lanes(loops: Sequence[Loop]) -> list[Loop]:
    """Returns the vectorized reduce loop whose lanes keep separate totals, as `[loop]` or `[]`."""
    short = [x for x in loops if 0 < (as_int(x.extent) or 0) <= MAX_REDUCED_LANES]
    return list(filter(_is_across_lanes, short))[-1:]


def _at(element: Load, lane: Expr) -> Load:
    return Load(element.source, (*element.indices[:-1], lane))


def _elements(buffers: Sequence[Buffer], loops: Sequence[Loop]) -> Sequence[Load]:
    return [Load(buffer, tuple(loop.var for loop in loops)) for buffer in buffers]


def _are_one_run(outer: Loop, inner: Loop, element: Load) -> bool:
    """Whether an unrolled loop and the vector inside it cover consecutive elements."""
    form = Linear.of(element.indices[-1]) if element.indices else Linear({})
    steps = form.stride(outer.var), form.stride(inner.var)
    return outer.kind is LoopKind.UNROLLED and steps == (as_int(inner.extent), 1)


def _in_range(load: Load, rows: Mapping[Var, Expr], scope: Scope) -> Expr:
    """Returns `load`, at the last of the `rows` or else as zero where it would be out of range.

    `scope` must hold for every row, since a spare row takes the place of another.
    """
    is_inside = simplify(arith.in_bounds(load), scope)
    own = {var: last for var, last in rows.items() if var in is_inside.variables}
    return substitute(arith.guarded([is_inside], load), own)
