"""Links objects and constant data into a library, an archive or one object, with a C compiler."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from loopwright.errors import LoopwrightError
from loopwright.files import temporary_folder, writing_temporaries
from loopwright.target.cpus import arch_of

_NO_EXECUTABLE_STACK = '.section .note.GNU-stack,"",%progbits'


class Parts(NamedTuple):
    """The inputs of the linker. Only the symbols in `exports` are visible in the result."""

    objects: Sequence[bytes]
    c_source: str
    data: Mapping[str, NDArray[Any]]
    exports: Sequence[str]
    libraries: Mapping[str, str]  # the path of the user's library that has each external function


def shared_library(parts: Parts, cc: Sequence[str]) -> bytes:
    """Links a shared library, and returns its content."""
    with _build_folder(parts, cc) as (folder, inputs):
        (folder / "exports").write_text(f"{{ global: {'; '.join(parts.exports)}; local: *; }};\n")
        for place in dict.fromkeys(Path(x).parent for x in parts.libraries.values()):
            inputs += ["-Xlinker", f"-rpath={place}"]  # where to look for a soname
        link_shared(folder / "output", [*inputs, "-Wl,--version-script=exports"], cc, folder)
        return (folder / "output").read_bytes()


def object_file(parts: Parts, cc: Sequence[str]) -> bytes:
    """Links one object file. Its runtime's symbols are local, so several can share a program."""
    with _build_folder(parts, cc) as (folder, inputs):
        _run([*cc, "-r", "-nostdlib", "-o", "output", *inputs], folder)
        kept = (f"--keep-global-symbol={name}" for name in parts.exports)
        _run([_tool("objcopy", cc, folder), *kept, "output"], folder)
        return (folder / "output").read_bytes()


def static_archive(parts: Parts, cc: Sequence[str]) -> bytes:
    """Returns the content of an archive whose only member is what `object_file` makes."""
    with temporary_folder() as folder, writing_temporaries():
        member = f"{parts.exports[0][:200]}.o"
        (folder / member).write_bytes(object_file(parts, cc))
        _run([_tool("ar", cc, folder), "rcsD", "output.a", member], folder)  # D: with no dates
        return (folder / "output.a").read_bytes()


def link_shared(output: Path, inputs: Sequence[str], cc: Sequence[str], folder: Path) -> None:
    """Links `inputs`, from within `folder`. An undefined symbol is an error now, not at loading."""
    flags = ["-Wl,--no-undefined,--as-needed", "-lm", "-ldl", "-pthread"]
    _run([*cc, "-shared", "-o", str(output), *inputs, *flags], folder)
    if not output.exists():
        raise LoopwrightError(f"{cc[0]} could not link the library: it wrote nothing.")


def compiler(cc: str | None, arch: str | None = None) -> list[str]:
    """Returns the command of a C compiler for `arch`: `cc`, or else $CC, or else the usual one."""
    if not isinstance(cc, str | None):
        raise LoopwrightError(f"cc must be the command of a C compiler, got {cc!r}.")
    is_cross = arch not in (None, arch_of(platform.machine()))
    usual = f"{arch}-linux-gnu-gcc" if is_cross else "cc"
    try:
        program, *flags = shlex.split(text := cc or os.environ.get("CC", "")) or [usual]
    except ValueError as error:
        raise LoopwrightError(f"cannot read the compiler's command {text!r}: {error}.") from None
    if (found := shutil.which(program)) is None:
        package = f"gcc-{arch}-linux-gnu".replace("_", "-") if is_cross else "gcc or clang"
        raise LoopwrightError(
            f"exporting a library needs a C compiler to link it, and {program} was not found.\n"
            f"  Install {package}, or name one with cc= or the CC environment variable."
        )
    command = [str(Path(found).absolute()), *flags]
    if is_cross and (made := arch_of(_run([*command, "-dumpmachine"], Path()).strip())) != arch:
        if cc or program == usual:
            raise LoopwrightError(f"{program} links for {made}, and the target is {arch}.")
        return compiler(usual, arch)  # CC is for this machine
    return command


@contextmanager
def _build_folder(parts: Parts, cc: Sequence[str]) -> Iterator[tuple[Path, list[str]]]:
    """Writes the linker's inputs to a temporary folder, and yields it with their names."""
    with temporary_folder() as folder, writing_temporaries():
        for name, library in parts.libraries.items():
            _require_function(name, library, cc, folder)
        inputs = [f"part{n}.o" for n in range(len(parts.objects))]
        for name, image in zip(inputs, parts.objects, strict=True):
            (folder / name).write_bytes(image)
        (folder / "data.s").write_text(_data_assembly(parts.data, folder))
        (folder / "choice.c").write_text(parts.c_source)
        flags = ["-O1", "-fPIC", "-fno-stack-protector", "-fno-lto"]
        _run([*cc, *flags, "-c", "choice.c", "-o", "choice.o"], folder)
        yield folder, [*inputs, "choice.o", "data.s"]


def _require_function(name: str, library: str, cc: Sequence[str], folder: Path) -> None:
    """Checks by a trial link that `library` defines `name`, so the error comes at export time."""
    (folder / "check.s").write_text(f"{_NO_EXECUTABLE_STACK}\n.data\n.quad {name}\n")
    link_shared(folder / "check", ["check.s", str(Path(library).absolute())], cc, folder)


def _data_assembly(data: Mapping[str, NDArray[Any]], folder: Path) -> str:
    """Returns assembly that embeds the arrays. Equal ones, as variants often have, are shared."""
    copies: dict[bytes, list[str]] = defaultdict(list)
    for symbol, array in data.items():
        copies[hashlib.sha256(array.reshape(-1).view("u1").data).digest()].append(symbol)
    lines = [_NO_EXECUTABLE_STACK, ".section .rodata"]
    for first, *others in copies.values():
        (folder / first).write_bytes(data[first].reshape(-1).view("u1").data)
        lines += [".balign 64", *(f".globl {symbol}\n{symbol}:" for symbol in (first, *others))]
        lines += [f'.incbin "{first}"' if data[first].size else ".byte 0"]
    return "\n".join(lines) + "\n"


def _tool(name: str, cc: Sequence[str], folder: Path) -> str:
    return _run([*cc, f"-print-prog-name={name}"], folder).strip()


def _run(command: Sequence[str], folder: Path) -> str:
    try:
        result = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise LoopwrightError(f"cannot run {command[0]}: {error.strerror}.") from error
    if result.returncode:
        raise LoopwrightError(f"{command[0]} could not link the library:\n{result.stderr}")
    return result.stdout
