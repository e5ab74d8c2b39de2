"""A back end is a pipeline, a check of what that leaves, and an emitter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loopwright.codegen.cuda import nvrtc
from loopwright.codegen.cuda.host import emit_host
from loopwright.codegen.cuda.source import emit_source
from loopwright.codegen.llvm.externs import calls_in
from loopwright.codegen.llvm.interface import Entry
from loopwright.codegen.llvm.kernel import emit_kernel
from loopwright.driver.device_code import DeviceCode
from loopwright.ir.stmt import Function
from loopwright.passes import CPU_PASSES, GPU_PASSES, Pass
from loopwright.passes.gpu.readiness import require_launchable
from loopwright.passes.readiness import require_ready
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
    passes: Sequence[Pass]
    require_ready: Callable[[Function, Target], None]
    emit: Callable[[Function, Entry, Target], Kernel]


def backend_of(target: Target) -> Backend:
    if target.gpu:
        return Backend(GPU_PASSES, require_launchable, _emit_cuda)
    return Backend(CPU_PASSES, require_ready, _emit_llvm)


def _emit_llvm(function: Function, entry: Entry, target: Target) -> Kernel:
    calls = tuple((call.function, call.library) for call in calls_in([function]))
    return Kernel(entry, emit_kernel(function, entry.symbol), {}, calls)


def _emit_cuda(function: Function, entry: Entry, target: Target) -> Kernel:
    assert target.gpu
    source = emit_source(function)
    image = nvrtc.compile_source(source.text, target.gpu)
    host = emit_host(function, entry.symbol, source, entry.constants)
    return Kernel(entry, host, embedded(image, entry.symbol), (), DeviceCode(source.text, image))


def embedded(image: nvrtc.Image, symbol: str) -> Data:
    images = {"cubin": image.cubin, "ptx": image.ptx.encode() + b"\0"}
    return {f"{symbol}_{kind}": np.frombuffer(x, np.uint8) for kind, x in images.items()}
