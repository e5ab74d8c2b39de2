"""Turns the code that a warp runs on whole tiles into the code of one of its lanes.

    with by_warp():                            for half, matrix, nth in unrolled(2, 8, 2):
        for r, c in range(16, 64):      ->         X[0, matrix, half, nth] *= S[0, half]
            X[r, c] *= S[r]

`lanes` has the layout, and `products` selects the instructions for a matrix product.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import ceil

from loopwright import ir
from loopwright.dtypes import INDEX
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, index
from loopwright.ir.stmt import Function, Stmt, block
from loopwright.ir.visit import (
    elements_written,
    is_check,
    loads,
    map_accesses,
    map_expressions,
    statements,
)
from loopwright.passes.gpu.lanes import (
    Counter,
    Lanes,
    fragments_in,
    is_fragment,
    nest_in,
    refuse,
    shuffled,
    unrolled,
    vectorized,
)
from loopwright.passes.gpu.launches import Launch, map_launches
from loopwright.passes.gpu.products import product_instructions
from loopwright.passes.simplify import simplify
from loopwright.target import Target

_RUN = 8  # the columns that a lane stores at once, if they are narrow


def distribute_fragments(function: Function, target: Target) -> Function:
    """Gives each lane its share of the fragments, and of the work on them."""

    def distribute(launch: Launch) -> Stmt:
        lanes = Lanes(launch)

        def visit(stmt: Stmt) -> Stmt:
            if isinstance(stmt, ir.Section) and stmt.takes_a_warp:
                assert target.gpu
                if stmt.is_intrinsic:
                    return product_instructions(stmt, lanes, target.gpu)
                return _Tile(stmt, lanes).code()
            stmt = ir.map_parts(stmt, visit)
            if not isinstance(stmt, ir.Block):
                return stmt
            own = (lanes.buffers.get(x.buffer, x.buffer) for x in stmt.allocations)
            return block(stmt.body, map(ir.Allocation, own))

        body = visit(launch.body)
        for stray in fragments_in(body):
            refuse(stray.source)
        return body

    if not any(isinstance(x, ir.Section) and x.takes_a_warp for x in statements(function.body)):
        return function
    return simplify(map_launches(function, distribute))


class _Tile:
    """A loop over rows, perhaps with a loop over columns inside, for a warp to share."""

    def __init__(self, section: ir.Section, lanes: Lanes) -> None:
        self._lanes, ((rows, *self._columns), self._body) = lanes, nest_in(section)
        self._band = Counter.to(ceil(rows.extent / lanes.band), "band")
        self._half = Counter.to(min(rows.extent // 8, 2), "half")
        row = lanes.first_row(self._band.var) + self._half.var * 8 + lanes.lane // 4
        self._point = {rows.var: row}

    def code(self) -> Stmt:
        written = list(elements_written(self._body))
        # The pairs of four lanes would fill only half a sector of memory.
        is_narrow = not is_fragment(written[0]) and written[0].type.bytes == 2
        if not self._columns:
            row = self._at(self._body, ZERO, ZERO)
        elif is_fragment(written[0]) and self._lanes.is_by_rows(written[0]):
            row = self._reduction(written[0])
        elif self._columns[0].extent % (4 * _RUN) == 0 and is_narrow and not written[1:]:
            row = self._runs(written[0])
        else:
            row = self._pairs(self._body)
        return unrolled([self._band, self._half], row)

    def _pairs(self, body: Stmt) -> Stmt:
        """Returns the code for one row, two columns at a time."""
        matrix, nth = Counter.to(self._columns[0].extent // 8, "matrix"), Counter.to(2, "nth")
        column = matrix.var * 8 + self._lanes.lane % 4 * 2 + nth.var
        step = self._at(body, matrix.var, nth.var, column)
        return unrolled([matrix], vectorized(nth, step))

    def _runs(self, output: ir.Load) -> Stmt:
        """Returns the code for one row. Lanes swap their pairs, so each can store a whole run."""
        group, quarter = (
            Counter.to(self._columns[0].extent // (4 * _RUN), "group"),
            self._lanes.lane % 4,
        )
        pair, nth, lane = Counter.to(4, "pair"), Counter.to(2, "nth"), ir.Var(INDEX, "lane")
        run = ir.Buffer(
            f"{output.source.name}.run", output.type, (index(_RUN),), is_accumulator=True
        )

        def storing(stmt: Stmt, change: Callable[[ir.Store], Stmt]) -> Stmt:
            if isinstance(stmt, ir.Store):
                return change(stmt)
            return ir.map_parts(stmt, lambda x: storing(x, change))

        matrix = group.var * 4 + pair.var
        compute = storing(self._body, lambda x: ir.Store(run, (pair.var * 2 + nth.var,), x.value))
        stores = [x for x in statements(compute) if isinstance(x, ir.Store)]
        if all(map(is_fragment, loads(stores[0].value))) and not any(
            map(is_check, ir.nodes(stores[0].value))
        ):
            compute = stores[0]  # it needs no guards
        compute = self._at(compute, matrix, nth.var, matrix * 8 + quarter * 2 + nth.var)
        store = storing(self._body, lambda x: replace(x, value=ir.Load(run, (lane,))))
        store = self._at(store, ZERO, ZERO, (group.var * 4 + quarter) * _RUN + lane)
        steps = [
            unrolled([pair], vectorized(nth, compute)),
            ir.Instruction("transpose_words", (), (ir.Load(run, (ZERO,)),)),
            vectorized(Counter(lane, _RUN), store),
        ]
        return unrolled([group], block(steps, [ir.Allocation(run)]))

    def _reduction(self, total: ir.Load) -> Stmt:
        """Returns the code for `total = op(total, term)`. Four lanes share a row's terms."""
        assert isinstance(self._body, ir.Store) and isinstance(self._body.value, ir.Apply)
        op, (_, term) = self._body.value.op, self._body.value.operands
        buffer = ir.Buffer(f"{total.source.name}.part", total.type, ())
        part = ir.Load(buffer, ())
        others = (shuffled("__shfl_xor_sync", part, index(n)) for n in (1, 2))
        own = self._register(total, ZERO, ZERO)
        steps = [
            ir.Store(buffer, (), arith.identity(op, total.type)),
            self._pairs(ir.Store(buffer, (), arith.binary(op, part, term))),
            *(ir.Store(buffer, (), arith.binary(op, part, other)) for other in others),
            ir.Store(own.source, own.indices, arith.binary(op, own, part)),
        ]
        return block(steps, [ir.Allocation(buffer)])

    def _register(self, element: ir.Load, matrix: Expr, nth: Expr) -> ir.Load:
        return self._lanes.register(element, self._band.var, self._half.var, matrix, nth)

    def _at(self, body: Stmt, matrix: Expr, nth: Expr, column: Expr = ZERO) -> Stmt:
        """Returns `body` for one element of this lane."""
        point: Mapping[ir.Var, Expr] = self._point | {x.var: column for x in self._columns}
        body = map_accesses(body, lambda x: self._register(x, matrix, nth) if is_fragment(x) else x)
        return map_expressions(body, lambda e: ir.substitute(e, point))
