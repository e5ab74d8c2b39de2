"""Checks that the passes have left nothing that the CPU back end cannot emit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from loopwright.dtypes import FLOAT16, FLOAT32
from loopwright.errors import LoopwrightError, ScheduleError
from loopwright.ir.expr import TRANSCENDENTALS, Apply, Cast, Expr, Load, Op, as_int
from loopwright.ir.stmt import Barrier, Block, Function, Instruction, Prefetch, Section, Store
from loopwright.ir.visit import all_nodes, invocations, statements
from loopwright.passes.storage import LARGEST_ON_STACK
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.target import Target, cpus

_EXPANDED = TRANSCENDENTALS | {Op.POWER, Op.FLOORDIV, Op.MOD}


def verify_lowered(function: Function, target: Target) -> None:
    """Refuses a function that the LLVM emitter cannot take, and names the missing pass."""
    refuse_leftovers(_leftovers(function, target))
    for routine in dict.fromkeys(x.routine for x in invocations(function.body)):
        for feature in routine.features if isinstance(routine, Intrinsic) else ():
            if not (is_present := cpus.has_feature(target.cpu, feature)):
                why = f'"{target}" lacks'
                why = f"LLVM does not know on {target.cpu.arch}" if is_present is None else why
                raise ScheduleError(f"{routine.name} needs the feature {feature}, which {why}.")


def refuse_leftovers(leftovers: Iterable[tuple[object, str]]) -> None:
    """Raises an error for the first leftover: a piece of IR, and the pass that removes it."""
    for part, remedy in leftovers:
        raise LoopwrightError(
            f"the passes left `{str(part).splitlines()[0]}`, which cannot be emitted.\n"
            f"  Keep {remedy} in the pipeline, in its place, and insert your own pass before it."
        )


def require_unbound(function: Function, target: Target) -> None:
    """Refuses a function that was scheduled for a GPU."""
    if any(isinstance(stmt, Section | Barrier | Instruction) for stmt in statements(function.body)):
        raise ScheduleError(
            f'{function.name} is bound or tensorized for a GPU, and the target is "{target}".\n'
            '  Build it with target="cuda", or use parallel and vectorize.'
        )


def require_no_routines(function: Function, target: Target) -> None:
    """Refuses, for a GPU, a function that calls a CPU's intrinsic or has a `te.extern`."""
    for call in invocations(function.body):
        is_intrinsic = isinstance(call.routine, Intrinsic)
        what = "an intrinsic for CPUs" if is_intrinsic else "a C function in te.extern"
        advice = "tensorize with te.wmma" if is_intrinsic else "write the stage with te.compute"
        raise ScheduleError(
            f'{call.routine.name} is {what}, and the target is "{target}".\n'
            f'  Build for "llvm", or {advice}.'
        )


def _leftovers(function: Function, target: Target) -> Iterator[tuple[Expr | str, str]]:
    for stmt in statements(function.body):
        if isinstance(stmt, Store | Prefetch) and len(stmt.indices) != 1:
            yield Load(stmt.target, stmt.indices), "flatten"
        for allocation in stmt.allocations if isinstance(stmt, Block) else ():
            size = as_int(allocation.buffer.size * allocation.buffer.type.bytes)
            if allocation.slot is None and (size is None or size > LARGEST_ON_STACK):
                yield allocation.buffer.name, "plan_storage"
    for node in all_nodes(function.body):
        match node:
            case Load(_, indices) if len(indices) != 1:
                yield node, "flatten"
            case Apply(op, (x, *_)) if x.type.is_half or (op in _EXPANDED and x.type.is_float):
                yield node, "legalize_fp16" if x.type.is_half else "expand_math"
            case Cast(dtype, x) if dtype.is_half or x.type.is_half:
                is_native = {dtype.scalar, x.type.scalar} == {FLOAT16, FLOAT32}
                if not (is_native and target.converts_float16):
                    yield node, "legalize_fp16"
