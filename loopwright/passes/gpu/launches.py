"""Finds the kernels of a function, and reads the shape of each one's launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import TypeGuard

from loopwright import ir
from loopwright.ir.expr import ONE, ZERO, Expr, Source, as_int
from loopwright.ir.stmt import BLOCKS, THREADS, Function, Stmt, section
from loopwright.ir.visit import allocated, map_parts, sources_written


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel after `bind_threads`: one loop for each thread axis, around one thread's code."""

    variables: Mapping[ir.LoopKind, ir.Var]
    extents: Mapping[ir.LoopKind, Expr]
    body: Stmt

    @staticmethod
    def of(stmt: Stmt) -> Launch:
        variables, extents = {}, {}
        while isinstance(stmt, ir.For) and stmt.kind.is_bound:
            variables[stmt.kind], extents[stmt.kind], stmt = stmt.var, stmt.extent, stmt.body
        return Launch(variables, extents, stmt)

    def around(self, body: Stmt) -> Stmt:
        for kind in (*THREADS, *BLOCKS):
            if kind in self.variables:
                body = ir.For(self.variables[kind], self.extents[kind], kind, body)
        return body

    def position(self, kind: ir.LoopKind) -> Expr:
        return self.variables.get(kind, ZERO)

    @property
    def grid(self) -> list[Expr]:
        return [self.extents.get(kind, ONE) for kind in BLOCKS]

    @property
    def block(self) -> list[int]:
        return [as_int(self.extents.get(kind, ONE)) or 1 for kind in THREADS]

    @property
    def threads(self) -> int:
        return prod(self.block)

    @property
    def thread(self) -> Expr:
        """The linear index of a thread in its block. Each run of 32 is a warp."""
        x, y, z = map(self.position, THREADS)
        return (z * self.block[1] + y) * self.block[0] + x


def has_role(stmt: Stmt, *roles: ir.Role) -> TypeGuard[ir.Section]:
    return isinstance(stmt, ir.Section) and stmt.role in roles


def map_kernels(function: Function, change: Callable[[Stmt], Stmt]) -> Function:
    def visit(stmt: Stmt) -> Stmt:
        if has_role(stmt, ir.Role.KERNEL):
            return section(ir.Role.KERNEL, change(stmt.body))
        return map_parts(stmt, visit)

    return replace(function, body=visit(function.body))


def map_launches(function: Function, change: Callable[[Launch], Stmt]) -> Function:
    """Replaces the per-thread code of each kernel by what `change` returns for its launch."""
    return map_kernels(function, lambda body: (x := Launch.of(body)).around(change(x)))


def results(stmt: Stmt) -> set[Source]:
    """Returns the buffers that `stmt` writes and does not allocate itself."""
    return sources_written(stmt).difference(allocated(stmt))


def label(kernel: Stmt) -> str:
    """Returns the name of the stage that a kernel computes, for messages."""
    return min((buffer.name for buffer in results(kernel)), default="a kernel")
