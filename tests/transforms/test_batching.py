"""`vmap` and the Jacobians, against Python loops, closed forms and finite differences."""

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from loopwright import ops
from tests.numpy.tracing import assert_same, replayed

rng = numpy.random.default_rng(0)
X, W = rng.normal(size=(5, 3)), rng.normal(size=(3, 3))
PLACES = rng.integers(0, 3, (5, 2))


def differences(f, x):
    """The Jacobian, by central differences."""
    steps = numpy.eye(x.size).reshape(-1, *x.shape) * 1e-6
    columns = numpy.stack([numpy.asarray(f(x + h) - f(x - h)) / 2e-6 for h in steps], -1)
    return columns.reshape(*columns.shape[:-1], *x.shape)


def written(x, places):
    y = np.zeros((2, 3))
    y[:, places] = x[:2]
    y[0, places[0]] += x[2]
    return y * np.take(x, places[1]) + np.array(W)[:, places].sum()


def layer(w, x):
    return np.sum(np.tanh(x @ w) ** 2)


def test_indices_may_differ_between_examples():
    for xs, axis in ((X, 0), (X[0], None)):
        wanted = [
            written(x, i) for x, i in zip(numpy.broadcast_to(xs, X.shape), PLACES, strict=True)
        ]
        assert_same(lw.vmap(written, (axis, 0))(np.array(xs), PLACES), numpy.stack(wanted))


def test_axes_follow_pytrees_and_keywords():
    def f(pair, *, scale):
        return {"sum": (pair["a"] + pair["b"]) * scale, "same": pair["b"]}

    mapped = lw.vmap(f, ({"b": None, "a": -1},), {"sum": 1, "same": None})
    found = mapped({"a": X.T, "b": W[0]}, scale=X[:, 0])
    assert_same([found["sum"], found["same"]], [((X + W[0]) * X[:, :1]).T, W[0]])


def test_nested_maps_keep_their_axes_apart():
    outer = lw.vmap(lambda x: lw.vmap(lambda w: np.sum(x * w))(W))(X)
    assert_same(outer, X @ W.T)


def test_results_share_no_memory():
    first, second = lw.vmap(lambda x: (x, x))(given := np.array(X))
    first[...] = 0
    assert_same([given, second], [X, X])


def test_gradients_for_each_example_are_replayed():
    wanted = numpy.stack([differences(lambda w, x=x: layer(w, x), W) for x in X])
    each = lw.vmap(lw.grad(layer), (None, 0))
    assert_same([each(W, X), replayed(each, np.array(W), np.array(X))], [wanted] * 2, 1e-7)
    total = lw.grad(lambda w: lw.vmap(layer, (None, 0))(w, X).sum())(W)
    assert_same(total, wanted.sum(0), 1e-7)


def test_stop_gradient_and_custom_rules_hold_inside_vmap():
    doubled = lw.custom_derivative(lambda x, n: x * n)
    doubled.defvjp(lambda g, result, x, n: (2 * g, None))
    doubled.defjvp(lambda tangents, result, x, n: 2 * tangents[0])
    mapped = lw.vmap(lambda x: doubled(x, 7) + lw.stop_gradient(x) * x)
    assert_same(lw.grad(lambda x: mapped(x).sum())(X), 2 + X)
    assert_same(lw.jvp(mapped, (X,), (X * 0 + 1,)), (7 * X + X * X, 2 + X))


def test_a_kernel_is_mapped_and_differentiated():
    mapped = lw.vmap(np.wrap(ops.softmax))
    assert_same(mapped(X), numpy.exp(X) / numpy.exp(X).sum(1, keepdims=True))
    assert_same(lw.grad(lambda x: mapped(x)[1, 0])(X), differences(mapped, X)[1, 0], 1e-7)


@pytest.mark.parametrize("jacobian", [lw.jacfwd, lw.jacrev, lw.jacobian])
def test_jacobians_have_a_block_for_each_result_and_argument(jacobian):
    def f(w, x):
        return {"y": np.linalg.solve(w, x), "size": np.sum(w) * x[0]}, "more"

    found, more = jacobian(f, (0, 1), has_aux=True)(W, X[0])
    for key, blocks in found.items():
        by_w = differences(lambda w, key=key: f(w, X[0])[0][key], W)
        assert_same(blocks, (by_w, differences(lambda x, key=key: f(W, x)[0][key], X[0])), 1e-6)
    assert more == "more" and jacobian(np.sin)(0.0) == 1


def test_hessians_in_every_order_of_the_modes():
    def f(x):
        return np.log(np.sum(np.exp(W @ x))) * np.linalg.det(W + x)

    wanted = differences(lw.grad(f), X[0])
    for outer in (lw.jacfwd, lw.jacrev):
        for inner in (lw.jacfwd, lw.jacrev):
            assert_same(outer(inner(f))(X[0]), wanted, 1e-6)
    assert_same(replayed(lw.hessian(f), np.array(X[0])), wanted, 1e-6)
    assert_same(lw.vmap(lw.hessian(f))(X)[0], wanted, 1e-6)


def test_value_and_grad_has_the_order_of_jax():
    assert lw.value_and_grad(lambda x, y: (x * y, 1), (0, 1), True)(2.0, 3.0) == ((6, 1), (3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.vmap(np.add)(X, W), r"one size, got the sizes \[3, 5\]"),
        (lambda: lw.vmap(np.sin, None)(X), "got none"),
        (lambda: lw.vmap(np.sin, 2)(X), r"axis 2 of the shape \(5, 3\)"),
        (lambda: lw.vmap(np.sin, (0, 0))(X), "in_axes has"),
        (lambda: lw.vmap(np.sin, 0, None)(X), "differs between examples"),
        (lambda: lw.vmap(lambda x: x if x[0] > 0 else -x)(X), "a value for each example"),
        (lambda: lw.vmap(np.unique)(X), "a value for each example"),
        (lambda: lw.vmap(lambda x: x @ np.ones(4))(X), r"\(3,\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((lw.LoopwrightError, ValueError), match=message):
        call()


def test_an_array_that_escapes_is_refused():
    lw.vmap((kept := []).append)(X)
    with pytest.raises(lw.LoopwrightError, match="used after"):
        kept[0] + 1
