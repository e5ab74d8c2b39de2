"""Programs in the style of classic TVM, with only their imports renamed."""

import numpy as np
import pytest

import loopwright as tvm
import loopwright.testing
from loopwright import te, tir
from loopwright.contrib import cc, utils


def vector_operation(combine):
    n = te.size_var("n")
    A, B = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    C = te.compute(A.shape, lambda i: combine(A[i], B(i)), name="C", tag="elementwise")
    return te.create_schedule(C.op), [A, B, C]


def assert_gives(function, expected):
    dev = tvm.device("llvm", 0)
    a, b = (tvm.nd.array(np.arange(5, dtype="float32") + shift, dev) for shift in (0, 1))
    c = tvm.nd.empty((5,), device=dev)
    function(a, b, c)
    loopwright.testing.assert_allclose(c.numpy(), expected(a.asnumpy(), b.numpy()))
    return a, b, c


def test_build_run_and_time():
    s, args = vector_operation(lambda a, b: tir.Select(a > 2, a, tir.const(0, "float32")) + b)
    with tvm.target.Target(target="llvm", host="llvm") as target:
        assert "def default_function" in str(tvm.lower(s, args, simple_mode=True))
        module = tvm.build(s, args, target, target_host="llvm", name="add")
    assert (target.kind.name, "cpu" in target.keys) == ("llvm", True)
    arrays = assert_gives(module, lambda a, b: np.where(a > 2, a, 0) + b)
    assert module.time_evaluator(module.entry_name, tvm.cpu(0), number=3)(*arrays).mean > 0


def test_a_target_applies_inside_its_with():
    with tvm.target.Target("llvm -mtriple=aarch64-linux-gnu"):
        assert "aarch64" in tvm.build(*vector_operation(te.max)).get_source()
    assert tvm.target.Target.current() is None


def test_one_library_of_several_functions():
    lowered = [
        tvm.lower(*vector_operation(f), name=name) for name, f in (("hi", te.max), ("lo", te.min))
    ]
    folder = utils.tempdir()
    tvm.build(lowered).export_library(folder.relpath("both.so"))
    module = tvm.runtime.load_module(folder.relpath("both.so"))
    assert_gives(module["hi"], np.maximum)
    assert_gives(module["lo"], np.minimum)


def test_a_normalized_schedule_lowers_and_its_target_may_come_second():
    s, args = vector_operation(te.max)
    f = tvm.lower(s.normalize(), args, name="f")
    assert_gives(tvm.build([f], "llvm"), np.maximum)
    assert "aarch64" in tvm.build(f, "llvm -mtriple=aarch64-linux-gnu").get_source()
    for inputs, target in ((s, None), ([f], "llvm")):
        with pytest.raises(tvm.LoopwrightError, match="expected a list of tensors"):
            tvm.build(inputs, "llvm", target)


def test_saved_objects_link_into_one_library():
    folder = utils.tempdir()
    for name, combine in (("hi", te.max), ("lo", te.min)):
        tvm.build(*vector_operation(combine), name=name).save(folder.relpath(f"{name}.o"))
    cc.create_shared(folder.relpath("both.so"), [folder.relpath("hi.o"), folder.relpath("lo.o")])
    assert folder.listdir() == ["both.so", "hi.o", "lo.o"]
    module = tvm.runtime.load_module(folder.relpath("both.so"))
    assert_gives(module["hi"], np.maximum)
    assert_gives(module["lo"], np.minimum)


def test_inlining_everything_and_a_pure_extern():
    s, (A, B, C) = vector_operation(lambda a, b: tir.call_pure_extern("float32", "fdimf", b, a))
    D = te.compute(C.shape, lambda i: C[i] * tir.indexmod(i, 2) + te.truncmod(-i, 3))
    s = te.create_schedule(D.op)
    te.schedule.AutoInlineInjective(s)
    assert "allocate" not in str(tvm.lower(s, [A, B, D]))
    assert_gives(tvm.build(s, [A, B, D]), lambda a, b: a % 2 - a % 3)


def test_arrays_copy():
    a = tvm.nd.array(np.arange(3))
    b = a.copyto(tvm.cpu())
    a.copyfrom([7, 8, 9])
    assert (b.numpy().tolist(), a.copyto(b).numpy().tolist()) == ([0, 1, 2], [7, 8, 9])
    assert tvm.runtime.convert(4).dtype == "int32"


def test_any_dlpack_array_is_an_argument():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    a, c = np.arange(5, dtype="f4"), np.zeros(5, "f4")
    tvm.build(*vector_operation(te.sum))(Foreign(a), a, Foreign(c))
    np.testing.assert_array_equal(c, a * 2)


@pytest.mark.parametrize(
    ("use", "replacement"),
    [
        ("from loopwright import auto_scheduler", "autotune.tune"),
        ("from loopwright import rpc", "Export a library"),
        ("tvm.tir.call_packed", "te.extern"),
        ("tvm.tir.ir_builder", "te.scan"),
    ],
)
def test_what_is_not_offered_names_its_replacement(use, replacement):
    with pytest.raises(tvm.LoopwrightError, match=replacement):
        exec(use)


def test_a_misspelt_name_is_an_ordinary_error():
    assert not hasattr(te, "comput")
    with pytest.raises(ModuleNotFoundError):
        import loopwright.nothing  # noqa: F401
