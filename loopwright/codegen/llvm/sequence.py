"""Emits a kernel that calls other kernels in turn, with their temporaries in one arena."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from loopwright.codegen.llvm.builder import Builder, Value, i32, i64
from loopwright.codegen.llvm.context import CONTEXT, OK, with_workspace

_ARENA = Value("ptr", "%arena")
_MONOTONIC = i32(1)  # CLOCK_MONOTONIC


class KernelCall(NamedTuple):
    """A call in a sequence. Each argument is (parameter position or None for the arena, offset)."""

    symbol: str
    arguments: Sequence[tuple[int | None, int]]


class SequencePlan(NamedTuple):
    """The calls of a sequence, which takes `pointers` arguments and allocates an arena.

    If `clock` names an array, a timespec is written to it before the first call and after each.
    """

    pointers: int
    calls: Sequence[KernelCall]
    arena_bytes: int
    clock: str | None = None


def emit_sequence(symbol: str, plan: SequencePlan, wait: str | None = None) -> str:
    """Returns the LLVM module of a sequence, which stops at the first call that fails.

    Before it reads the clock, it calls the function named `wait`, so that a GPU's work is done.
    """
    count, calls, arena_bytes, clock = plan
    params = [Value("ptr", f"%arg{n}") for n in range(count)]
    body = Builder(f"internal i32 @{symbol}.body", [*params, CONTEXT, _ARENA])

    def stamp(position: int) -> None:
        if clock is not None:
            if wait:
                body.call("void", wait, CONTEXT)
            place = body.offset(Value("ptr", f"@{clock}"), "[2 x i64]", i64(position))
            body.call("i32", "@clock_gettime", _MONOTONIC, place)

    stamp(0)
    for n, call in enumerate(calls, 1):
        pointers = (
            body.offset(_ARENA if position is None else params[position], "i8", i64(offset))
            for position, offset in call.arguments
        )
        status = body.call("i32", f"@{call.symbol}", *pointers, CONTEXT)
        body.return_if(body.compare("icmp ne", status, OK), status)
        stamp(n)

    b = Builder(f"hidden i32 @{symbol}", [*params, CONTEXT])
    run = partial(b.call, "i32", f"@{symbol}.body", *params, CONTEXT)
    status = with_workspace(b, i64(arena_bytes), run)

    arities = {call.symbol: len(call.arguments) + 1 for call in calls}
    lines = [f"declare hidden i32 @{x}({', '.join(['ptr'] * n)})" for x, n in arities.items()]
    if clock is not None:
        lines += [f"@{clock} = external global i8", "declare i32 @clock_gettime(i32, ptr)"]
    return "\n".join([*lines, b.finish(status), body.finish(OK)])
