"""What `build` returns: a runtime module that also has its source, and can be exported."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from loopwright.codegen import link
from loopwright.codegen.cuda.driver import runtime_source
from loopwright.codegen.header import header, require_c_name
from loopwright.codegen.llvm import jit, machine
from loopwright.codegen.llvm.externs import calls_in
from loopwright.codegen.llvm.interface import emit_interface
from loopwright.driver import device_code
from loopwright.driver.backends import Kernel
from loopwright.driver.device_code import DeviceCode
from loopwright.errors import LoopwrightError
from loopwright.runtime import Module
from loopwright.runtime.externs import address_of
from loopwright.runtime.library import LIBRARY_SYMBOL, exported_symbol
from loopwright.target import Target

_FORMS = {"": "ir", "ll": "ir", "asm": "assembly", "s": "assembly"}


class CompiledModule(Module):
    """Native functions for one target. They can be called if this machine can run that target."""

    origin = "schedule"  # or, from `lw.compile`, "record" or "model"

    def __init__(self, kernels: Sequence[Kernel], target: Target) -> None:
        self.target = target
        self._kernels = kernels
        self._objects = [machine.compile_kernel(kernel.source, target) for kernel in kernels]
        self._objects += [_gpu_runtime(target.cpu.triple)] if target.gpu else []
        self._data = {symbol: array for kernel in kernels for symbol, array in kernel.data.items()}
        signatures = [kernel.entry.signature for kernel in kernels]
        self._calls = calls_in(kernel.entry.function for kernel in kernels)
        if target.host.runs_here:
            functions = {x.function: address_of(x.function, x.library) for x in self._calls}
            objects = [*self._objects, self._interface(LIBRARY_SYMBOL, for_c=False)]
            super().__init__(signatures, jit.load(objects, self._data, functions, bool(target.gpu)))
        else:
            reason = (
                f'this CPU cannot run code for "{target.host}". Export it, or build for "llvm".'
            )
            super().__init__(signatures, reason)

    @property
    def imported_modules(self) -> list[DeviceCode]:
        """For a GPU, the device code of each function."""
        return [kernel.device_code for kernel in self._kernels if kernel.device_code]

    def get_source(self, fmt: str = "ll") -> str:
        """Optimised LLVM IR ("ll") or assembly ("asm"), or a GPU's kernels as "cu" or "ptx"."""
        if self.target.gpu and fmt in device_code.FORMS:
            return "\n".join(code.get_source(fmt) for code in self.imported_modules)
        if fmt not in _FORMS:
            forms = '"cu", "ptx", ' * bool(self.target.gpu)
            raise LoopwrightError(f'unknown source format {fmt!r}. Use {forms}"ll" or "asm".')
        sources = (kernel.source for kernel in self._kernels)
        return "\n".join(machine.compile_kernel(x, self.target, _FORMS[fmt]) for x in sources)

    def export_library(self, path: str | os.PathLike[str], cc: str | None = None) -> None:
        """Writes a shared library, and beside it a C header with the suffix `.h`.

        The library holds its constants and its thread pool, and needs only the C library. It is
        linked by `cc`, or else by the compiler that the CC environment variable names, or by "cc".
        One for a GPU holds the device code too, and finds the driver when it is first called.
        """
        library = Path(path)
        if library.suffix in (".h", ".o", ".a", ".tar") or not library.name:
            raise LoopwrightError(f"cannot export to {str(path)!r}: name a file such as libf.so.")
        link.write_atomically(library, link.shared_library(self._parts(), cc), 0o777)
        cpu, gpu = self.target.cpu, self.target.gpu
        device = f"{gpu.name} and later" if gpu else cpu.name
        declarations = header(self._signatures, f"{device} ({cpu.triple})")
        link.write_atomically(_header_path(library), declarations.encode(), 0o666)

    def save(self, path: str | os.PathLike[str], fmt: str = "", cc: str | None = None) -> None:
        """Writes an object file ("o"), LLVM IR ("ll") or assembly ("s"), by `fmt` or the suffix."""
        form = fmt or Path(path).suffix[1:]
        if form not in ("o", *filter(None, _FORMS)):
            raise LoopwrightError(
                f"cannot save as {str(path)!r}. Name a .o, .ll or .s file, or use export_library."
            )
        content = (
            link.object_file(self._parts(), cc) if form == "o" else self.get_source(form).encode()
        )
        link.write_atomically(Path(path), content, 0o666)

    def _parts(self) -> link.Parts:
        names = [signature.name for signature in self._signatures]
        for name in names:
            require_c_name(name)
            link.require_not_in_libc(name)
            if name in (call.function for call in self._calls):
                raise LoopwrightError(
                    f"{name} is also a function that it calls. Use another name=."
                )
        cpu, table = self.target.cpu, exported_symbol(self._signatures)
        runtime = machine.runtime_object(cpu.triple, cpu.arch, exported=True)
        objects = [*self._objects, self._interface(table, for_c=True), runtime]
        libraries = sorted({call.library for call in self._calls if call.library})
        return link.Parts(objects, self._data, [*names, table], libraries)

    def _interface(self, table: str, for_c: bool) -> bytes:
        source = emit_interface([kernel.entry for kernel in self._kernels], table, for_c)
        return machine.compile_glue(source, self.target.cpu.triple)


@cache
def _gpu_runtime(triple: str) -> bytes:
    return machine.compile_glue(runtime_source(), triple)


def _header_path(library: Path) -> Path:
    """libf.h, for libf.so and for libf.so.1.2 alike."""
    stem, versioned, _ = library.name.rpartition(".so.")
    return library.with_name(f"{stem}.h") if versioned else library.with_suffix(".h")
