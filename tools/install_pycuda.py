"""Installs PyCUDA on a machine with no GPU and no CUDA toolkit, for the tests.

PyCUDA links against the driver, so this builds a stub library that has the driver's symbols.
The headers are those of the `nvrtc` extra. Run it as `python -m tools.install_pycuda`.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cuda.stand_in import cuda_headers, unsupported_functions

VERSION = "2026.1"
PIP = [sys.executable, "-m", "pip", "--quiet"]
PROFILER = """
#include <cuda.h>
typedef enum { CU_OUT_KEY_VALUE_PAIR, CU_OUT_CSV } CUoutput_mode;
extern "C" CUresult cuProfilerInitialize(const char *, const char *, CUoutput_mode);
extern "C" CUresult cuProfilerStart(), cuProfilerStop();
"""


def configured_source(folder):
    """Fetches and configures PyCUDA in `folder`, and returns the path for pip to build."""
    (folder / "names.c").write_text(unsupported_functions())
    (folder / "cudaProfiler.h").write_text(PROFILER)
    link = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so", "names.c"]
    subprocess.run(link, cwd=folder, check=True)
    wanted = ["--no-deps", "--no-binary", "pycuda", f"pycuda=={VERSION}"]
    subprocess.run([*PIP, "download", "--dest", folder, *wanted], check=True)
    shutil.unpack_archive(folder / f"pycuda-{VERSION}.tar.gz", folder)
    settings = {
        "CUDA_ROOT": str(folder),
        "CUDA_INC_DIR": [cuda_headers(), str(folder)],
        "CUDADRV_LIB_DIR": [str(folder)],
        "CUDA_ENABLE_CURAND": False,
        "CXXFLAGS": ["-O0", "-g0"],  # halves the time that this takes
    }
    source = folder / f"pycuda-{VERSION}"
    (source / "siteconf.py").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
    return source


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        subprocess.run([*PIP, "install", configured_source(Path(temporary))], check=True)
