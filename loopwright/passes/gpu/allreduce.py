"""Lowers a reduction across threads: it combines their totals, and gives each the result.

A *row* is the threads that differ only in threadIdx.x, and a *segment* is the part of a row in one
warp. Warp shuffles first reduce each segment into its first thread. If there are several segments,
they are then combined through shared memory. Rows may have any length, so they may straddle warps,
and the last warp may be partial.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

from loopwright import dtypes, ir
from loopwright.dtypes import INDEX, INT32, UINT16
from loopwright.ir import arith
from loopwright.ir.expr import TRUE, ZERO, Expr, as_int, index
from loopwright.ir.stmt import THREADS, LoopKind, Stmt, block, branch, section
from loopwright.ir.visit import statements, substitute
from loopwright.passes.gpu.launches import Launch
from loopwright.target.gpus import WARP

_UINT32 = dtypes.parse("uint32")


def allreduce(launch: Launch, extents: Mapping[LoopKind, Expr], add: Stmt, copy_back: Stmt) -> Stmt:
    """Returns the code that reduces the totals of the threads within `extents`.

    `add` combines a partial result into a thread's totals, and `copy_back` copies the totals to the
    partial result. The totals of threads outside `extents` stay the identity.
    """
    counts = {kind: as_int(extent) or 0 for kind, extent in extents.items()}
    reduction = _AllReduce(launch, counts, add, copy_back)
    steps = [branch(arith.all_of(launch.position(x) < n for x, n in counts.items()), add)]
    steps += reduction.reduce_segments() if LoopKind.THREAD_X in counts else []
    is_done = set(counts) == {LoopKind.THREAD_X} and not reduction.spans_warps
    steps += [reduction.broadcast() if is_done else reduction.combine_in_shared_memory()]
    return section(ir.Role.ACROSS_THREADS, block(steps))


class _AllReduce:
    def __init__(self, launch: Launch, counts: dict[LoopKind, int], add: Stmt, back: Stmt) -> None:
        self._launch, self._counts, self._add = launch, counts, add
        copies = [x for x in statements(back) if isinstance(x, ir.Store)]
        self._parts = [ir.Load(copy.target, copy.indices) for copy in copies]
        self._totals = [copy.value for copy in copies if isinstance(copy.value, ir.Load)]
        self._x, self._width = launch.position(LoopKind.THREAD_X), launch.block[0]
        self._lane = launch.thread % WARP
        self.spans_warps = WARP % self._width != 0 and launch.threads > WARP

    def reduce_segments(self) -> list[Stmt]:
        is_regular = self._width % WARP == 0 or WARP % self._width == 0
        steps = []
        for power in reversed(range((min(self._counts[LoopKind.THREAD_X], WARP) - 1).bit_length())):
            offset = index(1 << power)
            steps += _assign(self._parts, self._shuffled_totals("__shfl_down_sync", offset))
            # In a regular row, what comes from outside the segment never reaches its first thread.
            is_inside = (self._x + offset < self._width) & (self._lane + offset < WARP)
            steps.append(branch(TRUE if is_regular else is_inside, self._add))
        return steps

    def broadcast(self) -> Stmt:
        first = self._lane - self._x
        return block(_assign(self._totals, self._shuffled_totals("__shfl_sync", first)))

    def combine_in_shared_memory(self) -> Stmt:
        launch, counts = self._launch, self._counts
        _, y, z = map(launch.position, THREADS)
        is_writer: Expr = TRUE
        own, slots = self._x, self._width
        if LoopKind.THREAD_X in counts:
            is_writer = self._x.equal(0) | (self._lane.equal(0) & self.spans_warps)
            own = launch.thread // WARP - (launch.thread - self._x) // WARP
            slots = -(-self._width // WARP) + (self.spans_warps and self._width % WARP != 0)
            counts = {**counts, LoopKind.THREAD_X: slots}
        shape = tuple(map(index, (launch.block[2], launch.block[1], slots)))
        buffers = [
            ir.Buffer(f"{x.source.name}.parts", x.type, shape, memory=ir.Memory.SHARED)
            for x in self._totals
        ]
        writes = _assign([ir.Load(x, (z, y, own)) for x in buffers], self._totals)

        turn = ir.Var(INDEX, "part")
        rest, point = turn + 1, [own, y, z]
        for n, kind in enumerate(THREADS):
            if kind in counts:
                rest, point[n] = rest // counts[kind], rest % counts[kind]
        others = [ir.Load(buffer, tuple(reversed(point))) for buffer in buffers]
        step = block([*_assign(self._parts, others), self._add])
        if LoopKind.THREAD_X in counts and self.spans_warps and self._width % WARP:
            start = (point[2] * launch.block[1] + point[1]) * self._width
            step = branch((start // WARP + point[0]) * WARP < start + self._width, step)
        publish = section(ir.Role.COOPERATIVE, branch(is_writer, block(writes)))
        take_first = _assign(self._totals, (substitute(x, {turn: ZERO - 1}) for x in others))
        add_rest = ir.For(turn, index(prod(counts.values()) - 1), LoopKind.SERIAL, step)
        return block([publish, *take_first, add_rest], map(ir.Allocation, buffers))

    def _shuffled_totals(self, function: str, where: Expr) -> Iterator[Expr]:
        """Yields another lane's totals, read by the warp shuffle `function` with `where`."""
        whole, rest = divmod(self._launch.threads, WARP)
        full, partial = (arith.const((1 << lanes) - 1, _UINT32) for lanes in (WARP, rest or WARP))
        mask = arith.select(self._launch.thread < whole * WARP, full, partial)
        for total in self._totals:
            value = arith.bitcast(total, UINT16) if total.type.is_half else total
            wide = value if value.type.bits >= 32 else arith.cast(value, INT32)
            moved = arith.cast(ir.Call(wide.type, function, "", (mask, wide, where)), value.type)
            yield arith.bitcast(moved, total.type)


def _assign(targets: Sequence[ir.Load], values: Iterable[Expr]) -> list[Stmt]:
    return [ir.Store(x.source, x.indices, value) for x, value in zip(targets, values, strict=True)]
