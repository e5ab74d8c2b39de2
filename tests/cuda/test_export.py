"""A library for a GPU stands alone, and finds the driver when it is called."""

import ctypes
import os
import sys

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from loopwright.runtime import streams
from tests.cuda.stand_in import cuda_headers
from tests.support import ROOT, command, integers, python

PROGRAM = r"""
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include "libproject.h"

#define DRIVER(name) ((__typeof__(name) *)dlsym(driver, SPELLED(name)))
#define SPELLED(name) #name

int main(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
  int status = project(NULL, NULL, 0, NULL);  /* with no context yet, it makes one current */
  if (status) return printf("%d\n", status) < 0;
  float x[3][8], y[3][8];
  CUdeviceptr from, to;
  CUstream stream;
  for (int n = 0; n < 24; n++) x[n / 8][n % 8] = n;
  if (DRIVER(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING) ||
      DRIVER(cuMemAlloc)(&from, sizeof x) || DRIVER(cuMemAlloc)(&to, sizeof y) ||
      DRIVER(cuMemcpyHtoDAsync)(from, x, sizeof x, stream) ||
      project((float *)from, (float *)to, 3, stream) ||
      DRIVER(cuMemcpyDtoHAsync)(y, to, sizeof y, stream) || DRIVER(cuStreamSynchronize)(stream))
    return 1;
  for (int n = 0; n < 24; n++) printf("%g\n", y[n / 8][n % 8]);
  return project(NULL, NULL, -1, stream) != LOOPWRIGHT_BAD_SIZE;
}
"""
W = integers(8, 8)


@pytest.fixture
def library(tmp_path):
    X = te.placeholder((te.var("n"), 8), name="stream")
    args = [X, ops.matmul(ops.matmul(X, te.constant(W)), te.constant(W))]
    lw.compile(args, "cuda", "project").export_library(tmp_path / "libproject.so")
    (tmp_path / "main.c").write_text(PROGRAM)
    flags = [
        "-Wall",
        "-Werror",
        f"-isystem{cuda_headers()}",
        "-L.",
        "-lproject",
        "-ldl",
        f"-Wl,-rpath,{tmp_path}",
    ]
    command("cc", "main.c", "-o", "main", *flags, cwd=tmp_path)
    return tmp_path / "libproject.so"


@pytest.mark.smoke
def test_a_c_program_passes_device_pointers_and_a_stream(library):
    got = np.array(command(library.with_name("main")).split(), "f4").reshape(3, 8)
    np.testing.assert_array_equal(got, np.arange(24).reshape(3, 8) @ W @ W)
    assert "cuda" not in command("readelf", "--dynamic", library)
    symbols = command("nm", "--dynamic", "--defined-only", library).split()[2::3]
    assert sorted(symbols) == ["project"]


def test_with_no_gpu_it_returns_a_code(library, count):
    main = library.with_name("main")
    assert (
        command(main, env=os.environ | {"STAND_IN_GPUS": "0"}) == "1100\n"
    )  # CUDA_ERROR_NO_DEVICE
    assert command(main, env=os.environ | {"STAND_IN_VERSION": "12080"}) == "4\n"
    if "libcuda.so.1" not in command("/sbin/ldconfig", "-p"):
        assert command(main, env={}) == "4\n"


def test_loading_it_needs_no_compiler(library):
    printed = python(f"""
        import loopwright as lw, numpy as np, sys
        x, y = np.ones((2, 5, 8), "f4")
        lw.runtime.load_module({str(library)!r})(x, y)
        print(y.sum(), any(name.startswith(("llvmlite", "cuda.bindings")) for name in sys.modules))
    """)
    assert printed.split() == [str(5 * (W @ W).sum()), "False"]


def test_unloading_it_frees_the_gpu(library, count):
    before = count("modules"), count("allocations")
    handle = ctypes.CDLL(str(library))
    with streams.on_device(0):
        assert handle.project(None, None, ctypes.c_int64(0), None) == 0
    assert count("modules") == before[0] + 1
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle._handle))
    assert (count("modules"), count("allocations")) == before


@pytest.mark.smoke
def test_the_tutorial_runs():
    assert (
        command(sys.executable, ROOT / "tutorials" / "gpu.py", "--size", "64").count("right, in")
        == 4
    )
