"""Checks that each kernel can be emitted, and that it keeps to the architecture's limits."""

from __future__ import annotations

from collections.abc import Iterator

from loopwright import ir
from loopwright.errors import LoopwrightError, ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import Expr, Op, as_int
from loopwright.ir.stmt import Function, Stmt
from loopwright.ir.visit import accesses, all_nodes, allocated, children, statements
from loopwright.passes.gpu.launches import Launch, has_role, label
from loopwright.passes.gpu.swizzling import PERIOD_BYTES
from loopwright.passes.simplify import require_small
from loopwright.passes.verify_lowered import refuse_leftovers
from loopwright.target import Target
from loopwright.target.gpus import MAX_LOCAL_BYTES, Gpu

_ALIGNMENT = 32


def verify_launchable(function: Function, target: Target) -> None:
    assert target.gpu
    refuse_leftovers(_leftovers(function.body))
    for kernel in (x for x in statements(function.body) if has_role(x, ir.Role.KERNEL)):
        launch = Launch.of(kernel.body)
        _require_memory(launch, target.gpu)
        for stmt in statements(launch.body):
            if isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.UNROLLED:
                require_small(stmt)
        for node in all_nodes(kernel):
            if isinstance(node, ir.Call) and node.library:
                raise LoopwrightError(
                    f"a GPU cannot call {node.function} in {node.library}. Without library=, "
                    "te.call_extern calls one of CUDA's own functions, such as erfinvf."
                )


def shared_alignment(buffer: ir.Buffer) -> int:
    """Returns a shared buffer's alignment. `wgmma` swizzles addresses, and not offsets."""
    return PERIOD_BYTES if buffer.is_swizzled else _ALIGNMENT


def shared_bytes(buffer: ir.Buffer) -> int:
    """Returns the bytes that a buffer takes in a block's shared memory, with its padding."""
    size = max(as_int(buffer.size) or 0, 1) * buffer.type.bytes
    return size + -size % shared_alignment(buffer)


def _require_memory(launch: Launch, gpu: Gpu) -> None:
    buffers, name = allocated(launch.body), label(launch.body)
    advice = "Attach it to an inner loop, or split the loops inside that by constant factors."
    for buffer in buffers:
        if as_int(buffer.size) is None:
            raise ScheduleError(
                f"in {name}, {buffer.name} would need `{buffer.size}` elements, and the memory of "
                f"a block or a thread must have a constant size.\n  {advice}"
            )
    shared = {x: shared_bytes(x) for x in buffers if x.is_shared}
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
        if isinstance(stmt, ir.Section):
            remedy = "select_atomics" if stmt.role == ir.Role.ATOMIC else "insert_barriers"
            yield stmt, "distribute_fragments" if stmt.takes_a_warp else remedy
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
    if not (copied := arith.guarded_load(store.value)):
        return False
    ends = (*store.indices, *copied[1].indices)
    return all(isinstance(x, ir.Ramp) and x.stride == 1 for x in ends)
