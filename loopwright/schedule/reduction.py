"""Builds the loops of a reduction, with its innermost part accumulated in registers.

The *tile* starts at the outermost reduce loop inside which every spatial loop is unrolled or
vectorized. With loops `ko, i, ki, j` and `j` vectorized, it starts at `ki`:

    for ko, for i:
        acc = registers(float32[16])
        for j: acc[j] = 0
        for ki, for j: acc[j] += A[i, k] * B[k, j]
        for j: C[i, j] = acc[j] if ko == 0 else C[i, j] + acc[j]

So blocking a reduction costs neither the registers nor a pass to clear the output, and long sums
are added block by block, which loses less to rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from loopwright.ir import arith
from loopwright.ir.expr import ONE, Apply, Call, Expr, Load, Op, Reduce, as_int
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Allocation, Buffer, Stmt, block, branch
from loopwright.ir.visit import nodes, rewrite, rewrite_loads, substitute
from loopwright.schedule.domain import Domain, Loop
from loopwright.schedule.nest import Decorate, Place, assign, nest

_LARGEST_TILE = 512  # elements: 32 registers of 16 lanes

Values = Sequence[Expr]


class Reduction:
    """`body`, which holds `reduce`, gives the values to store in `outputs` over `domain`."""

    def __init__(
        self,
        domain: Domain,
        outputs: Sequence[Load],
        body: Values,
        reduce: Reduce,
        decorate: Decorate,
    ) -> None:
        self._domain, self._outputs, self._body, self._reduce = domain, outputs, body, reduce
        self._decorate, self._combine = decorate, reduce.combiner
        self._terms = [substitute(value, domain.point) for value in reduce.values]
        self._reducing = {loop.var for loop in domain.loops if loop.axis.reduces}

    def build(self, scope: Scope) -> Stmt:
        loops = self._domain.loops
        first = next((n for n, loop in enumerate(loops) if loop.axis.reduces), len(loops))
        outer, inner = loops[:first], loops[first:]
        place = Place(scope, self._domain.guards)
        return nest(outer, inner, place, self._decorate, lambda at: self._reduce_over(inner, at))

    def _reduce_over(self, loops: Sequence[Loop], place: Place) -> Stmt:
        """All that happens from the first reduce loop on."""
        start = _tile_start(loops)
        if start == 0:
            return self._tile(loops, place, lambda acc: self._finish(loops, place, acc))

        # Running totals live in the outputs, unless an expression around the reduction follows.
        buffers = [] if self._is_bare() else self._buffers("total", loops, is_accumulator=False)
        totals = _elements(buffers, loops) if buffers else self._outputs
        identity = self._reduce.combiner.identity
        steps = []
        if start is None or not self._first_block_always_runs():
            steps.append(self._each_element(loops, place, totals, identity))
        if start is None:
            update = self._combine(totals, self._terms)
            steps.append(
                self._each_point(loops, place, lambda at: assign(totals, update, at.scope))
            )
        else:
            blocks, tile = loops[:start], loops[start:]
            is_first = arith.all_of(loop.var.equal(0) for loop in blocks if loop.axis.reduces)
            is_first &= not steps

            def add_block(at: Place) -> Stmt:
                def merge(acc: Values) -> Stmt:
                    return branch(
                        simplify(is_first, at.scope),
                        self._each_element(tile, at, totals, acc),
                        self._each_element(tile, at, totals, self._combine(totals, acc)),
                    )

                return self._tile(tile, at, merge)

            steps.append(nest(blocks, tile, place, self._decorate, add_block))
        if buffers:
            steps.append(self._finish(loops, place, totals))
        return block(steps, map(Allocation, buffers))

    def _tile(self, loops: Sequence[Loop], place: Place, use: Callable[[Values], Stmt]) -> Stmt:
        """Reduces over `loops` into accumulators, and gives them to `use`.

        Where a tile overhangs the output, its spare accumulators do their work all the same and are
        thrown away. So the loop that matters is tested only where a load would go out of range.
        """
        buffers = self._buffers("acc", loops, is_accumulator=True)
        acc = _elements(buffers, loops)
        overhang = self._spatial(place.guards) if self._can_overhang(place) else []
        tested = [guard for guard in place.guards if guard not in set(overhang)]

        def update(at: Place) -> Stmt:
            terms = self._terms
            if overhang:
                exact = at.scope.assume(simplify(arith.all_of(overhang), at.scope))
                terms = [rewrite_loads(simplify(term, exact), _or_zero) for term in terms]
            return assign(acc, self._combine(acc, terms), at.scope)

        clear = self._each_element(
            loops, Place(place.scope, []), acc, self._reduce.combiner.identity
        )
        work = self._each_point(loops, Place(place.scope, tested), update)
        return block([clear, work, use(acc)], map(Allocation, buffers))

    def _finish(self, loops: Sequence[Loop], place: Place, totals: Values) -> Stmt:
        """Stores the body, given the totals of the reduction in it."""

        def resolve(node: Expr) -> Expr:
            return totals[node.index] if isinstance(node, Reduce) else node

        values = [substitute(rewrite(value, resolve), self._domain.point) for value in self._body]
        return self._each_element(loops, place, self._outputs, values)

    def _each_point(self, loops: Sequence[Loop], place: Place, do: Callable[[Place], Stmt]) -> Stmt:
        return nest(loops, (), place, self._decorate, do)

    def _each_element(
        self, loops: Sequence[Loop], place: Place, targets: Sequence[Load], values: Values
    ) -> Stmt:
        """Assigns in a nest of just the spatial ones among `loops`."""
        place = Place(place.scope, self._spatial(place.guards))
        return self._each_point(
            _spatial(loops), place, lambda at: assign(targets, values, at.scope)
        )

    def _buffers(self, role: str, loops: Sequence[Loop], is_accumulator: bool) -> list[Buffer]:
        extents = tuple(loop.extent for loop in _spatial(loops))
        name = f"{self._outputs[0].source.name}.{role}"
        return [Buffer(name, term.type, extents, is_accumulator) for term in self._terms]

    def _spatial(self, guards: Values) -> list[Expr]:
        return [guard for guard in guards if guard.variables.isdisjoint(self._reducing)]

    def _is_bare(self) -> bool:
        results = [x.index if isinstance(x, Reduce) else None for x in self._body]
        return results == list(range(len(self._terms)))

    def _first_block_always_runs(self) -> bool:
        return all((as_int(extent) or 0) > 0 for extent in self._reduce.extents)

    def _can_overhang(self, place: Place) -> bool:
        """Whether the terms can be evaluated for elements that do not exist, without failing."""
        checks = (
            isinstance(x, Call) or (isinstance(x, Apply) and x.op is Op.CHECKED)
            for x in nodes(*self._terms)
        )
        return not any(checks) and not any(guard.reads for guard in place.guards)


def _spatial(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if not loop.axis.reduces]


def _elements(buffers: Sequence[Buffer], loops: Sequence[Loop]) -> Sequence[Load]:
    return [Load(buffer, tuple(loop.var for loop in _spatial(loops))) for buffer in buffers]


def _tile_start(loops: Sequence[Loop]) -> int | None:
    for start, loop in enumerate(loops):
        inside = _spatial(loops[start:])
        sizes = [
            as_int(x.extent) if x.kind.is_expanded or x.extent is ONE else None for x in inside
        ]
        known = [size for size in sizes if size is not None]
        if loop.axis.reduces and len(known) == len(sizes) and prod(known) <= _LARGEST_TILE:
            return start
    return None if loops else 0


def _or_zero(load: Load) -> Expr:
    inside = arith.in_range(load.indices, load.source.extents)
    return arith.select(inside, load, arith.const(0, load.type))
