"""Calls on a GPU: whose arrays, on which stream, and what happens when the driver fails."""

import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p
from functools import cache, partial

import numpy as np
import pytest

import loopwright as lw
from loopwright import libcuda, te
from loopwright.codegen.cuda.driver import runtime_source
from loopwright.runtime import streams
from tests.cuda.arrays import (
    LikeCupy,
    LikeTorch,
    OnlyDlpack,
    PlainTensor,
    like_the_torch_module,
    new_stream,
)
from tests.cuda.support import BX, BY, plain
from tests.support import chain, integers, python

X = integers(6, 8)
Y = (X + 1) * 2


def build(target="cuda"):
    """Two kernels, with a workspace between them, and wide accesses to both arguments."""
    A, B, C = chain(6, 8)
    s = te.create_schedule(C.op)
    for stage in (s[B], s[C]):
        stage.bind(stage.op.axis[0], BX)
        stage.vectorize(stage.op.axis[1])
    return lw.build(s, [A, C], target, name="f")


shared_kernel = cache(build)


def test_arrays_go_to_the_gpu_and_back():
    for values in (
        X,
        X.T,
        X.astype("float16")[:0],
        np.array(3),
        X > 0,
        X.astype(lw.dtypes.BFLOAT16.numpy),
    ):
        array = lw.nd.array(values, lw.cuda())
        assert (array.shape, array.dtype, array.device) == (
            values.shape,
            values.dtype.name,
            lw.cuda(0),
        )
        assert array.copyto(lw.cpu()).numpy().tobytes() == values.tobytes()


def test_numpy_arrays_of_any_layout_are_copied_there_and_back():
    out = np.zeros((8, 6), "f4")
    shared_kernel()(np.asfortranarray(X), out.T)
    np.testing.assert_array_equal(out.T, Y)


@pytest.mark.parametrize("kind", [LikeCupy, LikeTorch, OnlyDlpack])
def test_other_libraries_arrays_need_no_copy_and_keep_their_streams_order(kind, count, monkeypatch):
    stream = new_stream()
    monkeypatch.setitem(sys.modules, "torch", like_the_torch_module(stream))
    a, c = kind(X, stream), kind(np.zeros_like(X), stream)
    copies = count("copies")
    shared_kernel()(a, c)
    assert (count("copies"), count("depth")) == (copies, 0)
    np.testing.assert_array_equal(c.read(), Y)


@pytest.fixture
def native_only(monkeypatch):
    """Returns a function that disables the slow path, so that only the native one can serve."""
    return lambda: monkeypatch.setattr("loopwright.runtime.module.DeviceArguments", None)


@pytest.mark.parametrize("kind", [LikeCupy, LikeTorch, partial(lw.nd.array, device=lw.cuda())])
def test_device_arrays_take_the_native_path_with_scalars_and_symbolic_sizes(
    kind, native_only, monkeypatch
):
    monkeypatch.setitem(sys.modules, "torch", like_the_torch_module(0))
    n, scale = te.var("n"), te.var("scale", "float32")
    A = te.placeholder((n, 8))
    C = te.compute((n, 8), lambda i, j: A[i, j] * scale)
    kernel = lw.build(plain(C), [A, scale, C], "cuda")
    kernel(kind(X), 1, kind(X))
    native_only()
    for stream in (None, 0):
        kernel(kind(X[:5]), 3, c := kind(np.zeros_like(X[:5])), stream=stream)
        np.testing.assert_array_equal(c.numpy() if hasattr(c, "numpy") else c.read(), X[:5] * 3)


def test_a_plain_tensor_is_read_without_its_array_interface(native_only, monkeypatch):
    stream = new_stream()
    monkeypatch.setitem(sys.modules, "torch", like_the_torch_module(stream))
    a, c = PlainTensor(X, stream), PlainTensor(np.zeros_like(X), stream)
    shared_kernel()(LikeCupy(X), LikeCupy(X))
    native_only()
    shared_kernel()(a, c)
    np.testing.assert_array_equal(c.read(), Y)


