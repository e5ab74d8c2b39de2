"""The back end for NVIDIA's GPUs: NVRTC compiles the kernels, and LLVM code launches them."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

import numpy as np

from loopwright.codegen.cuda import nvrtc
from loopwright.codegen.cuda.driver import runtime_source
from loopwright.codegen.cuda.host import emit_host
from loopwright.codegen.cuda.source import DeviceSource, emit_source
from loopwright.codegen.llvm import machine
from loopwright.codegen.llvm.interface import Entry
from loopwright.codegen.llvm.sequence import SequencePlan
from loopwright.driver.kernels import DeviceCode, Kernel
from loopwright.errors import LoopwrightError
from loopwright.ir.stmt import Function
from loopwright.target import Target
from loopwright.target.gpus import Gpu, resident_blocks

_SQUEEZED, _FEW_BLOCKS = 10, 4  # registers that can usually go, and where one more block matters


def emit(function: Function, entry: Entry, target: Target, plan: SequencePlan | None) -> Kernel:
    """Compiles the device code, and emits the host code that embeds and launches it."""
    assert target.gpu
    source, image = _compiled(function, target.gpu)  # a sequence has no kernels, so it is empty
    images = {"cubin": image.cubin, "ptx": image.ptx.encode() + b"\0"}
    data = {f"{entry.symbol}_{kind}": np.frombuffer(x, np.uint8) for kind, x in images.items()}
    device_code = None if plan else DeviceCode(source.text, image)
    return Kernel(entry, emit_host(function, entry, source, plan), data, (), device_code)


def _compiled(function: Function, gpu: Gpu) -> tuple[DeviceSource, nvrtc.Image]:
    """Compiles the kernels, and again if a few registers less would let another block run.

    NVRTC does not aim for that: at 129 registers, half as many blocks of 256 run as at 128.
    """
    source, resident = emit_source(function), {}
    image = nvrtc.compile_source(source.text, gpu)
    for kernel in source.kernels.values():
        registers, threads = image.usage[kernel.name].registers, kernel.launch.threads
        now, then = (resident_blocks(n, threads) for n in (registers, registers - _SQUEEZED))
        if now < then <= _FEW_BLOCKS and then * kernel.shared_bytes < gpu.shared_bytes:
            resident[kernel.name] = then
    if resident:
        with suppress(LoopwrightError):  # one wgmma may need more than that, and cannot spill
            tighter = nvrtc.compile_source((bounded := emit_source(function, resident)).text, gpu)
            if not any(tighter.usage[name].stack_bytes for name in resident):
                return bounded, tighter
    return source, image


@cache
def runtime_objects(triple: str) -> tuple[bytes]:
    return (machine.compile_glue(runtime_source(), triple),)
