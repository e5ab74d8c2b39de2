"""A back end is a pipeline, a check of what that leaves, and an emitter. The CPU's is here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from loopwright.codegen.llvm import sequence
from loopwright.codegen.llvm.externs import calls_in
from loopwright.codegen.llvm.interface import Entry
from loopwright.codegen.llvm.kernel import emit_kernel
from loopwright.driver.kernels import Kernel
from loopwright.ir.stmt import Function
from loopwright.passes import CPU_PASSES, GPU_PASSES, Pass
from loopwright.passes.verify_lowered import verify_lowered
from loopwright.target import Target


class Backend(NamedTuple):
    """All that the driver does differently for one kind of target."""

    passes: Sequence[Pass]
    verify_lowered: Callable[[Function, Target], None]
    emit: Callable[[Function, Entry, Target], Kernel]
    emit_sequence: Callable[[Function, Entry, sequence.SequencePlan, Target], Kernel]
    runtime_objects: Callable[[str], Sequence[bytes]] = lambda _: ()  # extra objects, for a triple
    tool_version: Callable[[], str | None] = lambda: None  # NVRTC's, for cache keys


def backend_of(target: Target) -> Backend:
    """The back end for the kind of machine that `target` is."""
    if not target.gpu:
        return Backend(CPU_PASSES, verify_lowered, _emit, _emit_sequence)
    # Imported here, so that a build for a CPU does not pay for the CUDA code generator.
    from loopwright.codegen.cuda import nvrtc
    from loopwright.driver import cuda
    from loopwright.passes.gpu.verify_lowered import verify_launchable

    tools = cuda.runtime_objects, nvrtc.version
    return Backend(GPU_PASSES, verify_launchable, cuda.emit, cuda.emit_sequence, *tools)


def _emit(function: Function, entry: Entry, target: Target) -> Kernel:
    calls = tuple((call.function, call.library) for call in calls_in([function]))
    return Kernel(entry, emit_kernel(function, entry.symbol), {}, calls)


def _emit_sequence(
    function: Function, entry: Entry, plan: sequence.SequencePlan, target: Target
) -> Kernel:
    return Kernel(entry, sequence.emit_sequence(entry.symbol, plan), {})
