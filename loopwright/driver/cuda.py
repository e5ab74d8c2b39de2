"""The back end for NVIDIA's GPUs: NVRTC compiles the kernels, and LLVM code launches them."""

from __future__ import annotations

from functools import cache

import numpy as np

from loopwright.codegen.cuda import nvrtc
from loopwright.codegen.cuda.driver import WAIT, runtime_source
from loopwright.codegen.cuda.host import around_launches, emit_host
from loopwright.codegen.cuda.source import emit_source
from loopwright.codegen.llvm import machine, sequence
from loopwright.codegen.llvm.interface import Entry
from loopwright.driver.kernels import Data, DeviceCode, Kernel
from loopwright.ir.stmt import Function
from loopwright.target import Target


def emit(function: Function, entry: Entry, target: Target) -> Kernel:
    assert target.gpu
    source = emit_source(function)
    image = nvrtc.compile_source(source.text, target.gpu)
    host = emit_host(function, entry.symbol, source, entry.constants)
    return Kernel(entry, host, _embedded(image, entry.symbol), (), DeviceCode(source.text, image))


def emit_sequence(
    function: Function, entry: Entry, plan: sequence.SequencePlan, target: Target
) -> Kernel:
    assert target.gpu
    source = emit_source(function)  # it has no kernels of its own, only the constants
    image = nvrtc.compile_source(source.text, target.gpu)
    launches = sequence.emit_sequence(f"{entry.symbol}.launches", plan, WAIT)
    callees = list(dict.fromkeys(call.symbol for call in plan.calls))
    host = around_launches(function, entry.symbol, source, entry.constants, launches, callees)
    return Kernel(entry, host, _embedded(image, entry.symbol))


def _embedded(image: nvrtc.Image, symbol: str) -> Data:
    images = {"cubin": image.cubin, "ptx": image.ptx.encode() + b"\0"}
    return {f"{symbol}_{kind}": np.frombuffer(x, np.uint8) for kind, x in images.items()}


@cache
def runtime_objects(triple: str) -> tuple[bytes]:
    return (machine.compile_glue(runtime_source(), triple),)
