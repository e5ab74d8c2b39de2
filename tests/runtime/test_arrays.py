"""Arrays of other libraries, calls that return their outputs, and modules in other processes."""

import array
import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

import loopwright as lw
from loopwright import dtypes, ops, te
from loopwright.runtime import dlpack, streams
from tests.support import chain, integers, matmul, python


def times_two(dtype="float32"):
    A = te.placeholder((te.var("n"), 3), dtype, name="A")
    return lw.compile([A, te.compute(A.shape, lambda i, j: A[i, j] * 2, name="B")])


# PyTorch and JAX start threads, which the tests that fork must not inherit.
OTHER_LIBRARY = """
    import numpy as np, pytest, loopwright as lw
    from loopwright.runtime.arguments import Arguments
    from tests.runtime.test_arrays import times_two
    passed, init = [], Arguments._pass_arrays
    def noting(self):
        init(self)
        passed[:] = self.slots[:2].tolist()
    Arguments._pass_arrays = noting
"""


def test_pytorch_tensors_go_in_with_no_copy_and_come_out():
    job = """
    import torch
    for dtype in ("float32", "bfloat16", "int64"):
        kernel, a = times_two(dtype), torch.arange(12).reshape(4, 3).to(getattr(torch, dtype))
        b = torch.empty_like(a)
        assert kernel(a, b) is None and torch.equal(b, a * 2)
        assert passed == [a.data_ptr(), b.data_ptr()]
        assert torch.equal(kernel(a[::2]), a[::2] * 2)
        kernel(a[:3], (turned := torch.empty_like(a[:3])).T)
        assert torch.equal(turned.T, a[:3] * 2)
    negated = torch.complex(torch.ones(2, 3), torch.ones(2, 3)).conj().imag
    assert (times_two()(negated) == -2).all()
    with pytest.raises(lw.LoopwrightError, match="a broadcast one"):
        times_two()(torch.ones(2, 3), torch.ones(3).expand(2, 3))
    with pytest.raises(lw.LoopwrightError, match="detach"):
        times_two()(torch.ones(4, 3, requires_grad=True))
    print("right")
    """
    assert python(OTHER_LIBRARY + job) == "right\n"


def test_jax_arrays_go_in_with_no_copy_and_are_never_written():
    job = """
    import jax, jax.numpy as jnp
    for dtype in ("float32", "bfloat16"):
        kernel, a = times_two(dtype), jnp.arange(12, dtype=dtype).reshape(4, 3)
        b = kernel(a)
        assert passed[0] == a.unsafe_buffer_pointer()
        assert isinstance(b, jax.Array) and b.dtype == dtype and (b == a * 2).all()
        with pytest.raises(lw.LoopwrightError, match="read-only"):
            kernel(a, b)
    print("right")
    """
    assert python(OTHER_LIBRARY + job) == "right\n"


class Exporter:
    """Another library's array, by way of NumPy's DLPack. It may pass for one of bfloat16."""

    def __init__(self, values, dtype, device=1, copies=False):
        self.values, self.dtype, self.device, self.copies = values, dtype, device, copies

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, *, copy=None, **options):
        if self.copies and copy is False:
            raise BufferError("it can only be copied")
        capsule = self.values.__dlpack__(copy=self.copies, **options)
        address = dlpack._pointer_in(capsule, b"dltensor_versioned")
        if self.dtype == "bfloat16":
            dlpack._DLManagedTensorVersioned.from_address(address).dl_tensor.code = 4
        return capsule


@pytest.mark.parametrize(("dtype", "bits"), [("float32", "float32"), ("bfloat16", "uint16")])
def test_dlpack_writes_only_where_the_owner_will_see_it(dtype, bits):
    kernel, a = times_two(dtype), integers(2, 3).astype(dtypes.parse(dtype).numpy)
    b = np.zeros_like(a)
    kernel(Exporter(a.view(bits), dtype, copies=True), Exporter(b.view(bits), dtype))
    np.testing.assert_array_equal(b, a + a)
    frozen = np.broadcast_to(b.view(bits), b.shape)
    for output in (Exporter(b.view(bits), dtype, copies=True), Exporter(frozen, dtype)):
        with pytest.raises(lw.LoopwrightError, match="read-only"):
            kernel(a, output)


def test_bfloat16_on_another_kind_of_device_is_not_read_as_the_hosts():
    on_metal = Exporter(np.zeros((2, 3), "uint16"), "bfloat16", device=8)
    with pytest.raises(lw.LoopwrightError, match="on another device"):
        times_two("bfloat16")(on_metal)


