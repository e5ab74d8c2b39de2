"""A back end is a pipeline, a check of what that leaves, and an emitter. The CPU's is here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from loopwright.codegen.llvm import sequence
from loopwright.codegen.llvm.externs import calls_in
from loopwright.codegen.llvm.interface import Entry
from loopwright.codegen.llvm.kernel import emit_kernel
from loopwright.driver.device_code import DeviceCode
from loopwright.ir.stmt import Function
from loopwright.passes import CPU_PASSES, Pass
from loopwright.passes.verify_lowered import require_ready
from loopwright.target import Target

Data = dict[str, NDArray[Any]]
"""What is linked beside the code, by symbol."""


class Kernel(NamedTuple):
    """One compiled function, as plain data."""

    entry: Entry
    source: str  # LLVM IR, not yet optimised
    data: Data
    calls: tuple[tuple[str, str], ...] = ()  # the name and the library of each C function
    device_code: DeviceCode | None = None
    callees: tuple[Kernel, ...] = ()  # their data and C functions are among its own

    @property
    def parts(self) -> tuple[Kernel, ...]:
        """Each is compiled on its own."""
        return (self, *self.callees)


class Backend(NamedTuple):
    """All that the driver does differently for one kind of target."""

    passes: Sequence[Pass]
    require_ready: Callable[[Function, Target], None]
    emit: Callable[[Function, Entry, Target], Kernel]
    emit_sequence: Callable[[Function, Entry, sequence.Plan, Target], Kernel]
    runtime_objects: Callable[[str], Sequence[bytes]]  # for a triple, beyond the common runtime
    tool_version: Callable[[], str | None]  # of a compiler besides LLVM, for the cache's keys


def backend_of(target: Target) -> Backend:
    """The back end for the kind of machine that `target` is."""
    if target.gpu:
        from loopwright.driver.cuda import CUDA  # a build for a CPU should not pay for the import

        return CUDA
    return _CPU


def _emit(function: Function, entry: Entry, target: Target) -> Kernel:
    calls = tuple((call.function, call.library) for call in calls_in([function]))
    return Kernel(entry, emit_kernel(function, entry.symbol), {}, calls)


def _emit_sequence(function: Function, entry: Entry, plan: sequence.Plan, target: Target) -> Kernel:
    return Kernel(entry, sequence.emit_sequence(entry.symbol, plan), {})


_CPU = Backend(CPU_PASSES, require_ready, _emit, _emit_sequence, lambda _: (), lambda: None)
