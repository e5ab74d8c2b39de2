"""Picks the back end for a target: its passes, their verifier, and its code generator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopwright.codegen.llvm.externs import calls_in
from loopwright.codegen.llvm.interface import Entry
from loopwright.codegen.llvm.kernel import emit_kernel
from loopwright.codegen.llvm.machine import settings_for
from loopwright.codegen.llvm.sequence import SequencePlan, emit_sequence
from loopwright.driver.kernels import Kernel, signature_of
from loopwright.ir.stmt import Function
from loopwright.passes import CPU_PASSES, GPU_PASSES, Pass
from loopwright.passes.verify_lowered import verify_lowered
from loopwright.schedule import Lowered
from loopwright.target import Target

FIRST_SYMBOL = "loopwright_kernel0"


class Backend(NamedTuple):
    """Everything that the driver does differently for a CPU and for a GPU."""

    passes: Sequence[Pass]
    verify_lowered: Callable[[Function, Target], None]
    emit: Callable[[Function, Entry, Target, SequencePlan | None], Kernel]
    runtime_objects: Callable[[str], Sequence[bytes]] = lambda _: ()  # extra objects, for a triple
    tool_version: Callable[[], str | None] = lambda: None  # NVRTC's, for cache keys


def backend_of(target: Target) -> Backend:
    """Returns the back end for `target`."""
    if not target.gpu:
        return Backend(CPU_PASSES, verify_lowered, _emit_for_cpu)
    # Imported here, so that a build for a CPU does not pay for the CUDA code generator.
    from loopwright.codegen.cuda import nvrtc
    from loopwright.driver import cuda
    from loopwright.passes.gpu.verify_lowered import verify_launchable

    return Backend(GPU_PASSES, verify_launchable, cuda.emit, cuda.runtime_objects, nvrtc.version)


def emit(
    lowered: Lowered, function: Function, target: Target, symbol: str = FIRST_SYMBOL
) -> Kernel:
    """Generates code for `function`, which is `lowered` after the passes."""
    signature = signature_of(lowered, "cuda" if target.gpu else "cpu")
    return backend_of(target).emit(function, Entry.of(function, signature, symbol), target, None)


def _emit_for_cpu(
    function: Function, entry: Entry, target: Target, plan: SequencePlan | None
) -> Kernel:
    calls = tuple((call.function, call.library) for call in calls_in([function]))
    source = (
        emit_sequence(function, entry.symbol, plan) if plan else emit_kernel(function, entry.symbol)
    )
    settings_for(source, target)  # fail now, even if the code is only compiled for an export
    return Kernel(entry, source, {}, calls)