def test_outputs_of_a_fixed_shape_are_returned_by_the_native_path(native_only):
    shared_kernel()(a := lw.nd.array(X, lw.cuda()))
    native_only()
    np.testing.assert_array_equal(shared_kernel()(a).numpy(), Y)


def test_memory_from_a_pool_has_no_context_and_takes_the_native_path(native_only):
    a, c = LikeCupy(X), LikeCupy(X)
    shared_kernel()(a, c)
    with streams.on_device(0):
        c.address = libcuda.fetch(c_void_p, "cuMemAllocAsync", c_size_t(X.nbytes), None)
    assert streams.device_of(c.address) == 0
    native_only()
    shared_kernel()(a, c)
    np.testing.assert_array_equal(c.read(), Y)


def test_an_address_that_is_not_a_gpus_is_refused():
    stray = LikeCupy(X)
    stray.address = X.ctypes.data
    with pytest.raises(lw.LoopwrightError, match="CUDA_ERROR_INVALID_VALUE"):
        shared_kernel()(stray, LikeCupy(X))


def test_arrays_on_different_streams_are_ordered_both_ways():
    a, c = LikeCupy(X, new_stream()), LikeCupy(np.zeros_like(X), new_stream())
    shared_kernel()(a, c)
    a.overwrite(np.zeros_like(X))
    assert not a.read().any()
    np.testing.assert_array_equal(c.read(), Y)


def test_a_call_on_a_given_stream_only_queues_its_work(count):
    a, c, stream = LikeCupy(X), LikeCupy(np.zeros_like(X)), new_stream()
    lw.cuda().sync()
    shared_kernel()(a, c, stream=stream)
    assert not c.read().any()
    c.stream = stream
    np.testing.assert_array_equal(c.read(), Y)


def test_a_stream_of_our_own():
    stream, a, c = (
        lw.cuda().create_stream(),
        lw.nd.array(X, lw.cuda()),
        lw.nd.empty(X.shape, device=lw.cuda()),
    )
    shared_kernel()(a, c, stream=stream)
    stream.sync()
    np.testing.assert_array_equal(c.numpy(), Y)


@pytest.mark.sanitized
def test_a_view_that_starts_between_two_vectors_is_still_right():
    a, c = LikeCupy(X, offset=4), LikeCupy(np.zeros_like(X), offset=8)
    shared_kernel()(a, c)
    np.testing.assert_array_equal(c.read(), Y)


def test_a_call_runs_on_the_gpu_that_has_its_arrays(count):
    a, c = (lw.nd.array(X, lw.cuda(1)) for _ in range(2))
    shared_kernel()(a, c)
    np.testing.assert_array_equal(c.numpy(), Y)
    with pytest.raises(lw.LoopwrightError, match=r"on one GPU, not on \[0, 1\]"):
        shared_kernel()(a, lw.nd.array(X, lw.cuda(0)))
    assert not lw.cuda(2).exist
    with pytest.raises(lw.LoopwrightError, match="no GPU number 2: the CUDA driver sees 2"):
        lw.nd.array(X, lw.cuda(2))


def test_an_array_of_another_context_is_refused():
    other = c_void_p(libcuda.fetch(c_void_p, "cuCtxCreate_v4", None, 0, 0))
    stray = LikeCupy(X)
    stray.address = libcuda.fetch(c_void_p, "cuMemAlloc_v2", c_size_t(X.nbytes))
    assert libcuda.fetch(c_void_p, "cuCtxPopCurrent_v2") == other.value
    with pytest.raises(lw.LoopwrightError, match="autoprimaryctx"):
        shared_kernel()(stray, X.copy())


