"""`ops` and `graph` share their definitions, so one call never means two things."""

import inspect
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import ops, te
from loopwright.errors import LoopwrightError
from loopwright.graph.ops.binding import PRIMITIVES
from loopwright.ops.definitions.namespace import Namespace
from loopwright.ops.tensors.binding import _PRIMITIVES

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
PICKS = np.array([1, -1])


def standardized(x, axes):
    centered = x - x.mean(axes, keepdims=True)
    return centered / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def causal_attention(x):
    scores = np.where(np.tri(3, dtype=bool), x @ x.swapaxes(1, 2) / 2, -np.inf)
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) @ x


CALLS = {
    "argmax": (lambda m, x: m.argmax(x, None), X.argmax()),
    "argmin": (lambda m, x: m.argmin(x, None, True), X.argmin(keepdims=True)),
    "cumsum": (lambda m, x: m.cumsum(x, None), X.cumsum()),
    "repeat": (lambda m, x: m.repeat(x, 2), X.repeat(2)),
    "layer_norm": (lambda m, x: m.layer_norm(x, axis=(0, 2)), standardized(X, (0, 2))),
    "attention": (lambda m, x: m.attention(x, x, x, causal=True), causal_attention(X)),
    "crop": (lambda m, x: m.pad(x, [(0, 0), (-1, 0), (0, -2)]), X[:, 1:, :-2]),
    "same": (
        lambda m, x: m.max_pool(x, 2, 1, "same"),
        np.maximum(X, np.pad(X[..., 1:], [(0, 0), (0, 0), (0, 1)], "edge")),
    ),
    "dilated mean": (
        lambda m, x: m.avg_pool(x, 2, 1, 1, dilation=2, count_include_pad=False),
        np.stack([X[..., taps].mean(-1) for taps in ([1], [0, 2], [1, 3], [2])], -1),
    ),
}


@pytest.mark.parametrize(("call", "expected"), CALLS.values(), ids=CALLS)
def test_a_call_gives_numpys_answer_on_tensors_and_on_arrays(call, expected):
    tensor = te.placeholder(X.shape)
    result = np.empty(np.shape(expected), expected.dtype.name.replace("float64", "float32"))
    output = call(ops, tensor)
    lw.build(te.create_schedule(output.op), [tensor, output])(X, result)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(call(G, X), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "call", [G.argmax, G.argmin, G.cumsum, lambda x: G.take(x, PICKS)], ids=lambda f: f.__name__
)
def test_a_missing_axis_is_an_error_unless_there_is_only_one(call):
    with pytest.raises(LoopwrightError, match=r"needs an axis .*\n  Write axis=-1"):
        call(G.input("x", X.shape))
    by_numpy = getattr(np, call.__name__, lambda x: x[PICKS])
    np.testing.assert_allclose(call(X.ravel()), by_numpy(X.ravel()), rtol=1e-5)


@pytest.mark.parametrize("norm", [G.layer_norm, G.rms_norm])
def test_a_norm_refuses_an_int_axis_that_ops_would_read_differently(norm):
    with pytest.raises(LoopwrightError, match=r"axis=\(1,\) for that axis alone, or axis=\(1, 2\)"):
        norm(X, axis=1)
    np.testing.assert_array_equal(norm(X, axis=2), norm(X, axis=(2,)))


@pytest.mark.parametrize("module", [ops, G, te])
def test_each_public_function_pickles_by_name(module):
    functions = (getattr(module, name) for name in module.__all__)
    for function in (x for x in functions if inspect.isfunction(x) or hasattr(x, "primitive")):
        assert pickle.loads(pickle.dumps(function)) is function


def test_none_in_place_of_an_array_is_refused():
    with pytest.raises(LoopwrightError):
        G.flip(None)


def test_a_pool_with_ceil_mode_keeps_a_symbolic_extent_simple():
    x = te.placeholder((1, 2, n := te.var("n")))
    assert str(ops.max_pool(x, 3, 3, 1, ceil_mode=True).shape[2]) == str(n // 3 + 1)


def test_both_levels_implement_every_primitive():
    wanted = {name for name, _ in inspect.getmembers(Namespace, inspect.isfunction)}
    wanted = {name for name in wanted if not name.startswith("_")}
    assert wanted - set(vars(PRIMITIVES)) == set()
    assert wanted - set(vars(_PRIMITIVES)) == {"stage"}  # which each call adds, with its name
