"""Lays buffers out in memory: in row-major order, and on the stack or in a slot of the workspace.

Only small buffers go on the stack. Any other holds its slot from its first use to its last, and the
slot is then reused. So a long chain of stages needs only two slots. On a GPU, the workspace is in
device memory, and holds every buffer that passes from one kernel to another.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from loopwright import ir
from loopwright.dtypes import FLOAT64
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, Source, as_int, index
from loopwright.ir.limits import MAX_BUFFER_BYTES
from loopwright.ir.stmt import Function, Slot, Stmt, block
from loopwright.ir.visit import accesses, map_accesses, map_parts, statements
from loopwright.passes.simplify import simplify
from loopwright.target import Target

LARGEST_ON_STACK = 8 << 10
_STACK_BUDGET = 32 << 10  # the caller's thread may have a small stack
_ALIGNMENT, _GPU_ALIGNMENT = 64, 256
TOO_MANY_BYTES = 16 * MAX_BUFFER_BYTES  # more than the address space, so asking for it fails


def flatten(function: Function, target: Target) -> Function:
    """Gives every access a single index: its offset in row-major order."""
    return simplify(replace(function, body=map_accesses(function.body, _flat)))


def _flat(element: ir.Load) -> ir.Load:
    if len(element.indices) == 1:
        return element
    offset: Expr = ZERO
    for position, extent in zip(element.indices, element.source.extents, strict=True):
        offset = offset * extent + position
    return ir.Load(element.source, (offset,))


def plan_storage(function: Function, target: Target) -> Function:
    """Assigns each buffer to the stack or to a slot, and records the slots in the function."""
    planner = _Planner(is_for_gpu=bool(target.gpu))
    body = planner.visit(function.body, per_thread=False)
    return replace(function, body=body, workspace=tuple(planner.slots))


class _Planner:
    def __init__(self, is_for_gpu: bool) -> None:
        self._has_stack = not is_for_gpu
        self._alignment = _GPU_ALIGNMENT if is_for_gpu else _ALIGNMENT
        self.slots: list[Slot] = []
        self._free: list[int] = []
        self._on_stack: set[ir.Buffer] = set()
        self._stack_left = _STACK_BUDGET

    def visit(self, stmt: Stmt, per_thread: bool) -> Stmt:
        if isinstance(stmt, ir.Section):
            return stmt
        if isinstance(stmt, ir.Block) and stmt.allocations:
            return self._block(stmt, per_thread)
        inside = per_thread or (isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.PARALLEL)
        return map_parts(stmt, lambda child: self.visit(child, inside))

    def _block(self, stmt: ir.Block, per_thread: bool) -> Stmt:
        uses: dict[Source, list[int]] = defaultdict(list)
        for position, child in enumerate(stmt.body):
            for inner in statements(child):
                hinted = [inner.target] if isinstance(inner, ir.Prefetch) else []
                for source in (*hinted, *(x.source for x in accesses(inner))):
                    uses[source].append(position)
        buffers = [allocation.buffer for allocation in stmt.allocations]
        starting, ending = defaultdict(list), defaultdict(list)
        for buffer in buffers:
            if uses[buffer] and not (self._has_stack and self._fits_on_stack(buffer)):
                starting[uses[buffer][0]].append(buffer)
                ending[uses[buffer][-1]].append(buffer)

        slots: dict[ir.Buffer, int] = {}
        body = []
        for position, child in enumerate(stmt.body):
            for buffer in starting[position]:
                slots[buffer] = self._take(_bytes(buffer, self._alignment), per_thread)
            body.append(self.visit(child, per_thread))
            self._free += (slots[buffer] for buffer in ending[position])
        return block(body, (ir.Allocation(x, slots.get(x)) for x in buffers if uses[x]))

    def _fits_on_stack(self, buffer: ir.Buffer) -> bool:
        size = as_int(_bytes(buffer, self._alignment))
        if buffer not in self._on_stack and size is not None and size <= LARGEST_ON_STACK:
            cost = 0 if buffer.is_accumulator else size
            if cost <= self._stack_left:
                self._stack_left -= cost
                self._on_stack.add(buffer)
        return buffer in self._on_stack

    def _take(self, size: Expr, per_thread: bool) -> int:
        """Returns the free slot that is nearest in size, grown if need be, or else a new one."""
        candidates = [n for n in self._free if self.slots[n].per_thread == per_thread]
        if not candidates:
            self.slots.append(Slot(size, per_thread))
            return len(self.slots) - 1

        def distance(n: int) -> float:
            gap = 0 if self.slots[n].bytes is size else as_int(self.slots[n].bytes - size)
            return math.inf if gap is None else abs(gap)

        best = min(candidates, key=distance)
        self._free.remove(best)
        if self.slots[best].bytes is not size:
            self.slots[best] = Slot(arith.maximum(self.slots[best].bytes, size), per_thread)
        return best


def _bytes(buffer: ir.Buffer, alignment: int) -> Expr:
    """Returns a buffer's size, rounded up. A symbolic size over the limit gives TOO_MANY_BYTES."""
    factors = [index(buffer.type.bytes), *(arith.maximum(n, 0) for n in buffer.extents)]
    size = arith.ceildiv(arith.product(factors), alignment) * alignment
    if (known := as_int(size)) is None:
        roughly = arith.product(arith.cast(factor, FLOAT64) for factor in factors)  # cannot wrap
        return arith.select(roughly <= MAX_BUFFER_BYTES, size, TOO_MANY_BYTES)
    if known > MAX_BUFFER_BYTES:
        raise LoopwrightError(
            f"{buffer.name} would take {known:,} bytes of memory, and the limit is 2**44.\n"
            "  Inline it, or attach it to a loop of its reader with compute_at."
        )
    return size
