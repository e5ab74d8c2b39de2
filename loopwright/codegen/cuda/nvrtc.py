"""Compiles CUDA C with NVRTC, which needs no GPU and no driver."""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

from loopwright.errors import LoopwrightError
from loopwright.target.gpus import Gpu

_REPORT = re.compile(
    r"Compiling entry function '(\w+)'.*?Function properties for \1\s.*?(\d+) bytes stack frame, "
    r"(\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)
# NVRTC labels PTX with its own version, and an older driver refuses that. Our kernels need only
# CUDA 13.0, the oldest driver that we accept, so we relabel the PTX with that release's version.
_VERSION, _OLDEST_PTX = re.compile(r"^\.version \S+", re.MULTILINE), "9.0"


class Usage(NamedTuple):
    """The registers and local memory that each thread of a kernel uses, as NVRTC reports them."""

    registers: int
    spilled_bytes: int  # of registers that did not fit
    stack_bytes: int  # those, and any array that could not be kept in registers


class Image(NamedTuple):
    cubin: bytes
    ptx: str
    usage: dict[str, Usage]  # by the name of the kernel


def compile_source(source: str, gpu: Gpu) -> Image:
    """Compiles a cubin for `gpu`, and PTX that later architectures can load too."""
    if "wgmma" not in source or not gpu.has_warpgroups:
        return _compiled(source, gpu.name)
    # Only sm_90a has wgmma, and no other GPU loads its PTX. The source has a way round it.
    portable = _compiled(source, f"compute_{gpu.arch}")
    return _compiled(source, f"{gpu.name}a")._replace(ptx=portable.ptx)


def _compiled(source: str, arch: str) -> Image:
    nvrtc, folders = _toolchain()

    def call(function: str, *args: Any) -> Any:
        status, *results = getattr(nvrtc, f"nvrtc{function}")(*args)
        if status:
            raise LoopwrightError(f"NVRTC failed in nvrtc{function}: {status.name}.")
        return results[0] if results else None

    def result(kind: str) -> bytes:
        content = bytearray(call(f"Get{kind}Size", program))
        call(f"Get{kind}", program, content)
        return bytes(content)

    # NVRTC's cache is off, as a hit would not report the register usage.
    options = [f"-arch={arch}", "-std=c++17", "--ptxas-options=-v", "--no-cache"]
    options += (f"-I{folder}" for folder in folders)
    program = call("CreateProgram", source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = result("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise LoopwrightError(f"NVRTC could not compile the kernels ({status.name}):\n{log}")
        reports = _REPORT.findall(log)
        usage = {name: Usage(int(c), int(b), int(a)) for name, a, b, c in reports}
        ptx = _VERSION.sub(f".version {_OLDEST_PTX}", result("PTX").rstrip(b"\0").decode(), 1)
        return Image(result("CUBIN"), ptx, usage)
    finally:
        call("DestroyProgram", program)


def version() -> str | None:
    try:
        _, major, minor = _toolchain()[0].nvrtcVersion()
    except LoopwrightError:
        return None
    return f"{major}.{minor}"


@cache
def _toolchain() -> tuple[Any, list[str]]:
    """Returns NVRTC's bindings, and the folders with the headers for 16-bit floats."""
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError) as error:
        raise LoopwrightError(
            f"compiling for a GPU needs NVRTC: {str(error).splitlines()[0]}.\n"
            "  Install it with: pip install 'loopwright[nvrtc]'"
        ) from error
    folders = dict.fromkeys(map(find_nvidia_header_directory, ("cudart", "nvcc", "cccl")))
    return nvrtc, [folder for folder in folders if folder]
