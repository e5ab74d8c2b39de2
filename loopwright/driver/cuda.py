"""The back end for NVIDIA's GPUs: NVRTC compiles the kernels, and LLVM code launches them."""

from __future__ import annotations

from functools import cache

import numpy as np

from loopwright.codegen.cuda import nvrtc
from loopwright.codegen.cuda.driver import runtime_source
from loopwright.codegen.cuda.host import emit_host
from loopwright.codegen.cuda.source import emit_source
from loopwright.codegen.llvm import machine
from loopwright.codegen.llvm.interface import Entry
from loopwright.codegen.llvm.sequence import SequencePlan
from loopwright.driver.kernels import DeviceCode, Kernel
from loopwright.ir.stmt import Function
from loopwright.target import Target


def emit(function: Function, entry: Entry, target: Target, plan: SequencePlan | None) -> Kernel:
    """Compiles the device code, and emits the host code that embeds and launches it."""
    assert target.gpu
    source = emit_source(function)  # a sequence has no kernels of its own, so this is empty for one
    image = nvrtc.compile_source(source.text, target.gpu)
    images = {"cubin": image.cubin, "ptx": image.ptx.encode() + b"\0"}
    data = {f"{entry.symbol}_{kind}": np.frombuffer(x, np.uint8) for kind, x in images.items()}
    device_code = None if plan else DeviceCode(source.text, image)
    return Kernel(entry, emit_host(function, entry, source, plan), data, (), device_code)


@cache
def runtime_objects(triple: str) -> tuple[bytes]:
    return (machine.compile_glue(runtime_source(), triple),)
