"""Replaces the bound loops of each kernel by one launch, in which each thread runs one iteration.

Along each thread axis, such as threadIdx.x, the launch is as large as the longest loop bound to it.
A shorter loop becomes a guard. Code outside every loop of some axis runs in all threads if it
writes private memory, and otherwise only in the first thread along that axis.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from functools import cache

from loopwright import ir
from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import TRUE, Expr, Source, as_int, index
from loopwright.ir.stmt import BLOCKS, NOTHING, THREADS, Function, Stmt, branch, section
from loopwright.ir.visit import allocated, children, map_parts, statements, substitute
from loopwright.passes.gpu.allreduce import allreduce
from loopwright.passes.gpu.launches import Launch, has_role, label, map_kernels, results
from loopwright.passes.gpu.private_buffers import divided_buffers, keep_own_elements
from loopwright.schedule.intrinsics.wmma import MatrixProduct
from loopwright.target import Target
from loopwright.target.gpus import MAX_EXTENTS, MAX_THREADS

Kinds = Set[ir.LoopKind]


def bind_threads(function: Function, target: Target) -> Function:
    """Turns each kernel into one launch, around the code that a single thread runs."""

    def bind(kernel: Stmt) -> Stmt:
        launch = _launch(kernel)
        body = _Binder(launch).visit(kernel, set(launch.variables), set(), {})
        return launch.around(keep_own_elements(body, divided_buffers(kernel), launch))

    return map_kernels(function, bind)


def _launch(kernel: Stmt) -> Launch:
    """Works out the grid and the block of a kernel, and refuses those that a GPU cannot launch."""
    loops = [stmt for stmt in statements(kernel) if isinstance(stmt, ir.For)]
    inside, name = {loop.var for loop in loops}, label(kernel)
    products = (
        MatrixProduct.named(x.role) for x in statements(kernel) if isinstance(x, ir.Section)
    )
    widths = sorted({product.threads for product in products if product})
    if len(widths) > 1:
        raise ScheduleError(
            f"{name} is tensorized with both te.wmma and te.wgmma. Use one of them."
        )
    extents: dict[ir.LoopKind, Expr] = {ir.LoopKind.THREAD_X: index(*widths)} if widths else {}
    for loop in (x for x in loops if x.kind.is_bound):
        tag, extent = loop.kind.value, loop.extent
        is_known = not extent.reads and extent.variables.isdisjoint(inside)
        if not (is_known if loop.kind in BLOCKS else as_int(extent) is not None):
            when = "before the launch" if loop.kind in BLOCKS else "until the kernel is called"
            raise ScheduleError(
                f"in {name}, {loop.var.name} is bound to {tag}, but its extent, `{extent}`, is not "
                f"known {when}.\n  Split it with factor=, and bind the inner part."
            )
        if (as_int(extent) or 0) > MAX_EXTENTS[tag]:
            raise ScheduleError(
                f"in {name}, {loop.var.name} has {as_int(extent):,} iterations, and the limit of "
                f"{tag} is {MAX_EXTENTS[tag]:,}.\n  Split it, and bind one part."
            )
        known = extents.setdefault(loop.kind, extent)
        extents[loop.kind] = known if known is extent else arith.maximum(known, extent)
    launch = Launch({kind: ir.Var(INDEX, kind.value) for kind in extents}, extents, kernel)
    if launch.threads > MAX_THREADS:
        raise ScheduleError(
            f"{name} would have {' x '.join(map(str, launch.block))} = {launch.threads:,} "
            f"threads in a block, and the limit is {MAX_THREADS:,}.\n"
            "  Bind shorter loops to threads."
        )
    if widths and launch.block[0] != widths[0]:
        raise ScheduleError(
            f"{name} is tensorized, so threadIdx.x must be its {widths[0]} threads, not "
            f"{launch.block[0]}.\n  Bind the rest to threadIdx.y and threadIdx.z."
        )
    return launch


class _Binder:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._inner: dict[Source, bool] = {x: x.is_shared for x in allocated(launch.body)}
        self._kinds_in = cache(self._find_kinds)

    def visit(self, stmt: Stmt, free: Kinds, taken: Kinds, values: Mapping[ir.Var, Expr]) -> Stmt:
        """Replaces the bound loops in `stmt` by the launch's thread indices, with guards.

        `taken` has the thread axes that enclosing loops are bound to. Along the `free` axes, every
        thread reaches `stmt`. `values` maps the enclosing bound loops' variables to thread indices.
        """
        launch = self._launch
        if has_role(stmt, ir.Role.COOPERATIVE):
            threads = launch.variables.keys() & set(THREADS)
            return section(stmt.role, self.visit(stmt.body, threads, set(), values))
        if redundant := self._redundant_axes(stmt, free):
            is_first = (var.equal(0) for kind, var in launch.variables.items() if kind in redundant)
            return branch(arith.all_of(is_first), self.visit(stmt, free - redundant, taken, values))
        if clash := self._own_kinds(stmt) & taken:
            advice = 'Attach the inner stage further out, or make it "shared".'
            if isinstance(stmt, ir.Section):
                advice = "The warp of an intrinsic takes it, so bind warps to threadIdx.y and z."
            raise ScheduleError(
                f"in {label(launch.body)}, {min(x.value for x in clash)} is used inside a loop "
                f"that is bound to it.\n  {advice}"
            )
        if isinstance(stmt, ir.For) and stmt.kind.is_bound:
            var, extent = launch.variables[stmt.kind], stmt.extent
            inner = free - {stmt.kind}, taken | {stmt.kind}, {**values, stmt.var: var}
            is_inside = TRUE if extent is launch.extents[stmt.kind] else var < extent
            return branch(is_inside, self.visit(stmt.body, *inner))
        if has_role(stmt, ir.Role.ACROSS_THREADS):
            return self._across(stmt, taken, values)
        if isinstance(stmt, ir.Prefetch):
            return NOTHING
        free = free - self._own_kinds(stmt)
        return map_parts(
            stmt, lambda x: self.visit(x, free, taken, values), lambda x: substitute(x, values)
        )

    def _across(self, stmt: ir.Section, taken: Kinds, values: Mapping[ir.Var, Expr]) -> Stmt:
        if not self._kinds_in(stmt):
            return self.visit(stmt.body, set(), taken, values)
        add, copy_back = map(Launch.of, children(stmt.body))
        point = {**values, **{var: self._launch.variables[x] for x, var in add.variables.items()}}
        steps = (self.visit(part.body, set(), taken, point) for part in (add, copy_back))
        return allreduce(self._launch, add.extents, *steps)

    def _redundant_axes(self, stmt: Stmt, free: Kinds) -> Kinds:
        """Returns the free axes along which all threads would write the same thing in `stmt`."""
        if not (redundant := free - self._kinds_in(stmt)):
            return redundant
        are_shared = [self._inner[buffer] for buffer in results(stmt) if buffer in self._inner]
        if not all(are_shared):
            return set()
        return redundant - set(BLOCKS) if are_shared else redundant

    def _find_kinds(self, stmt: Stmt) -> Kinds:
        return self._own_kinds(stmt).union(*map(self._kinds_in, children(stmt)))

    @staticmethod
    def _own_kinds(stmt: Stmt) -> set[ir.LoopKind]:
        if isinstance(stmt, ir.Section) and stmt.takes_a_warp:
            return {ir.LoopKind.THREAD_X}
        return {stmt.kind} if isinstance(stmt, ir.For) and stmt.kind.is_bound else set()
