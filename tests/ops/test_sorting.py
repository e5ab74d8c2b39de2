import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import ops, te
from tests.bridges.onnx_support import parsed
from tests.ops.support import normal, refused, tensor
from tests.support import automatically, plainly

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("bool", "int8", "uint16", "int32", "uint32", "int64", "uint64")


def awkward(shape, dtype):
    """Many ties, and each extreme of the type."""
    rng = np.random.default_rng(shape)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        edges = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, info.smallest_subnormal, info.min]
        pool = np.array([*edges, *rng.normal(size=40)], dtype)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = np.array([low, high, 0, 1, *rng.integers(low, high, 20, dtype).tolist()], dtype)
    return rng.choice(pool, shape)


def stable_order(x, axis, descending):
    def order(row):
        keys = [(True, 0) if v != v else (False, v) for v in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)

    return np.apply_along_axis(order, axis, x)


def assert_top_k(x, k, axis=-1, largest=True, run=plainly):
    X = te.placeholder(x.shape, x.dtype)
    values, positions = run([X, *ops.top_k(X, k, axis, largest)], x)
    expected = stable_order(x, axis, largest).take(range(k), axis)
    np.testing.assert_array_equal(positions, expected, strict=True)
    assert values.tobytes() == np.take_along_axis(x, expected, axis).tobytes()


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS])
@pytest.mark.parametrize(("length", "k", "largest"), [(301, 25, False), (37, 37, True)])
def test_ties_and_extremes_of_each_type(dtype, length, k, largest):
    assert_top_k(awkward((3, length), dtype), k, largest=largest)


@pytest.mark.parametrize(
    ("shape", "k", "axis", "dtype"),
    [
        ((5, 2003), 1, 1, "float32"),
        ((5, 2003), 150, 1, "float32"),
        ((2, 500, 3), 7, 1, "float64"),
        ((130, 3), 130, 0, "int64"),
        ((1000,), 990, 0, "float32"),
    ],
)
def test_with_the_automatic_schedule(shape, k, axis, dtype):
    assert_top_k(awkward(shape, dtype), k, axis, run=automatically)


@pytest.mark.parametrize(("length", "k"), [(1, 1), (2, 1), (2, 2), (3, 2), (8, 8), (9, 9), (5, 0)])
def test_short_rows(length, k):
    assert_top_k(awkward((20, length), "float32"), k)


@pytest.mark.parametrize("row", [np.arange(400), -np.arange(400), np.full(400, -(2**63))])
def test_one_block_may_hold_every_result(row):
    assert_top_k(row, 40)


@pytest.mark.parametrize(("shape", "k"), [((0, 300), 3), ((0, 5), 5), ((4, 0), 0)])
def test_empty_axes(shape, k):
    X = tensor(*shape)
    values, positions = lw.compile([X, *ops.top_k(X, k)])(normal(*shape))
    assert values.shape == positions.shape == (shape[0], k)


def test_sort_and_argsort_with_a_symbolic_batch_match_numpy():
    X, x = tensor(50, te.var("batch")), awkward((50, 3), "float32")
    values, order = lw.compile([X, ops.sort(X, 0), ops.argsort(X, 0)])(x)
    np.testing.assert_array_equal(values, np.sort(x, 0))
    np.testing.assert_array_equal(order, np.argsort(x, 0, kind="stable"))


def test_a_symbolic_length():
    X = tensor(2, te.var("n"))
    sort, top = lw.compile([X, ops.argsort(X)]), lw.compile([X, ops.top_k(X, 3)[1]])
    for length in (0, 1, 3, 8, 9, 100, 1025):
        x = awkward((2, length), "float32")
        np.testing.assert_array_equal(sort(x), np.argsort(x, kind="stable"))
        if length >= 3:
            np.testing.assert_array_equal(top(x), stable_order(x, 1, True)[:, :3])
    with refused("out of range"):
        top(normal(2, 2))


def test_it_matches_pytorch():
    torch = pytest.importorskip("torch")
    X, x = tensor(4, 200), awkward((4, 200), "float32")
    values, order = plainly([X, ops.top_k(X, 9)[0], ops.argsort(X, descending=True)], x)
    np.testing.assert_array_equal(values, torch.tensor(x).topk(9).values)
    np.testing.assert_array_equal(order, torch.tensor(x).argsort(stable=True, descending=True))


def test_an_exported_model_matches_onnx_runtime(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    results = "(float[3, 8] y, int64[3, 8] at)"
    model = parsed(
        f"g (float[3, 300] x) => {results} <int64[1] k = {{8}}> {{ y, at = TopK(x, k) }}"
    )
    x = normal(3, 300).round(1)
    lw.from_onnx(model).compile().export_library(tmp_path / "libtop.so")
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_equal(list(lw.runtime.load_module(tmp_path / "libtop.so")(x)), expected)


def test_the_gradient_reaches_the_chosen_elements():
    x = normal(2, 100)
    X, v = tensor(2, 100), G.input("v", x.shape)
    expected = 2 * x * (x >= np.sort(x)[:, -3:-2])
    values, _ = ops.top_k(X, 3)
    (dX,) = te.gradient(ops.sum(ops.multiply(values, values)), [X])
    np.testing.assert_allclose(plainly([X, dX], x), expected)
    graph = G.Graph([v], G.sum(G.top_k(v, 3)[0] ** 2))
    np.testing.assert_allclose(graph.gradient().compile().run([x])[0], expected)


def test_bad_arguments():
    with refused(r"ops.top_k: k is 6, which is more than axis -1 of X of shape \(2, 5\) has"):
        ops.top_k(tensor(2, 5), 6)
    with refused("k must be at least 0"):
        ops.top_k(tensor(5), -1)
    with refused("k must be an integer"):
        ops.top_k(tensor(5), 2.0)
    with refused("k is 6, and the axis has 5 elements"):
        G.top_k(np.zeros(5), 6)
