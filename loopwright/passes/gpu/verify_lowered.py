"""Checks that each kernel can be emitted, and that it keeps to the architecture's limits."""

from __future__ import annotations

from collections.abc import Iterator

from loopwright import ir
from loopwright.errors import LoopwrightError, ScheduleError
from loopwright.ir.expr import Expr, Op, as_int
from loopwright.ir.stmt import Function, Stmt
from loopwright.ir.visit import accesses, all_nodes, allocated, children, statements
from loopwright.passes.gpu import wmma
from loopwright.passes.gpu.launches import Launch, has_role, label
from loopwright.passes.simplify import require_small
from loopwright.passes.verify_lowered import refuse_leftovers
from loopwright.schedule.intrinsics import catalog
from loopwright.schedule.intrinsics.wmma import oldest_arch
from loopwright.target import Target
from loopwright.target.gpus import MAX_LOCAL_BYTES, WARP, Gpu


def verify_launchable(function: Function, target: Target) -> None:
    assert target.gpu
    refuse_leftovers(_leftovers(function.body))
    for kernel in (x for x in statements(function.body) if has_role(x, ir.Role.KERNEL)):
        launch = Launch.of(kernel.body)
        _require_memory(launch, target.gpu)
        private = {x for x in allocated(kernel) if x.memory is ir.Memory.PRIVATE}
        for stmt in statements(launch.body):
            if isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.UNROLLED:
                require_small(stmt)
            elif isinstance(stmt, ir.Section):
                _require_intrinsic(stmt, private, target.gpu)
        for node in all_nodes(kernel):
            if isinstance(node, ir.Call) and node.library:
                raise LoopwrightError(
                    f"a GPU cannot call {node.function} in {node.library}. Without library=, "
                    "te.call_extern calls one of CUDA's own functions, such as erfinvf."
                )


def shared_bytes(buffer: ir.Buffer, launch: Launch) -> int:
    """Returns the bytes that a buffer takes in a block's shared memory, with its padding."""
    copies = {ir.Memory.PRIVATE: 0, ir.Memory.WARP: launch.threads // WARP}.get(buffer.memory, 1)
    size = max(as_int(buffer.size) or 0, 1) * buffer.type.bytes * copies
    return size + -size % wmma.ALIGNMENT


def _require_memory(launch: Launch, gpu: Gpu) -> None:
    buffers, name = allocated(launch.body), label(launch.body)
    advice = "Attach it to an inner loop, or split the loops inside that by constant factors."
    for buffer in buffers:
        if as_int(buffer.size) is None:
            raise ScheduleError(
                f"in {name}, {buffer.name} would need `{buffer.size}` elements, and the memory of "
                f"a block or a thread must have a constant size.\n  {advice}"
            )
    shared = {x: shared_bytes(x, launch) for x in buffers if x.memory is not ir.Memory.PRIVATE}
    local = {x: (as_int(x.size) or 0) * x.type.bytes for x in buffers if x not in shared}
    for sizes, limit, where in (
        (shared, gpu.shared_bytes, "shared memory in a block"),
        (local, MAX_LOCAL_BYTES, "local memory in a thread"),
    ):
        if sum(sizes.values()) > limit:
            largest = max(sizes, key=sizes.__getitem__)
            raise ScheduleError(
                f"{name} needs {sum(sizes.values()):,} bytes of {where}, and the limit of "
                f"{gpu.name} is {limit:,}.\n  {largest.name} takes {sizes[largest]:,}. {advice}"
            )


def _require_intrinsic(section: ir.Section, private: set[ir.Buffer], gpu: Gpu) -> None:
    if gpu.arch < (oldest := oldest_arch(catalog.intrinsic(section.role))):
        raise ScheduleError(f"{section.role} needs sm_{oldest} or later, not {gpu.name}.")
    for tile in wmma.match_wmma(section).tiles:
        if tile.source in private:
            raise ScheduleError(
                f"{section.role} is run by a whole warp, so it cannot read {tile.source.name}, "
                'which each thread has for itself.\n  Give that the scope "shared".'
            )


def _leftovers(stmt: Stmt) -> Iterator[tuple[Expr | Stmt | str, str]]:
    """Yields what cannot be emitted in the host's code, each with the pass that removes it."""
    if has_role(stmt, ir.Role.KERNEL):
        yield from _leftovers_in_kernel(Launch.of(stmt.body).body)
        return
    if list(accesses(stmt)) or (isinstance(stmt, ir.For) and stmt.kind.is_bound):
        yield stmt, "require_bindings"
    for allocation in stmt.allocations if isinstance(stmt, ir.Block) else ():
        if allocation.slot is None:
            yield allocation.buffer.name, "plan_storage"
    for child in children(stmt):
        yield from _leftovers(child)


def _leftovers_in_kernel(body: Stmt) -> Iterator[tuple[Expr | Stmt, str]]:
    for stmt in statements(body):
        if isinstance(stmt, ir.For) and stmt.kind.is_bound:
            yield stmt, "bind_threads"
        if isinstance(stmt, ir.Section) and not stmt.is_intrinsic:
            yield stmt, "insert_barriers"
        yield from ((x, "flatten") for x in accesses(stmt) if len(x.indices) != 1)
        if isinstance(stmt, ir.Store) and stmt.value.type.lanes > 1 and not _is_wide_copy(stmt):
            yield stmt, "widen_accesses"
    for node in all_nodes(body):
        match node:
            case ir.Apply(_, (x, *_)) if x.type.is_half:
                yield node, "legalize_fp16"
            case ir.Apply(Op.SIGMOID | Op.POWER | Op.FLOORDIV | Op.MOD) if node.type.is_float:
                yield node, "expand_math"


def _is_wide_copy(store: ir.Store) -> bool:
    ends = (*store.indices, *store.value.operands)
    are_contiguous = all(isinstance(x, ir.Ramp) and x.stride == 1 for x in ends)
    return isinstance(store.value, ir.Load) and are_contiguous
