"""Says which thread holds which element of a *fragment*, a tile in the registers of a warp.

The tensor cores fix the layout. A fragment is made of matrices of 8 x 8. In each, lane l has row
`l // 4`, and the two columns from `l % 4 * 2`. A warp takes 16 rows at a time, and the four warps
of a group take 64. A fragment with only rows is repeated in the four lanes of each row.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from loopwright import dtypes, ir
from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, Source, as_int, index
from loopwright.ir.stmt import LoopKind, Stmt
from loopwright.ir.visit import accesses, statements
from loopwright.passes.gpu.launches import Launch
from loopwright.target.gpus import WARP


class Counter(NamedTuple):
    """A loop that is yet to be built, over the registers of one thread."""

    var: ir.Var
    extent: int

    @staticmethod
    def to(count: int, name: str) -> Counter:
        return Counter(ir.Var(INDEX, name), count)


def unrolled(counters: Sequence[Counter], body: Stmt) -> Stmt:
    for var, count in reversed(counters):
        body = ir.For(var, index(count), LoopKind.UNROLLED, body)
    return body


def vectorized(counter: Counter, body: Stmt) -> Stmt:
    return ir.For(counter.var, index(counter.extent), LoopKind.VECTORIZED, body)


def shuffled(function: str, value: Expr, where: Expr) -> Expr:
    """Returns another lane's `value`, by one of CUDA's shuffles among all 32."""
    everyone = arith.const(2**WARP - 1, dtypes.parse("uint32"))
    return ir.Call(value.type, function, "", (everyone, value, where))


def nest_in(section: ir.Section) -> tuple[list[Counter], Stmt]:
    """Returns the loops of a warp's section, over rows, columns and depth, and their body."""
    loops, body = [], section.body
    while isinstance(body, ir.For) and (count := as_int(body.extent)):
        loops.append(Counter(body.var, count))
        body = body.body
    if not loops:
        raise ScheduleError(f"a warp cannot share this code:\n{section}")
    return loops, body


class Lanes:
    """The fragments of one kernel. `buffers` maps each to the part that a thread has."""

    def __init__(self, launch: Launch) -> None:
        thread = launch.position(LoopKind.THREAD_X)
        self.lane, self._warp = thread % WARP, thread // WARP
        self.band = 16 * (launch.block[0] // WARP)  # the rows that the threads take at a time
        self.buffers: dict[Source, ir.Buffer] = {}
        self._dimensions: dict[Source, list[int]] = {}  # those of the rows, and of any columns
        for stmt in statements(launch.body):
            if isinstance(stmt, ir.Section) and stmt.takes_a_warp:
                loops, body = nest_in(stmt)
                for element in fragments_in(body):
                    self._lay_out(element, loops)

    def first_row(self, band: Expr) -> Expr:
        """Returns the first of this warp's 16 rows in a band."""
        return band * self.band + self._warp * 16

    def is_by_rows(self, element: ir.Load) -> bool:
        return len(self._dimensions[element.source]) == 1

    def register(
        self, element: ir.Load, band: Expr, half: Expr, matrix: Expr, nth: Expr
    ) -> ir.Load:
        """Returns the `nth` of a thread's two elements, in a `matrix` of one `half` of 16 rows."""
        dimensions = self._dimensions[element.source]
        others = (i for n, i in enumerate(element.indices) if n not in dimensions)
        own = (band, half) if self.is_by_rows(element) else (band, matrix, half, nth)
        return ir.Load(self.buffers[element.source], (*others, *own))

    def first_register(self, element: ir.Load, band: Expr = ZERO, matrix: Expr = ZERO) -> ir.Load:
        return self.register(element, band, ZERO, matrix, ZERO)

    def _lay_out(self, element: ir.Load, loops: Sequence[Counter]) -> None:
        """Notes the layout that an access implies, or refuses one that reads another lane."""
        buffer, positions = element.source, {i: n for n, i in enumerate(element.indices)}
        assert isinstance(buffer, ir.Buffer)
        used = [x for x in loops if x.var in element.variables]
        dimensions = [positions.get(x.var, -1) for x in used]
        is_plain = used[:1] == loops[:1] and len(used) <= 2 and -1 not in dimensions
        if not is_plain or self._dimensions.setdefault(buffer, dimensions) != dimensions:
            refuse(buffer)
        bands, matrices = ceil(used[0].extent / self.band), ceil(used[-1].extent / 8)
        others = (x for n, x in enumerate(buffer.extents) if n not in dimensions)
        extents = (*others, *map(index, (bands, matrices, 2, 2) if used[1:] else (bands, 2)))
        own = replace(buffer, extents=extents, memory=ir.Memory.PRIVATE)
        if self.buffers.setdefault(buffer, own).size is not own.size:
            refuse(buffer)


def fragments_in(root: Stmt) -> Iterator[ir.Load]:
    return (x for stmt in statements(root) for x in accesses(stmt) if is_fragment(x))


def is_fragment(element: ir.Load) -> bool:
    return isinstance(element.source, ir.Buffer) and element.source.memory is ir.Memory.FRAGMENT


def at(element: ir.Load, point: Mapping[ir.Var, Expr]) -> ir.Load:
    return ir.Load(element.source, tuple(ir.substitute(i, point) for i in element.indices))


def refuse(fragment: Source) -> None:
    raise ScheduleError(
        f"{fragment.name} is tensorized, so it is spread over the registers of a warp, and its "
        "reader does not take it tile for tile.\n"
        '  Merge it into its reader, or give it the scope "shared".'
    )
