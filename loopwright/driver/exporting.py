"""Writes kernels as a library, an archive or an object, with a C header."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loopwright.codegen.export import link
from loopwright.codegen.export.cpu_dispatch import dispatch_source
from loopwright.codegen.export.header import MARK, header, helper_names, require_c_name
from loopwright.codegen.export.resolver import resolver_source
from loopwright.codegen.llvm import machine
from loopwright.codegen.llvm.interface import emit_interface
from loopwright.driver.backends import backend_of
from loopwright.driver.kernels import Kernel
from loopwright.errors import LoopwrightError
from loopwright.files import as_path, write_together
from loopwright.target import Target

Variants = Sequence[Sequence[Kernel]]
"""A module's kernels: one list of the same functions for each variant of its target."""

_LINKERS = {".o": link.object_file, ".a": link.static_archive}


def export(
    variants: Variants, target: Target, given: str | os.PathLike[str], cc: str | None
) -> None:
    """Writes the kind of library that the path's suffix asks for, and its header beside it."""
    path = require_library_path(given)
    content = linked(variants, target, path.suffix, cc)
    cpus = ", ".join(x.cpu.name for x in target.variants)
    machines = f"{target.gpu.name} and later" if target.gpu else cpus
    signatures = [x.entry.signature for x in variants[0]]
    models = [x.entry.signature.name for x in variants[0] if x.entry.has_helpers]
    declarations = header(signatures, f"{machines} ({target.cpu.triple})", target.threads, models)
    mode = 0o666 if path.suffix in _LINKERS else 0o777
    write_together((path, content, mode), (header_path(path), declarations.encode(), 0o666))


def require_library_path(given: str | os.PathLike[str]) -> Path:
    """Returns the path, unless the library or its header would overwrite a user's own file."""
    path = as_path(given)
    is_folder = not path.name or str(given)[-1] == "/"
    if is_folder or path.suffix in (".h", ".tar", ".py", ".c", ".jsonl"):
        raise LoopwrightError(
            f"cannot export to {str(given)!r}: name a file such as libf.so, libf.a or f.o."
        )
    with suppress(OSError):
        old = header_path(path)
        if old.is_file() and old.stat().st_size and MARK.encode() not in old.read_bytes():
            raise LoopwrightError(
                f"{old} is not a header that Loopwright wrote. Move it, or use another name."
            )
    return path


def header_path(library: Path) -> Path:
    """Returns the header's path: libf.h, for libf.so and for libf.so.1.2 alike."""
    stem, versioned, _ = library.name.rpartition(".so.")
    return library.with_name(f"{stem}.h") if versioned else library.with_suffix(".h")


def linked(variants: Variants, target: Target, suffix: str, cc: str | None) -> bytes:
    """Returns the content of an object (".o"), an archive (".a") or else a shared library."""
    if "linux" not in target.cpu.triple:
        raise LoopwrightError(f"cannot export for {target.cpu.triple}: only Linux is supported.")
    kernels = [kernel for variant in variants for kernel in variant]
    names, calls = [kernel.entry.signature.name for kernel in variants[0]], called(kernels)
    models = (x.entry.signature.name for x in variants[0] if x.entry.has_helpers)
    names += (helper for name in models for helper in helper_names(name))
    for name in names:
        require_c_name(name)
        if name in calls:
            raise LoopwrightError(f"{name} is also a function that it calls. Use another name=.")
    runtime = machine.runtime_object(target.cpu.triple, target.cpu.arch, exported=True)
    cpus = [x.cpu for x in target.variants]
    if target.gpu:  # launching kernels needs no vector instructions
        cpus = [replace(cpus[0], vector_features=frozenset())]
    libraries = {name: library for name, library in calls.items() if library}
    parts = link.Parts(
        [*objects(variants, target.variants, is_exported=True), runtime],
        dispatch_source(cpus) + resolver_source(libraries),
        {symbol: array for kernel in kernels for symbol, array in kernel.data.items()},
        names,
        libraries,
    )
    return _LINKERS.get(suffix, link.shared_library)(parts, link.compiler(cc, target.cpu.arch))


def objects(variants: Variants, targets: Sequence[Target], is_exported: bool) -> list[bytes]:
    """Compiles the kernels and their entry points to object files."""
    triple = targets[0].cpu.triple
    entries = [[x.entry for x in own] for own in zip(*variants, strict=True)]
    compiled = [
        part.object_code(target, is_exported)
        for target, kernels in zip(targets, variants, strict=True)
        for kernel in kernels
        for part in kernel.parts
    ]
    resolves = any(library for kernels in variants for library in called(kernels).values())
    interface = emit_interface(entries, is_exported, resolves, targets[0].threads or 0)
    compiled.append(machine.compile_glue(interface, triple))
    return [*compiled, *backend_of(targets[0]).runtime_objects(triple)]


def called(kernels: Sequence[Kernel]) -> dict[str, str]:
    """Maps each external C function that `kernels` call to its library."""
    libraries: dict[str, str] = {}
    for name, library in (call for kernel in kernels for call in kernel.calls):
        if libraries.setdefault(name, library) != library:
            raise LoopwrightError(
                f"the calls of {name} differ in their library: {libraries[name]!r} and {library!r}."
            )
    return libraries
