"""Loads objects into this process. All of them share one copy of the native runtime."""

from __future__ import annotations

import ctypes
import itertools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from loopwright.codegen.export.resolver import pointer_symbol
from loopwright.codegen.llvm import machine
from loopwright.codegen.llvm.interface import RUNTIME_SYMBOLS, UNLOAD_SYMBOL
from loopwright.runtime.externs import find
from loopwright.runtime.library import LIBRARY_SYMBOL, Library, require_valid_thread_count
from loopwright.target import Target

_CALLED_FROM_HERE = ("loopwright_after_fork", "loopwright_allowed_cpus", "loopwright_thread_count")

_numbers = itertools.count()


def load(
    objects: Sequence[bytes], data: Mapping[str, Any], calls: Mapping[str, str], unloads: bool
) -> Library:
    """Links `objects` into this process, against the arrays in `data` and external functions.

    `calls` maps each of those functions to its library. If `unloads`, the code has an unload
    function, which is called when the library is dropped.
    """
    externs = {name: find(name, library) for name, library in calls.items()}
    pointers = ((name, address) for name, (address, _) in externs.items() if calls[name])
    data = {**data, **{pointer_symbol(name): np.array([x], np.uintp) for name, x in pointers}}
    addresses = {symbol: array.ctypes.data for symbol, array in data.items()}
    addresses |= {name: address for name, (address, _) in externs.items() if not calls[name]}
    with machine.LOCK:
        engine, runtime = _engine()
        builder = llvm.JITLibraryBuilder().add_current_process().export_symbol(LIBRARY_SYMBOL)
        for image in objects:
            builder.add_object_img(image)
        for symbol, address in ({x: runtime[x] for x in RUNTIME_SYMBOLS} | addresses).items():
            builder.import_symbol(symbol, address)
        if unloads:
            builder.export_symbol(UNLOAD_SYMBOL)
        code = builder.link(engine, f"module{next(_numbers)}")
    library = Library([code[LIBRARY_SYMBOL]], keep_alive=(code, data, externs))
    if unloads:
        unload = ctypes.CFUNCTYPE(None)(code[UNLOAD_SYMBOL])
        weakref.finalize(library, lambda _: unload(), code).atexit = False  # keeps it loaded
    return library


def thread_count() -> int:
    """Returns how many threads a kernel's parallel loops use in this process."""
    require_valid_thread_count()
    with machine.LOCK:
        _, runtime = _engine()
    return int(ctypes.CFUNCTYPE(ctypes.c_int64)(runtime["loopwright_thread_count"])())


@contextmanager
def unpinned() -> Iterator[None]:
    """Lets this thread use all the CPUs of the process, so that a child process inherits them."""
    with machine.LOCK:
        _, runtime = _engine()
    words, before = (ctypes.c_uint64 * 128)(), os.sched_getaffinity(0)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(runtime["loopwright_allowed_cpus"])(words)
    allowed = {n for n in range(64 * len(words)) if words[n // 64] >> n % 64 & 1}
    if allowed == before:
        yield
        return
    os.sched_setaffinity(0, allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@cache
def _engine() -> tuple[Any, Any]:
    cpu = Target("llvm").cpu
    image = machine.runtime_object(cpu.triple, cpu.arch, exported=False)
    engine = llvm.create_lljit_compiler(machine.target_machine(cpu.triple), use_jit_link=True)
    builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(image)
    for symbol in (*RUNTIME_SYMBOLS, *_CALLED_FROM_HERE):
        builder.export_symbol(symbol)
    runtime = builder.link(engine, "runtime")
    os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(runtime["loopwright_after_fork"]))
    return engine, runtime
