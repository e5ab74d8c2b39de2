"""Each primitive has two definitions, in NumPy and in `te`. They must agree."""

import numpy as np
import pytest
import scipy.special
import torch
from ml_dtypes import bfloat16
from torch.nn import functional as F

import loopwright as lw
from loopwright import graph as G
from loopwright import te
from loopwright.graph.ops import pointwise
from tests.graph.support import assert_close, compiled_matches, graph_of, normal

POINTWISE = [x for x in vars(pointwise).values() if isinstance(x, pointwise.Pointwise)]
FLOATS = [0.0, -0.0, 1e-9, -3e-5, 0.5, -0.75, 1, -1, 2.5, -3.5, 7, 30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", bfloat16, "int8", "uint32", bool]
)
def test_every_pointwise_primitive_agrees_with_numpy(dtype):
    dtype = np.dtype(dtype)
    values = np.array(FLOATS if dtype.kind in "fV" else [0, 1, 2, 3, 7, 9, 100, -1, -2, -128])
    a, b = (x.astype(dtype).ravel() for x in np.meshgrid(values, values))
    chosen = [f for f in POINTWISE if dtype.kind in f._kinds]
    graph = graph_of(lambda x, y: {f.__name__: f(*(x, y)[: f._arity]) for f in chosen}, a, b)
    results = zip(graph.outputs, graph.compile().run([a, b]), graph.evaluate([a, b]), strict=True)
    for name, got, wanted in results:
        assert got.dtype == wanted.dtype, name
        tolerance = {2: 1e-2, 4: 1e-6, 8: 1e-14}[dtype.itemsize] if dtype.kind in "fV" else 0
        np.testing.assert_allclose(
            got.astype("f8"), wanted.astype("f8"), tolerance, 1e-37, err_msg=name
        )


