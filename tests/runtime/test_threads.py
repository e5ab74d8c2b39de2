"""Which CPUs a kernel's threads get, and that no result depends on which thread computes it."""

import os
import re

import pytest

import loopwright as lw
from loopwright import te
from tests.driver.test_shipping import emulated
from tests.support import command, compiler, python


def scaling(target="llvm"):
    A = te.placeholder((1 << 18,))
    s = te.create_schedule((B := te.compute(A.shape, lambda i: A[i] * 0.3)).op)
    s[B].parallel(B.op.axis[0])
    return lw.build(s, [A, B], target, name="scale")


MODES = r"""
#include <fenv.h>
#include <stdio.h>
#include "libscale.h"
#ifdef __x86_64__
#define FLUSH(on) __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~0x8040) | (on) * 0x8040)
#else
enum { FZ = 1 << 24 };
#define FLUSH(on) __builtin_aarch64_set_fpcr((__builtin_aarch64_get_fpcr() & ~FZ) | (on) * FZ)
#endif
enum { N = 1 << 18 };
static union { float value; unsigned bits; } a[N], b[N], expected[N];

int main(void) {
  for (int i = 0; i < N; i++) a[i].value = i % 64 ? i + 0.1f : 1e-39f;
  int roundings[] = {FE_TONEAREST, FE_TONEAREST, FE_UPWARD, FE_TOWARDZERO, FE_TONEAREST};
  for (int mode = 0; mode < 5; mode++) {
    int wrong = 0;
    fesetround(roundings[mode]);
    FLUSH(mode % 2);
    for (int i = 0; i < N; i++) expected[i].value = a[i].value * 0.3f;
    for (int call = 0; call < 10; call++) {
      scale(&a->value, &b->value);
      for (int i = 0; i < N; i++) wrong += b[i].bits != expected[i].bits;
    }
    printf("%d ", wrong);
  }
}
"""


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_every_thread_rounds_and_flushes_as_the_caller_does(tmp_path, monkeypatch, arch):
    monkeypatch.setenv("LOOPWRIGHT_NUM_THREADS", "4")
    scaling(f"llvm -mtriple={arch}-linux-gnu").export_library(tmp_path / "libscale.a")
    (tmp_path / "main.c").write_text(MODES)
    flags = ["-O1", "-frounding-math", "-static", "-lm", "-pthread", "-o", "main"]
    command(compiler(arch), "main.c", "libscale.a", *flags, cwd=tmp_path)
    assert emulated(arch, "max", tmp_path / "main") == "0 " * 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    scaling().export_library((folder := tmp_path_factory.mktemp("threads")) / "libscale.so")
    return folder


def cpus_of_workers(folder, preparation, settings):
    """The CPUs of each thread that the first call starts. The caller's own must not change."""
    job = f"""
        import ctypes, os, threading
        import numpy as np
        import loopwright as lw
        def call():
            own, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
            kernel(np.ones(1 << 18, "f4"))
            for thread in set(os.listdir("/proc/self/task")) - before:
                print(*os.sched_getaffinity(int(thread)))
            print("kept" * (own == os.sched_getaffinity(0)))
        kernel, cpus = lw.runtime.load_module("libscale.so"), sorted(os.sched_getaffinity(0))
        {preparation}
    """
    inherited = {k: v for k, v in os.environ.items() if not re.match("G?OMP_|LOOPWRIGHT_NUM", k)}
    *lines, last = python(job, cwd=folder, env=inherited | settings).splitlines()
    assert last == "kept"
    return [set(map(int, line.split())) for line in lines]


OPENMP, CPUS = "ctypes.CDLL('libgomp.so.1')", os.sched_getaffinity(0)


@pytest.mark.parametrize(
    "settings",
    [
        {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "1"},
        {"OMP_PLACES": "threads"},
        {"GOMP_CPU_AFFINITY": " ".join(map(str, sorted(CPUS, reverse=True)))},
    ],
)
def test_openmps_binding_of_the_main_thread_leaves_a_kernel_all_its_cpus(folder, settings):
    plain = cpus_of_workers(folder, "call()", {})
    assert plain == [CPUS] * len(plain)
    assert cpus_of_workers(folder, f"{OPENMP}; call()", settings) == plain


def test_a_caller_that_is_pinned_does_not_pin_the_workers(folder):
    job = "threading.Thread(target=lambda: (os.sched_setaffinity(0, cpus[:1]), call())).start()"
    assert cpus_of_workers(folder, job, {"LOOPWRIGHT_NUM_THREADS": "3"}) == [CPUS, CPUS]


@pytest.mark.parametrize(
    "job",
    [
        f"os.sched_setaffinity(0, cpus[-1:]); {OPENMP}; call()",
        f"{OPENMP}; os.sched_setaffinity(0, cpus[-1:]); call()",
    ],
)
def test_a_process_that_is_pinned_stays_so(folder, job):
    settings = {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    assert cpus_of_workers(folder, job, settings) == []


def test_a_child_process_can_be_given_the_cpus_that_openmp_took():
    job = f"""
        import ctypes, os
        from loopwright.codegen.llvm import jit
        {OPENMP}
        with jit.unpinned():
            print(len(os.sched_getaffinity(0)))
        print(len(os.sched_getaffinity(0)))
    """
    printed = python(job, env=os.environ | {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"})
    assert printed.split() == [str(len(CPUS)), "1"]


def test_num_cores_sets_the_threads_of_every_kind_of_call(tmp_path):
    scaling("llvm -num-cores=5").export_library(tmp_path / "libscale.so")
    assert "A call uses 5 threads." in (tmp_path / "libscale.h").read_text()
    job = """
        import ctypes, os
        import numpy as np
        import loopwright as lw
        from loopwright import graph as G, ops, te
        def started(call):
            before = len(os.listdir("/proc/self/task"))
            call()
            print(len(os.listdir("/proc/self/task")) - before)
        a, b = np.ones((2, 1 << 18), "f4")
        A, v = te.placeholder(a.shape), G.input("v", a.shape)
        kernel = lw.compile([A, ops.exp(A)], "llvm -num-cores 3")
        model = G.Graph([v], G.exp(v)).compile("llvm -num-cores=4")
        started(lambda: kernel(a, b, threads=2))
        started(lambda: kernel(a, b))
        started(lambda: model.run([a]))
        library = ctypes.CDLL("./libscale.so")
        started(lambda: library.scale(*(ctypes.c_void_p(x.ctypes.data) for x in (a, b))))
    """
    printed = python(job, cwd=tmp_path, env=os.environ | {"LOOPWRIGHT_NUM_THREADS": "1"})
    assert printed.split() == ["1", "1", "1", "4"]  # the first three share one pool


@pytest.mark.parametrize("count", ["0", "257", "two", "-1"])
def test_a_bad_num_cores_is_named(count):
    with pytest.raises(lw.LoopwrightError, match="-num-cores must be a number from 1 to 256"):
        lw.target.Target(f"llvm -num-cores={count}")
