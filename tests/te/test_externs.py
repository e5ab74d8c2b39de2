import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import automatically, command, elementwise


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extern")
    (folder / "own.c").write_text("int divide(int x, signed char y) { return x / y; }")
    command("cc", "-O2", "-shared", "-fPIC", "own.c", "-o", "libown.so", cwd=folder)
    return folder / "libown.so"


def test_a_function_of_the_c_library():
    x = np.arange(21, dtype="f4")
    got = elementwise(lambda a: te.call_extern("float32", "atan2f", a, 2.0), x)
    np.testing.assert_allclose(got, np.arctan2(x, 2), rtol=1e-6)


def test_a_guarded_call_is_made_only_for_its_lanes_and_exports(library, tmp_path):
    A = te.placeholder((21,), "int8")
    B = te.compute(
        (21,),
        lambda i: te.if_then_else(
            A[i] != 0, te.call_extern("int32", "divide", 60, A[i], library=library), 0
        ),
    )
    a, b = np.arange(21, dtype="i1") % 5 - 2, np.empty(21, "i4")
    expected = [60 // int(x) if x else 0 for x in a]
    assert automatically([A, B], a).tolist() == expected
    lw.compile([A, B], name="shares").export_library(tmp_path / "libshares.so")
    lw.runtime.load_module(tmp_path / "libshares.so")(a, b)
    assert b.tolist() == expected


def test_a_missing_function_is_named():
    with pytest.raises(lw.LoopwrightError, match="no C function named absent"):
        elementwise(lambda a: te.call_extern("float32", "absent", a), np.zeros(1, "f4"))