@pytest.mark.parametrize(
    "name", ["tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh", "arctanh"]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_composite_functions_are_accurate_at_their_edges(name, dtype):
    x = np.array([*FLOATS, 1e-20, 0.99999, 1.00001, 89, -89, 1e10, -1e30], dtype)
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(x)
    np.testing.assert_allclose(getattr(G, name)(x), wanted, 8 * np.finfo(dtype).eps)


CASES = {
    "views": (
        lambda x: G.broadcast_to(G.transpose(x[::-1, 1:, None, ::2]), (2, 3, 4, 3, 3))[1],
        lambda x: np.broadcast_to(x[::-1, 1:, None, ::2].T, (2, 3, 4, 3, 3))[1],
    ),
    "pad": (
        lambda x: G.pad(x, [(1, 0), (-1, 2), (0, -2)], value=7),
        lambda x: np.pad(x[:, 1:, :-2], [(1, 0), (0, 2), (0, 0)], constant_values=7),
    ),
    "reflect": (
        lambda x: G.pad(x, [(0, 0), (6, 2), (1, 1)], "reflect"),
        lambda x: np.pad(x, [(0, 0), (6, 2), (1, 1)], "reflect"),
    ),
    "join": (
        lambda x: G.concatenate([G.tile(x, (2, 1)), x[:, :0], G.repeat(x, 2, 1)], 1),
        lambda x: np.concatenate([np.tile(x, (2, 1)), np.repeat(x, 2, 1)], 1),
    ),
    "gather": (
        lambda x: G.gather(x, [np.array([[0], [-1]]), np.array([4, 0, -2], "int8")], 1),
        lambda x: x[:, [[0], [-1]], [4, 0, -2]],
    ),
    "even steps": (lambda x: G.take(x, np.array([-1, 2, 0]), 2), lambda x: x[..., [4, 2, 0]]),
    "sort": (
        lambda x: G.gather(x, G.along_axis(G.argsort(x, 1, descending=True), 1)),
        lambda x: -np.sort(-x, 1),
    ),
    "positions": (
        lambda x: G.argmax(x, 1) * G.argmin(x, 1),
        lambda x: x.argmax(1) * x.argmin(1),
    ),
    "totals": (
        lambda x: G.sum(x, (0, 2)) + G.prod(x, (0, 2)) + G.max(x) + G.min(x, (0, 2)) + G.var(x),
        lambda x: x.sum((0, 2)) + x.prod((0, 2)) + x.max() + x.min((0, 2)) + x.var(),
    ),
    "cumsum": (lambda x: G.cumsum(x, 1), lambda x: x.cumsum(1)),
    "einsum": (
        lambda x: G.einsum("iij,abj,b...->ia...", x[:, :3], x, x[0, :, :1]),
        lambda x: np.einsum("iij,abj,b...->ia...", x[:, :3], x, x[0, :, :1]),
    ),
    "broadcast matmul": (
        lambda x: x[:, None] @ G.transpose(x, (0, 2, 1)) @ x[0, :, 0],
        lambda x: x[:, None] @ x.transpose(0, 2, 1) @ x[0, :, 0],
    ),
    "empty": (lambda x: x[..., :0] @ x[0, :0] + G.sum(x[:0], 0), lambda x: x * 0 + 0),
    "empty maximum": (lambda x: G.max(x[:, :0], 1), lambda x: x[:, :0].max(1, initial=-np.inf)),
    "logsumexp": (lambda x: G.logsumexp(x * 99, 1), lambda x: scipy.special.logsumexp(x * 99, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_native_code_agrees_with_numpy(name):
    ours, theirs = CASES[name]
    x = normal(3, 4, 5)
    assert_close(ours(x), theirs(x))
    assert_close(*graph_of(ours, x).compile().run([x]), theirs(x))


@pytest.mark.parametrize("combine", [None, "add", "multiply", "maximum", "minimum"])
def test_scatter_applies_repeated_indices_in_order(combine):
    x, updates, places = normal(3, 5), normal(3, 4), np.array([1, -4, 4, 1])
    wanted = x.copy()
    for n, place in enumerate(places):
        new = updates[:, n]
        wanted[:, place] = getattr(np, combine)(wanted[:, place], new) if combine else new
    graph = graph_of(lambda x, i, u: G.scatter(x, [i], u, 1, combine), x, places, updates)
    for run in (graph.evaluate, graph.compile().run):
        assert_close(*run([x, places, updates]), wanted)


@pytest.mark.parametrize("index", [5, -6])
def test_an_index_out_of_range_fails_the_run(index):
    x, places = normal(5), np.array([0, index])
    graph = graph_of(lambda x, i: G.take(x, i, 0), x, places)
    for run in (graph.evaluate, graph.compile().run):
        with pytest.raises(lw.LoopwrightError, match="out of range"):
            run([x, places])
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        graph_of(lambda x: G.take(x, places, 0), x).compile()


@pytest.mark.parametrize(
    ("name", "weights", "options"),
    [
        ("conv", (6, 4, 3, 2), {"stride": 2, "padding": 1}),
        ("conv", (6, 2, 3, 3), {"groups": 2, "dilation": (2, 1)}),
        ("conv", (8, 1, 3, 3), {"groups": 4, "padding": 2}),
        ("conv_transpose", (4, 3, 3, 2), {"stride": 2, "padding": 1, "output_padding": 1}),
        ("conv_transpose", (4, 1, 3, 4), {"stride": (4, 3), "dilation": 2, "groups": 4}),
        ("max_pool", None, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool", None, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool", None, {"kernel_size": 40, "stride": 40, "ceil_mode": True}),
        ("avg_pool", None, {"kernel_size": (2, 3), "padding": 1, "count_include_pad": False}),
    ],
)
def test_windows_agree_with_pytorch(name, weights, options):
    x, others = normal(2, 4, 9, 8), [normal(*weights)] if weights else []
    wanted = getattr(F, f"{name}2d")(*map(torch.tensor, (x, *others)), **options)
    graph = graph_of(lambda x: getattr(G, name)(x, *others, **options), x)
    for run in (graph.evaluate, graph.compile().run):
        assert_close(*run([x]), wanted.numpy())


def test_an_empty_input_has_no_element_to_read():
    graph = graph_of(lambda x: (G.min(x, 1), G.pad(x, [(0, 0), (1, 0)])), x := normal(2, 0))
    np.testing.assert_array_equal(graph.compile().run([x])[0], [np.inf, np.inf])


def test_a_te_kernel_is_a_node():
    def distances(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        shape = (a.shape[0], b.shape[0])
        total = te.compute(shape, lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), axis=k))
        return te.compute(a.shape, lambda i, j: -a[i, j]), total

    x, y = normal(5, 7), normal(3, 7)
    executable = graph_of(
        lambda x: G.kernel(distances, G.transpose(x) * 2, y)[1] + 1, x.T
    ).compile()
    assert_close(*executable.run([x.T]), np.abs(2 * x[:, None] - y).sum(2) + 1)
    tensors = [a := te.placeholder(x.shape), b := te.placeholder(x.shape), *distances(a, b)]
    assert len(compiled_matches(lambda x: G.kernel(tensors, x, x), x).kernels) == 1
    with pytest.raises(lw.LoopwrightError, match=r"takes float32\[5, 7\], .* got"):
        G.kernel(tensors, x, y)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x + normal(4), "do not broadcast"),
        (lambda x: x @ x, "dimension that is summed over"),
        (lambda x: G.reshape(x, (4, -1)), "cannot reshape"),
        (lambda x: G.transpose(x, (0,)), "each dimension"),
        (lambda x: G.sum(x, 2), "axis 2 is out of range"),
        (lambda x: x & x, "not defined for float32"),
        (lambda x: x[5], "cannot index"),
        (lambda x: x[x], "not a basic index"),
        (lambda x: G.take(x, x, 0), "must be integers"),
        (lambda x: G.cast(x, "uint8") + 300, "does not fit"),
        (lambda x: G.conv(x[None, None], normal(2, 2, 1, 1)), "does not have the channels"),
        (lambda x: G.max_pool(x[None, None], 3), "spans 3 elements"),
        (lambda x: G.add(x, "one"), "unsupported dtype"),
        (lambda x: bool(x), "no value until"),
        (lambda x: G.broadcast_to(x, (2**40, 2**40, 2, 3)), "limit"),
        (lambda x: G.Graph([], x), "not among the graph's inputs"),
        (lambda x: G.Graph([x, x], x), "different names"),
    ],
)
def test_a_mistake_is_named(build, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        build(G.input("x", (2, 3)))
