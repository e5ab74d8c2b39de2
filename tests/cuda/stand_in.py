"""Builds the stand-in driver, and gives it the source of whatever NVRTC compiles."""

import ctypes
import itertools
import os
import re
import shlex
import struct
import subprocess
import zlib
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

EMULATION = Path(__file__).parent / "emulation"
_SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
_ASSEMBLY = re.compile(r'asm(?: volatile)?\((".*?")(.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"([=+]?)[a-z]"(\([^"]*\))')
_KERNEL = re.compile(r"__launch_bounds__\((\d+).*?\) (\w+)\((.*?)\) \{", re.DOTALL)


def cuda_headers():
    return find_nvidia_header_directory("cudart")


def unsupported_functions():
    """C that defines every function of `cuda.h`, weakly, to fail with CUDA_ERROR_NOT_SUPPORTED."""
    command = ["cc", "-E", f"{cuda_headers()}/cuda.h"]
    declarations = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    names = {*re.findall(r"CUresult\s+(cu\w+)\s*\(", declarations)}
    names |= {"cuProfilerInitialize", "cuProfilerStart", "cuProfilerStop"}
    return "".join(
        f"__attribute__((weak)) int {x}(void) {{ return 801; }}\n" for x in sorted(names)
    )


def build(folder):
    """Puts libcuda.so.1 in `folder`, and returns the environment of a process that is to use it."""
    (folder / "names.c").write_text(unsupported_functions())
    compiler = ["c++", "-std=c++17", "-fcf-protection=none", f"-I{EMULATION}"]
    parts = [EMULATION / "runner.cc", EMULATION / "ptx.cc"]
    runner = subprocess.Popen([*compiler, "-O1", "-c", *parts], cwd=folder)
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    sources = [f"-I{cuda_headers()}", EMULATION / "driver.cc", "-x", "c", "names.c", "-w"]
    subprocess.run([*compiler, *library, *sources], cwd=folder, check=True)
    assert runner.wait() == 0
    flags = [*_SANITIZERS, "-fsanitize-sections=block_memory", "-fno-strict-aliasing"]
    flags += ["-ffp-contract=off", "-Wno-psabi", "-include", "emulation.h"]
    flags += [str(folder / f"{part.stem}.o") for part in parts]
    script = f'{shlex.join([*compiler, *flags])} "$1.cc" -o "$1.$$.new" && mv "$1.$$.new" "$1"\n'
    (folder / "build").write_text(script)
    (folder / "sitecustomize.py").write_text(_FOR_CHILDREN)
    return {
        "STAND_IN_FOLDER": str(folder),
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])]),
    }


_FOR_CHILDREN = "from tests.cuda.stand_in import record_sources\n\nrecord_sources()\n"


def load(folder):
    """From here on, this process finds the stand-in by the driver's name."""
    library = ctypes.CDLL(str(folder / "libcuda.so.1"))
    library.stand_in_count.restype = ctypes.c_long
    record_sources()
    return library


def record_sources():
    from loopwright.codegen.cuda import nvrtc

    compile_source = nvrtc.compile_source

    def recording(source, gpu):
        image = compile_source(source, gpu)
        _record(Path(os.environ["STAND_IN_FOLDER"]), source, gpu, image)
        return image

    nvrtc.compile_source = recording


def _record(folder, source, gpu, image):
    calls, listing = [], []
    for number, (threads, name, params) in enumerate(_KERNEL.findall(source)):
        kinds, words = list(map(_kinds, params.split(","))), itertools.count()
        each = (", ".join(f"arguments[{next(words)}]" for _ in own) for own in kinds)
        arguments = ", ".join(f"{{{x}}}" if "," in x else x for x in each)
        calls.append(f"  if (number == {number}) {name}({arguments});")
        listing.append(f"{name} {threads} {''.join(kinds)}")
    # Host code has no way to give an array its address at run time.
    source = re.sub(r"extern __shared__ .* (\w+)\[\];", r"auto \1 = dynamic_shared;", source)
    main = "\n".join(["void run_kernel(int number, Argument *arguments) {", *calls, "}\n"])
    source = f"#define __CUDA_ARCH__ {gpu.arch}0\n{_ASSEMBLY.sub(_emulated, source)}{main}"
    own_features = "#define __CUDA_ARCH_FEAT_SM90_ALL\n" * ("wgmma" in source)
    (sections_at,) = struct.unpack_from("<Q", image.cubin, 40)
    for content, text in (
        (image.cubin[:sections_at], own_features + source),
        (image.ptx.encode(), source),
    ):
        program = f"kernels{zlib.crc32(text.encode())}"
        _write(folder / f"{program}.cc", text)
        _write(folder / str(zlib.crc32(content)), "\n".join([f"{gpu.arch} {program}", *listing]))


def _kinds(param):
    """A letter for each word: a pointer or a scalar, in capitals if it is not the first."""
    if maps := re.search(r"lw_tensor_maps<(\d+)>", param):
        return "p" + (("P" + "S" * 15) * int(maps[1]))[1:]
    return "p" if "*" in param else "s"


def _emulated(assembly):
    """Turns `asm("add %0, %1;" : "+r"(a) : "r"(b));` into a call of the emulator."""
    operands = _OPERAND.findall(assembly[2])
    listed = ", ".join(f"ptx::{'out' if is_written else 'in'}{x}" for is_written, x in operands)
    return f"ptx::run({assembly[1]}, {{{listed}}});"


def _write(path, text):
    """Workers may write the same file at once."""
    temporary = path.with_suffix(f".{os.getpid()}.tmp")
    temporary.write_text(text)
    temporary.replace(path)