def test_a_scalar_means_the_same_whatever_the_layout_of_the_arrays():
    x, n = te.var("x", "float32"), te.var("n", "int64")
    Sums = te.compute((2,), lambda _: x + n)
    kernel = lw.build(te.create_schedule(Sums), [x, n, Sums])
    for out in (np.zeros(2, "f4"), np.zeros(4, "f4")[::2]):
        for given in (np.array(0.5), Fraction(1, 2), np.float16(0.5)):
            out[:] = 0
            kernel(given, np.array(3), out)
            assert out.tolist() == [3.5, 3.5]
        for wrong in (("0.5", 3), (0.5, 3.0), (1j, 3)):
            with pytest.raises(lw.LoopwrightError, match="expected a number of type"):
                kernel(*wrong, out)
        for wrong in ((10**400, 3), (0.5, 2**63)):
            with pytest.raises(lw.LoopwrightError, match="expected a number that fits"):
                kernel(*wrong, out)


def test_a_device_waits_for_its_work_only_if_it_is_a_gpu(monkeypatch):
    waited = []
    monkeypatch.setattr(streams, "wait_for_device", waited.append)
    lw.cpu().sync()
    lw.cuda(1).sync()
    assert waited == [1]


def test_a_large_library_is_pickled_from_its_mapped_file(tmp_path):
    w, i = integers(300_000), te.var("i")
    W = te.constant(w)
    Picked = te.compute((), lambda: W[i])
    lw.build(te.create_schedule(Picked), [i, Picked]).export_library(tmp_path / "lib.so")
    content = (tmp_path / "lib.so").read_bytes()
    tracemalloc.start()
    loaded = lw.runtime.load_module(tmp_path / "lib.so")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    (tmp_path / "lib.so").unlink()
    assert held < w.nbytes / 2
    assert content in pickle.dumps(loaded)
    assert pickle.loads(pickle.dumps(loaded))(299_999) == w[-1]


def test_the_buffer_protocol_serves_in_and_out():
    A, _, C = chain(3)
    out = array.array("f", [0] * 3)
    lw.compile([A, C])(memoryview(array.array("f", [1, 2, 3])), out)
    assert list(out) == [4, 6, 8]


def test_a_call_without_its_outputs_returns_them():
    m, k, n = map(te.var, "nnn")  # sizes may share a name
    A, B, C = matmul(m, k, n)
    scale = te.var("scale", "float32")
    Sums = te.compute((m + 1,), lambda i: scale * i)
    kernel, a, b = (
        lw.build(te.create_schedule([C.op, Sums.op]), [C, A, Sums, scale, B]),
        integers(4, 5),
        integers(5, 6),
    )
    np.testing.assert_equal(kernel(a, 0.5, b), (a @ b, np.arange(5) / 2))
    assert isinstance(times_two()(lw.nd.array(a[:, :3])), lw.nd.NDArray)
    with pytest.raises(lw.LoopwrightError, match=r"argument 5 \(B\): expected shape"):
        kernel(a, 0.5, b.T)


def test_outputs_whose_shape_the_inputs_do_not_give_must_be_passed():
    n = te.var("n")
    with pytest.raises(lw.LoopwrightError, match="no input has the extent n"):
        lw.compile([te.compute((n,), lambda i: i)])()
    kernel = lw.compile([n, te.compute((n,), lambda i: i)])
    assert kernel(3).tolist() == [0, 1, 2]
    with pytest.raises(lw.LoopwrightError, match="negative"):
        kernel(-1)


def test_modules_can_be_pickled_to_another_process(tmp_path):
    X, w = te.placeholder((4, 32)), integers(32, 32)
    module = lw.compile({"first": chain(2)[::2], "project": [X, ops.matmul(X, te.constant(w))]})
    module.export_library(tmp_path / "lib.so")
    loaded = lw.runtime.load_module(tmp_path / "lib.so")
    (tmp_path / "lib.so").unlink()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for kernel in (module["project"], loaded["project"].with_threads(1)):
            np.testing.assert_array_equal(
                pool.submit(kernel, integers(4, 32)).result(), integers(4, 32) @ w
            )
    copy = pickle.loads(pickle.dumps(module))
    copy.export_library(tmp_path / "again.so")
    assert copy.origin == "model"