def test_a_wrong_argument_is_named():
    a = lw.nd.array(X, lw.cuda())
    for args, message in (
        ((a, a), "overlaps argument 1"),
        ((LikeCupy(np.asfortranarray(X)), a), "contiguous"),
        ((lw.nd.array(X[:5], lw.cuda()), a), r"shape \(6, 8\), got \(5, 8\)"),
        ((OnlyDlpack(X.astype("f8")), a), "dtype float32, got float64"),
    ):
        with pytest.raises(lw.LoopwrightError, match=message):
            shared_kernel()(*args)
    with pytest.raises(lw.LoopwrightError, match="stream must be"):
        shared_kernel()(X, a, stream="default")
    A, _, C = chain(6, 8)
    with pytest.raises(lw.LoopwrightError, match="got one on a GPU"):
        lw.compile([A, C])(a, X.copy())
    with pytest.raises(lw.LoopwrightError, match="takes no stream"):
        lw.compile([A, C])(X, X.copy(), stream=0)


def test_several_threads_may_call_at_once():
    kernel = build()

    def work(n):
        kernel(lw.nd.array(X + n, lw.cuda()), c := lw.nd.empty(X.shape, device=lw.cuda()))
        return c.numpy()

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(work, range(8))), [Y + 2 * n for n in range(8)])


def test_events_time_the_kernels(count):
    timing = shared_kernel().time_evaluator("f", lw.cuda(), number=2, repeat=2)(X, X.copy())
    np.testing.assert_allclose(timing.results, [0.022] * 2, 1e-6)  # what the stand-in's clock says


def test_a_module_that_is_dropped_leaves_nothing_on_the_gpu(count):
    before = count("modules"), count("allocations")
    kernel, args = checking_kernel()
    kernel(*args)
    assert count("modules") == before[0] + 1
    del kernel
    assert (count("modules"), count("allocations")) == before


def checking_kernel():
    """It has a constant, a workspace, an index to check, and dynamic shared memory."""
    At, Table = te.placeholder((4,), "int32"), te.constant(np.arange(16_000, dtype="f4"))
    B = te.compute((4,), lambda i: Table[At[i]])
    C = te.compute((4,), lambda i: B[i] + 1)
    s = te.create_schedule(C.op)
    for stage in (s[B], s[C]):
        stage.bind(block := stage.fuse(), BX)
        stage.vectorize(stage.op.axis[0])
        if stage is s[B]:
            s[s.cache_read(Table, "shared", [B])].compute_at(stage, block)
    return lw.build(s, [At, C], "cuda"), (np.int32([5, 0, 15_999, 2]), np.zeros(4, "f4"))


ONLY_AT_THE_ENDS = {
    "cuInit",
    "cuCtxSetCurrent",
    "cuDevicePrimaryCtxRetain",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
}
ONLY_AT_THE_ENDS |= {"cuCtxSynchronize", "cuMemFree_v2", "cuDriverGetVersion", "cuModuleUnload"}


def test_a_failure_in_any_driver_call_is_reported_and_passes(count, monkeypatch):
    kernel, (at, out) = checking_kernel()
    names = set(re.findall(r"@(cu(?!Graph|Tensor)\w+)\.at =", runtime_source()))  # it has none
    for name in sorted(names - ONLY_AT_THE_ENDS):
        kernel = pickle.loads(pickle.dumps(kernel))  # one that is yet to be loaded
        arrays = LikeCupy(at), LikeCupy(out, offset=4)
        monkeypatch.setenv("STAND_IN_FAIL", name)
        with pytest.raises(lw.LoopwrightError, match="CUDA_ERROR_UNKNOWN"):
            kernel(*arrays)
        monkeypatch.delenv("STAND_IN_FAIL")
        kernel(*arrays)
        assert arrays[1].read().tolist() == [6, 1, 16_000, 3], name


