"""The module that `build` returns. Beyond being called, it shows its source and can be exported."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from loopwright.codegen.llvm import jit, machine
from loopwright.driver import exporting
from loopwright.driver.kernels import DEVICE_FORMATS, DeviceCode
from loopwright.errors import LoopwrightError
from loopwright.files import write_atomically
from loopwright.runtime import Module
from loopwright.runtime.ndarray import aligned_copy
from loopwright.target import Target, cpus
from loopwright.version import __version__

_FORMS = {"": "ir", "ll": "ir", "asm": "assembly", "s": "assembly"}


class CompiledModule(Module):
    """Native functions for one target. They can be called if this machine can run that target."""

    origin = "schedule"
    """Who chose the loops: the user's "schedule", a tuning "record" or the cost "model"."""

    arguments: Mapping[str, Any] = MappingProxyType({})  # each function's tensors, for derivatives
    scripts: Mapping[str, Callable[[], str]] = MappingProxyType({})  # of automatic schedules

    def __init__(self, variants: exporting.Variants, target: Target) -> None:
        self.target, self._all_kernels = target, variants
        self._chosen = chosen = target.best_here
        self._kernels = kernels = variants[target.variants.index(chosen)]
        signatures, calls = [x.entry.signature for x in kernels], exporting.called(kernels)
        sources = (x.source for kernel in kernels for x in kernel.parts)
        needed = (x for source in sources for x in machine.declared_features(source))
        if chosen.host.runs_here and all(cpus.has_feature(cpus.host(), x) for x in needed):
            objects = exporting.objects([kernels], [chosen], is_exported=False)
            data = {symbol: array for kernel in kernels for symbol, array in kernel.data.items()}
            super().__init__(signatures, jit.load(objects, data, calls, bool(target.gpu)))
        else:
            why = f'this CPU cannot run code for "{target.host}". Export it, or build for "llvm".'
            super().__init__(signatures, why)

    def __reduce__(self) -> tuple[Any, ...]:
        scripts = {name: write() for name, write in self.scripts.items()}
        state = self.entry_name, self._threads or None, self.origin, scripts
        return _unpickled, (__version__, self._all_kernels, self.target, *state)

    @property
    def imported_modules(self) -> list[DeviceCode]:
        """For a GPU, the device code of each function."""
        return [x.device_code for kernel in self._kernels for x in kernel.parts if x.device_code]

    def script(self) -> str:
        """Returns the schedule that `lw.compile` chose, as Python to read, paste and edit.

        It defines `schedule`, which takes the kernel's tensors. If calls choose among several
        schedules by their sizes, it defines `schedule_1`, `schedule_2` and so on.
        """
        if self.entry_name not in self.scripts:
            raise LoopwrightError(
                f"lw.compile did not choose the schedule of {self.entry_name}.\n"
                "  Call script() on the schedule or on the tuning result that it was built from."
            )
        return self.scripts[self.entry_name]()

    def get_source(self, fmt: str = "ll") -> str:
        """Returns optimised LLVM IR ("ll") or assembly ("asm"), or a GPU's "cu" or "ptx"."""
        if self.target.gpu and fmt in DEVICE_FORMATS:
            return "\n".join(code.get_source(fmt) for code in self.imported_modules)
        if fmt not in _FORMS:
            forms = '"cu", "ptx", ' * bool(self.target.gpu)
            raise LoopwrightError(f'unknown source format {fmt!r}. Use {forms}"ll" or "asm".')
        sources = (x.source for kernel in self._kernels for x in kernel.parts)
        listings = (machine.listing(x, self._chosen, _FORMS[fmt] == "assembly") for x in sources)
        return "\n".join(x.assembly or x.ir for x in listings)

    def export_library(self, path: str | os.PathLike[str], cc: str | None = None) -> None:
        """Writes a header and a shared library or, by the suffix, an archive (.a) or an object.

        The library holds its constants and its thread pool, and needs only the C library. It is
        linked by `cc`, or else by $CC, or else by the usual compiler for the target. A library for
        a GPU also holds the device code, and finds the CUDA driver when it is first called.
        """
        exporting.export(self._all_kernels, self.target, path, cc)

    def save(self, path: str | os.PathLike[str], fmt: str = "", cc: str | None = None) -> None:
        """Writes an object file ("o"), LLVM IR ("ll") or assembly ("s"), by `fmt` or the suffix."""
        form = fmt or Path(path).suffix[1:]
        if form not in ("o", *filter(None, _FORMS)):
            raise LoopwrightError(
                f"cannot save as {str(path)!r}. Name a .o, .ll or .s file, or use export_library."
            )
        if form == "o":
            content = exporting.linked(self._all_kernels, self.target, ".o", cc)
        else:
            content = self.get_source(form).encode()
        write_atomically(Path(path), content, 0o666)


def _unpickled(version: str, *state: Any) -> CompiledModule:
    if version != __version__:
        raise LoopwrightError(
            f"this module was pickled by Loopwright {version}, and this is {__version__}.\n"
            "  To keep a module across releases, use export_library."
        )
    variants, target, name, threads, origin, scripts = state
    placed = [
        [x._replace(data={k: aligned_copy(v) for k, v in x.data.items()}) for x in own]
        for own in variants
    ]
    module = CompiledModule(placed, target)
    module.origin = origin
    module.scripts = {key: partial(str, text) for key, text in scripts.items()}
    return module[name].with_threads(threads)
