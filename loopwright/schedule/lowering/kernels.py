"""Decides how a GPU runs a stage: as its own kernel, or inside one, in shared or private memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import Expr, Var, as_int, index
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import (
    BLOCKS,
    THREADS,
    Buffer,
    For,
    LoopKind,
    Memory,
    Role,
    Stmt,
    branch,
    section,
)
from loopwright.ir.tensor import Scan, Tensor
from loopwright.ir.visit import map_expressions, substitute
from loopwright.schedule.primitives.stage import Stage

_FILLING_THREADS = 256


def memory_of(stage: Stage, scope: Scope) -> Memory:
    """Returns the memory space of a stage that is attached inside a kernel.

    Without `set_scope`, it is private if the stage is inside a loop over threads and does not
    divide its own work among them. Otherwise it is shared. What a warp computes for itself on the
    tensor cores stays in its registers.
    """
    for axis in stage.bound:
        if stage.kinds[axis] in BLOCKS:
            raise ScheduleError(
                f"{stage.name} is attached inside a kernel, so it cannot bind {axis.name} to "
                f"{stage.kinds[axis].value}.\n  Bind it to threads, or call compute_root."
            )
    if isinstance(stage.op, Scan):
        raise ScheduleError(f"{stage.name} cannot run inside a kernel. Call compute_root on it.")
    taken = {loop.kind for loop in scope.threads}
    threads = (x for x in stage.bound if stage.kinds[x] in THREADS)
    is_divided = any(not x.reduces or stage.kinds[x] in taken for x in threads)
    if stage.scope == "local" or (stage.scope == "global" and taken and not is_divided):
        return Memory.FRAGMENT if stage.tensorized else Memory.PRIVATE
    if stage.pipeline_stages > 1:
        return Memory.PIPELINED
    return Memory.DOUBLE if stage.is_double_buffered else Memory.SHARED


def buffer_for(stage: Stage, tensor: Tensor, extents: tuple[Expr, ...], memory: Memory) -> Buffer:
    """Returns the buffer for one of a stage's tensors, with the layout that the stage asks for."""
    buffer = Buffer(tensor.name, tensor.type, extents, memory=memory)
    stages = stage.pipeline_stages if memory is Memory.PIPELINED else 1
    return replace(buffer, stages=stages, is_swizzled=stage.is_swizzled and buffer.is_shared)


def require_redundant_writers(stage: Stage, scope: Scope) -> None:
    """Refuses a store predicate unless it picks among threads that store the same element."""
    counts = {kind: 1 for kind in THREADS if kind not in (loop.kind for loop in scope.threads)}
    counts |= {stage.kinds[x]: (as_int(x.extent) or 1) * x.reduces for x in stage.bound}
    for kind, thread in stage.writers.items():
        if not 0 <= thread < counts.get(kind, 0):
            stage.refuse_predicate(f"{kind.value} == {thread}")


def filling_kernel(store: Stmt, extents: Mapping[Var, Expr]) -> Stmt:
    """Returns a kernel that runs `store` with one thread for each point of `extents`."""
    part, thread = Var(INDEX, "part"), Var(INDEX, "thread")
    total, position = arith.product(extents.values()), part * _FILLING_THREADS + thread
    point = dict(zip(extents, arith.unravel(position, list(extents.values())), strict=True))
    body = branch(position < total, map_expressions(store, lambda e: substitute(e, point)))
    threads = For(thread, index(_FILLING_THREADS), LoopKind.THREAD_X, body)
    blocks = arith.ceildiv(total, _FILLING_THREADS)
    return section(Role.KERNEL, For(part, blocks, LoopKind.BLOCK_X, threads))
