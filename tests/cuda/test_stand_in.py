"""The stand-in refuses what a driver refuses, so that code which passes on it passes on a GPU."""

import pickle
from ctypes import c_float, c_int, c_size_t, c_void_p

import numpy as np
import pytest

import loopwright as lw
from loopwright import libcuda
from loopwright.codegen.cuda import nvrtc
from loopwright.runtime import streams
from tests.cuda.support import plain
from tests.support import chain, python

pytestmark = pytest.mark.usefixtures("count")


def new(function, *args, device=0):
    with streams.on_device(device):
        return c_void_p(libcuda.fetch(c_void_p, function, *args))


def recorded(flags):
    libcuda.call("cuEventRecord", event := new("cuEventCreate", flags), None)
    return event


MISTAKES = {
    "a device that is not there": (
        "INVALID_DEVICE",
        lambda: libcuda.fetch(c_int, "cuDeviceGet", 2),
    ),
    "no context to push": ("INVALID_CONTEXT", lambda: libcuda.call("cuCtxPushCurrent_v2", None)),
    "an event of another context": (
        "INVALID_HANDLE",
        lambda: libcuda.call("cuEventRecord", new("cuEventCreate", 0, device=1), None),
    ),
    "a stream of another context": (
        "INVALID_HANDLE",
        lambda: new("cuMemAllocAsync", c_size_t(4), new("cuStreamCreate", 0, device=1)),
    ),
    "timing events that do not time": (
        "INVALID_HANDLE",
        lambda: libcuda.fetch(c_float, "cuEventElapsedTime_v2", recorded(2), recorded(2)),
    ),
    "timing an event that was not recorded": (
        "INVALID_HANDLE",
        lambda: libcuda.fetch(
            c_float, "cuEventElapsedTime_v2", recorded(0), new("cuEventCreate", 0)
        ),
    ),
    "destroying the default stream": (
        "INVALID_HANDLE",
        lambda: libcuda.call("cuStreamDestroy_v2", None),
    ),
    "an unaligned fill": (
        "INVALID_VALUE",
        lambda: libcuda.call(
            "cuMemsetD32Async",
            c_void_p(new("cuMemAlloc_v2", c_size_t(8)).value + 2),
            0,
            c_size_t(1),
            None,
        ),
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_it_refuses(mistake):
    error, action = MISTAKES[mistake]
    with streams.on_device(0), pytest.raises(lw.LoopwrightError, match=error):
        action()


def test_ptx_that_is_later_than_the_driver_is_refused(monkeypatch):
    monkeypatch.setattr(nvrtc, "_OLDEST_PTX", "9.1")
    A, _, C = chain(8)
    kernel, (a, c) = lw.build(plain(C), [A, C], "cuda -arch=sm_80"), np.ones((2, 8), "f4")
    with pytest.raises(lw.LoopwrightError, match="UNSUPPORTED_PTX_VERSION"):
        kernel(a, c)
    monkeypatch.setenv("STAND_IN_VERSION", "13010")
    pickle.loads(pickle.dumps(kernel))(a, c)
    assert c.tolist() == [4] * 8


def test_a_forked_child_cannot_use_its_parents_driver():
    printed = python("""
        import os, loopwright as lw
        lw.cuda().sync()
        if not os.fork():
            try:
                lw.cuda().sync()
            except lw.LoopwrightError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert "CUDA_ERROR_NOT_INITIALIZED" in printed
