"""A model with symbolic sizes, a loop and a branch exports, and runs from C and from Python."""

import ctypes
import json
import re

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright.errors import SizeError
from loopwright.runtime.signature import MANIFEST_MARK, Status
from tests.driver.test_export import COMPILERS, STRICT
from tests.support import command, integers

MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include "libmodel.h"
#include "libmodel.h"

int main(void) {
  float x[] = {1, 2, 3, 4, 5, 6}, sums[4], *rows = x;
  int64_t of_sums[2], of_rows[2], sizes[] = {3, 2};
  int64_t bad[] = {-1, 0, INT64_MIN, INT64_MAX, 1LL << 43};
  void *arrays[] = {x, sums, &rows, of_rows};
  if (model_shapes(3, 2, of_sums, of_rows) || model_shapes(3, 2, NULL, NULL)) return 1;
  printf("%d %d %d %d\n", (int)of_sums[0], (int)of_sums[1], (int)of_rows[0], (int)of_rows[1]);
  if (model(x, sums, &rows, of_rows, 3, 2)) return 2;
  printf("%g %d %d %g\n", sums[3], (int)of_rows[0], (int)of_rows[1], rows[11]);
  free(rows);
  x[0] = -100;
  if (model_call(arrays, sizes)) return 3;
  printf("%g %d %d %g\n", sums[0], (int)of_rows[0], (int)of_rows[1], rows[0]);
  free(rows);
  for (int n = 0; n < 5; n++) {
    sizes[0] = bad[n];
    printf("%d", model_shapes(bad[n], 2, of_sums, of_rows));
    printf("%d", model(x, sums, &rows, of_rows, bad[n], 2));
    printf("%d", model_call(arrays, sizes));
    if (rows) return 4;
  }
  return 0;
}
"""


def by_hand(x):
    return [np.cumsum(x, 0)[1:], np.concatenate([x, x]) if x[0].sum() > 0 else -x]


@pytest.fixture(scope="module")
def model():
    x = G.input("x", ("steps", "width"))
    _, sums = G.scan(lambda total, row: (total + row,) * 2, x[0], x[1:])
    rows = G.cond(G.sum(x[0]) > 0, lambda: G.concatenate([x, x]), lambda: -x)
    return G.Graph([x], {"sums": sums, "rows": rows}).compile()


@pytest.fixture(scope="module")
def library(model, tmp_path_factory):
    model.export_library(path := tmp_path_factory.mktemp("model") / "libmodel.so")
    return path


@pytest.mark.parametrize(("suffix", "compiler"), [(".so", 1), (".a", 0), (".o", 0)])
def test_a_c_program_calls_the_model_and_survives_bad_sizes(model, tmp_path, suffix, compiler):
    model.export_library(path := tmp_path / f"libmodel{suffix}")
    (tmp_path / "main.c").write_text(MAIN)
    words = ["main.c", "-x", "none", path, "-lm", "-pthread", "-o", "main"]
    command(*COMPILERS[compiler], *STRICT, *words, cwd=tmp_path)
    lines = command(tmp_path / "main").splitlines()
    assert lines == ["2 2 -1 2", "12 6 2 6", "-97 3 2 100", str(int(Status.BAD_SIZE)) * 15]


def test_the_header_documents_the_sizes_and_who_frees(library):
    text = library.with_suffix(".h").read_text()
    assert "float **rows, int64_t *rows_shape, int64_t steps, int64_t width);" in text
    assert "int32_t model_call(void *const *arrays, const int64_t *sizes);" in text
    assert "width: a size, the extent of axis 1 of x" in text
    assert re.search(r"rows: .* frees it with free\(\)", text)
    assert re.search(r"BAD_SIZE unless:\n.* <= .*steps", text)


def test_python_works_out_the_sizes(library):
    call = lw.runtime.load_module(library)["model"]
    for x in (
        abs(integers(4, 3)) + 1,
        -abs(integers(1, 5)),
        integers(2, 0),
        integers(3, 6)[:, ::2],
    ):
        for got, wanted in zip(call(x), by_hand(x), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    sums, rows = call(lw.nd.array(x))
    assert type(rows) is type(sums) is lw.nd.NDArray
    np.testing.assert_array_equal(rows.numpy(), by_hand(x)[1])


def test_errors_in_python_use_the_names_of_the_model(library):
    call = lw.runtime.load_module(library)
    with pytest.raises(SizeError, match=r"(?s)steps is 0 and width is 3.* <= .*steps"):
        call(integers(0, 3))
    with pytest.raises(lw.LoopwrightError, match=r"\(x\): expected rank 2, shape \(steps, width\)"):
        call(integers(3))
    with pytest.raises(SizeError):
        call(np.empty((2**60, 0), np.float32))


def test_the_library_has_format_3(library):
    (text,) = re.findall(re.escape(MANIFEST_MARK) + rb"[^\0]*", library.read_bytes())
    assert json.loads(text)["version"] == 3


def test_awkward_names_stay_text_and_an_extent_cannot_overflow(tmp_path):
    x, y = G.input("int", ("*/ ??/", "重み\n")), G.input("y", ("y_shape",))
    wide = G.arange(y.size * y.size * y.size)
    graph = G.Graph([x, y], {"y": wide, "/* \\": x[-1], "n": G.arange(G.as_size(y[0] > 0, "*/"))})
    graph.compile().export_library(tmp_path / "libodd.so", name="odd")
    (tmp_path / "use.c").write_text('#include "libodd.h"\n')
    for compiler in COMPILERS:
        command(*compiler, *STRICT, "-fsyntax-only", "use.c", cwd=tmp_path)
    shapes = ctypes.CDLL(str(tmp_path / "libodd.so")).odd_shapes
    shapes.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 3
    assert shapes(1, 1, 5, shape := (ctypes.c_int64 * 1)(), None, None) == Status.OK
    assert shape[0] == 125
    assert shapes(1, 1, 2**22, shape, None, None) == Status.BAD_SIZE  # its cube wraps to 0


def test_a_model_of_fixed_shapes_has_one_function(tmp_path):
    x = G.input("x", (2,))
    G.Graph([x], -x).compile().export_library(tmp_path / "libmodel.so")
    assert "model_" not in (tmp_path / "libmodel.h").read_text()
