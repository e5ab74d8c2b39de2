"""Loads objects into this process. All of them share one copy of the native runtime."""

from __future__ import annotations

import ctypes
import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from loopwright.codegen.llvm import machine
from loopwright.codegen.llvm.interface import RUNTIME_SYMBOLS, UNLOAD_SYMBOL
from loopwright.runtime.library import LIBRARY_SYMBOL, Library, require_valid_thread_count
from loopwright.target import Target

_numbers = itertools.count()


def load(
    objects: Sequence[bytes], data: Mapping[str, Any], functions: Mapping[str, int], unloads: bool
) -> Library:
    """Links `objects` to the arrays in `data` and the addresses in `functions`, by symbol.

    If the code `unloads`, it is told when the library goes.
    """
    with machine.LOCK:
        engine, runtime = _engine()
        builder = llvm.JITLibraryBuilder().add_current_process().export_symbol(LIBRARY_SYMBOL)
        for image in objects:
            builder.add_object_img(image)
        for symbol in RUNTIME_SYMBOLS:
            builder.import_symbol(symbol, runtime[symbol])
        for symbol, array in data.items():
            builder.import_symbol(symbol, array.ctypes.data)
        for symbol, address in functions.items():
            builder.import_symbol(symbol, address)
        if unloads:
            builder.export_symbol(UNLOAD_SYMBOL)
        code = builder.link(engine, f"module{next(_numbers)}")
    library = Library([code[LIBRARY_SYMBOL]], keep_alive=(code, data))
    if unloads:
        unload = ctypes.CFUNCTYPE(None)(code[UNLOAD_SYMBOL])
        weakref.finalize(library, lambda _: unload(), code).atexit = False  # holds the code
    return library


def thread_count() -> int:
    """How many threads a kernel's parallel loops use in this process."""
    require_valid_thread_count()
    with machine.LOCK:
        _, runtime = _engine()
    return int(ctypes.CFUNCTYPE(ctypes.c_int64)(runtime["loopwright_thread_count"])())


@cache
def _engine() -> tuple[Any, Any]:
    cpu = Target("llvm").cpu
    image = machine.runtime_object(cpu.triple, cpu.arch, exported=False)
    engine = llvm.create_lljit_compiler(machine.target_machine(cpu.triple), use_jit_link=True)
    builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(image)
    for symbol in (*RUNTIME_SYMBOLS, "loopwright_after_fork", "loopwright_thread_count"):
        builder.export_symbol(symbol)
    runtime = builder.link(engine, "runtime")
    os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(runtime["loopwright_after_fork"]))
    return engine, runtime