def test_ptx_serves_a_later_gpu_and_nothing_serves_an_earlier_one(count, monkeypatch):
    out = np.zeros_like(X)
    build("cuda -arch=sm_80")(X, out)
    np.testing.assert_array_equal(out, Y)
    monkeypatch.setenv("STAND_IN_ARCH", "86")
    assert lw.target.Target("cuda").key == "cuda sm_86"
    with pytest.raises(lw.LoopwrightError, match="built for a later architecture"):
        build("cuda -arch=sm_90")(X, out)


def test_limits_that_depend_on_the_sizes_are_checked_at_the_call():
    n = te.var("n")
    Large = te.compute((n, n, n), lambda i, j, k: i.astype("int8"))
    k = te.reduce_axis((0, n))
    C = te.compute((1,), lambda _: te.sum(Large[k, k, k], axis=k))
    with pytest.raises(lw.LoopwrightError, match="out of memory"):
        lw.build(plain(C), [n, C], "cuda")(20_000, np.zeros(1, "i1"))
    A, B, _ = chain(n)
    (s := te.create_schedule(B.op))[B].bind(B.op.axis[0], BY)
    with pytest.raises(lw.LoopwrightError, match="65,535"):
        lw.build(s, [A, B], "cuda")(*np.zeros((2, 70_000), "f4"))


PRELUDE = """
        import sys
        sys.modules.update(dict.fromkeys({missing}))
        import loopwright as lw, numpy as np
        from tests.support import chain
        A, _, C = chain(8)
        def attempt(action):
            try:
                action()
            except lw.LoopwrightError as error:
                print(error)
"""


def test_other_libraries_arrays_need_no_pycuda():
    printed = python(
        PRELUDE.format(missing=["pycuda"])
        + """
        from tests.cuda.arrays import LikeCupy
        a, c = LikeCupy(np.ones(8, "f4")), LikeCupy(np.zeros(8, "f4"))
        lw.compile([A, C], "cuda")(a, c)
        print(c.read().sum())
        attempt(lambda: lw.nd.empty(3, device=lw.cuda()))
    """
    )
    assert printed.startswith("32.0\n")
    assert "loopwright[cuda]" in printed


def test_with_no_nvrtc_the_error_names_the_extra():
    source = (
        PRELUDE.format(missing=["cuda.bindings"])
        + '        attempt(lambda: lw.compile([A, C], "cuda"))'
    )
    assert "loopwright[nvrtc]" in python(source)


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("LD_LIBRARY_PATH", "", "libcuda.so.1, was not found"),
        ("STAND_IN_GPUS", "0", "says CUDA_ERROR_NO_DEVICE"),
    ],
)
def test_with_no_gpu_it_still_compiles_and_says_what_is_missing(
    setting, value, cause, count, monkeypatch
):
    monkeypatch.setenv(setting, value)
    if python("import loopwright as lw; print(lw.cuda().exist)") == "True\n":
        pytest.skip("this machine has a GPU")
    printed = python(
        PRELUDE.format(missing=[])
        + """
        kernel = lw.compile([A, C], "cuda")
        print(kernel.target.gpu.name)
        attempt(lambda: kernel(*np.ones((2, 8), "f4")))
        attempt(lambda: lw.nd.empty(3, device=lw.cuda()))
        attempt(lambda: lw.autotune.tune([A, C], "cuda"))
    """
    )
    assert printed.startswith("sm_80\n")
    assert printed.count("there is no GPU to run on") == printed.count(cause) == 3


def test_a_call_returns_outputs_where_its_inputs_are():
    result = shared_kernel()(LikeCupy(X))
    assert result.device == lw.cuda(0)
    np.testing.assert_equal([result.numpy(), shared_kernel()(X)], [Y, Y])


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_the_real_libraries_on_a_stream_of_theirs(name):
    library = pytest.importorskip(name)
    stream = library.cuda.Stream()
    with library.cuda.stream(stream) if name == "torch" else stream:
        a = library.asarray(X, **({"device": "cuda"} if name == "torch" else {}))
        c = shared_kernel()(a + 1) - 2
        assert type(c) is type(a)
        assert c.tolist() == Y.tolist()
