"""Installs PyCUDA on a machine with no GPU and no CUDA toolkit, for the tests.

PyCUDA links against the driver, so this makes a library with the driver's names and no content.
The headers are those of the `nvrtc` extra. Run it as `python -m tools.install_pycuda`.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cuda.stand_in import cuda_headers, unsupported_functions

VERSION = "2026.1"
PROFILER = """
#include <cuda.h>
typedef enum { CU_OUT_KEY_VALUE_PAIR, CU_OUT_CSV } CUoutput_mode;
extern "C" CUresult cuProfilerInitialize(const char *, const char *, CUoutput_mode);
extern "C" CUresult cuProfilerStart(), cuProfilerStop();
"""


def main():
    pip = [sys.executable, "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "names.c").write_text(unsupported_functions())
        (folder / "cudaProfiler.h").write_text(PROFILER)
        link = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so", "names.c"]
        subprocess.run(link, cwd=folder, check=True)
        wanted = ["--no-deps", "--no-binary", "pycuda", f"pycuda=={VERSION}"]
        subprocess.run([*pip, "download", "--dest", folder, *wanted], check=True)
        shutil.unpack_archive(folder / f"pycuda-{VERSION}.tar.gz", folder)
        settings = {
            "CUDA_ROOT": temporary,
            "CUDA_INC_DIR": [cuda_headers(), temporary],
            "CUDADRV_LIB_DIR": [temporary],
            "CUDA_ENABLE_CURAND": False,
            "CXXFLAGS": ["-O0", "-g0"],  # halves the time that this takes
        }
        source = folder / f"pycuda-{VERSION}"
        (source / "siteconf.py").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
        subprocess.run([*pip, "install", source], check=True)


main()
