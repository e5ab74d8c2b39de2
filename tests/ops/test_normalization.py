"""The normalizations, softmax and attention."""

import numpy as np
import pytest

from loopwright import graph as G
from loopwright import ops, te
from tests.ops.support import check, normal, refused, stages, tensor
from tests.support import automatically


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize("axis", [-1, 0, (0, 2)])
def test_softmax_of_large_values(axis):
    x, shapes = normal(2, 3, 9) + 500, [(te.var(), 3, te.var("m"))]
    check(lambda x: ops.softmax(x, axis), [x], softmax(x, axis), automatically, shapes)
    check(lambda x: ops.log_softmax(x, axis), [x], np.log(softmax(x, axis)))


def test_layer_and_rms_norm():
    x, w, b = normal(2, 3, 5), normal(3, 5), normal(5)
    expected = standard(x, (1, 2)) * w + b
    check(lambda *x: ops.layer_norm(*x, axis=1), [x, w, b], expected, automatically)
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * b
    check(ops.rms_norm, [x, b], expected, shapes=[(2, 3, n := te.var()), (n,)])


def test_norms_by_channel():
    x, (w, b, mean, root) = normal(2, 6, 5), normal(4, 6)

    def affine(y):
        return y * w[:, None] + b[:, None]

    grouped = standard(x.reshape(2, 3, -1), 2).reshape(x.shape)
    check(lambda x, w, b: ops.group_norm(x, 3, w, b), [x, w, b], affine(grouped), automatically)
    check(ops.instance_norm, [x, w, b], affine(standard(x, 2)))
    given = (x - mean[:, None]) / np.sqrt(root[:, None] ** 2 + 1e-5)
    check(ops.batch_norm, [x, mean, root**2, w, b], affine(given))


def test_the_squares_of_halves_do_not_overflow():
    x = normal(2, 50, dtype="float16") * 1000
    check(ops.layer_norm, [x], standard(x.astype("float64"), 1).astype("float16"), tolerance=1e-3)


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (ops.softmax, "max exp sum reciprocal"),
        (ops.layer_norm, "mean var rsqrt"),
        (
            lambda x, name: ops.attention(x, x, x, name=name),
            "scores max exp product sum reciprocal",
        ),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_stages_of_halves_are_float32(function, steps, dtype):
    Y = function(tensor(4, 8, dtype=dtype), name="Y")
    types = {name: op.output(0).dtype for name, op in stages(Y).items()}
    assert types == {"Y": dtype} | {f"Y.{step}": "float32" for step in steps.split()}


def test_attention():
    q, k, v = arrays = [normal(2, 3, 4, 8), normal(2, 1, 6, 8), normal(1, 6, 5)]
    scores, added = q @ k.swapaxes(-1, -2), normal(4, 6)
    n, depth = te.var(), te.var("depth")
    shapes = [(2, 3, 4, depth), (2, 1, n, depth), (1, n, 5)]
    check(ops.attention, arrays, softmax(scores / 8**0.5) @ v, automatically, shapes)
    causal = np.where(np.tri(4, 6, dtype=bool), scores / 8**0.5, -np.inf)
    check(lambda *x: ops.attention(*x, causal=True), arrays, softmax(causal) @ v, automatically)
    check(lambda *x: ops.attention(*x, scale=2), [*arrays, added], softmax(scores * 2 + added) @ v)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_hidden_key_may_hold_anything(poison):
    q, k, v = normal(4, 8), normal(6, 8), normal(6, 5)
    seen = np.tri(4, 6, dtype=bool)
    wanted = softmax(np.where(seen, q @ k.T / 8**0.5, -np.inf)) @ v
    k[4:] = poison
    check(lambda *x: ops.attention(*x, causal=True), [q, k, v], wanted, automatically)
    check(ops.attention, [q, k, v, seen], wanted, automatically)
    np.testing.assert_allclose(G.attention(q, k, v, seen), wanted, rtol=1e-4, atol=1e-5)


def test_a_query_that_sees_no_key_gives_zeros():
    q, k, v = normal(2, 4), normal(3, 4), normal(3, 5)
    mask = np.array([[False, True, False], [False] * 3])
    check(ops.attention, [q, k, v, mask], np.stack([v[1], 0 * v[1]]))


def test_bad_input():
    X = tensor(2, 6, 5)
    with refused(r"^ops.layer_norm: W of shape \(6,\) does not broadcast to \(2, 6, 5\)"):
        ops.layer_norm(X, tensor(6, name="W"))
    with refused("^ops.group_norm: .* do not divide into 4 groups"):
        ops.group_norm(X, 4)
    with refused("^ops.attention: .* 6 is not 7"):
        ops.attention(X, X, tensor(2, 7, 5))
    with refused("^ops.attention: mask must be bool or float"):
        ops.attention(X, X, X, tensor(6, 6, dtype="int32"))
