"""Derivatives against finite differences in float64, along random directions, to second order."""

import os
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from loopwright.autotune.analysis.work import Sizes
from loopwright.ir.reference import Reference
from loopwright.ir.tensor import Compute, Placeholder, Scatter, operations
from tests.support import plainly

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 200))
RNG = np.random.default_rng(0)


def tensor(*shape):
    return te.placeholder(shape, "float64", "X")


def evaluate(outputs, values):
    reference = Reference(dict(values))
    for op in operations(x.op for x in outputs):
        if not isinstance(op, Placeholder) and op not in inside_scans(outputs):
            reference.run(op)
    return [np.array(reference.arrays[x]) for x in outputs]


def inside_scans(outputs):
    ops_ = operations(x.op for x in outputs)
    return set(ops_) - set(lw.ir.tensor.top_level_ops(ops_))


def natively(outputs, values):
    results = plainly([*values, *outputs], *values.values())
    return [results] if len(outputs) == 1 else results


def check(output, inputs, order=2, values=None, run=evaluate):
    values = dict(values or {})
    values |= {x: RNG.uniform(0.3, 1.3, x.shape) for x in inputs if x not in values}
    head, tangents = tensor(*output.shape), [tensor(*x.shape) for x in inputs]
    values |= {x: RNG.standard_normal(x.shape) for x in (head, *tangents)}

    def moved(step):
        there = {x: values[x] + step * values[t] for x, t in zip(inputs, tangents, strict=True)}
        return evaluate([output], values | there)[0]

    slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
    gradients = te.gradient(output, inputs, head)
    forward, *backward = run([te.jvp(output, inputs, tangents), *gradients], values)
    scale = 1e-6 * (1 + np.abs(moved(0)).max(initial=0) + np.abs(slope).max(initial=0))
    np.testing.assert_allclose(forward, slope, atol=scale)
    along = sum((g * values[t]).sum() for g, t in zip(backward, tangents, strict=True))
    np.testing.assert_allclose(along, (forward * values[head]).sum(), 1e-9, 1e-3 * scale)
    if order > 1:
        check(gradients[0], [*inputs, head], order - 1, values, run)


def work(*outputs):
    loops = (x for x in operations(x.op for x in outputs) if isinstance(x, Compute | Scatter))
    return sum(Sizes({}).volume([*op.axis, *op.reduce_axis]) for op in loops)


FUNCTIONS = {
    "arithmetic": lambda a, b: (a - b) * -a / b + a % (b / 3) + te.fmod(a, b / 3),
    "extremes": lambda a, b: te.max(a, b) * te.min(a, b * b) * te.abs(a - b),
    "powers": lambda a, b: te.power(a, b) + te.power(a - 2, 3) + te.sqrt(a) + te.rsqrt(b),
    "exponentials": lambda a, b: te.exp(a) * te.log(b) + te.tanh(a * b) + te.sigmoid(a - b),
    "waves": lambda a, b: te.sin(a * b) + te.cos(a) * te.erf(b),
    "angles": lambda a, b: te.tan(a / 2) * te.asin(b / 3) + te.acos(a / -3) * te.atan(a * b),
    "polar": lambda a, b: te.atan2(a - 1, 1 - b) * te.hypot(a, -b) + te.atan2(2, a),
    "hyperbolic": lambda a, b: te.sinh(a - b) * te.cosh(b) + te.exp2(a) * te.expm1(b),
    "logarithms": lambda a, b: te.log2(a) * te.log10(b) + te.log1p(a * b),
    "signs": lambda a, b: te.copysign(a - 1, b - 1) * te.div(a, b) + te.clamp(a * b, 0.8, b),
    "steps": lambda a, b: te.floor(a * 3) * b + a // b + (a * 5).astype("int32") * a,
    "branches": lambda a, b: te.if_then_else(a > b, te.sqrt(a - b), te.log(b - a) * a),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_elementary_rule(name):
    check(ops.elementwise(FUNCTIONS[name], A := tensor(7), B := tensor(7)), [A, B], run=natively)


GATHERS = {
    "matmul": (ops.matmul, (5, 6), (6, 7)),
    "broadcast": (ops.multiply, (4, 1, 3), (5, 1)),
    "convolution": (lambda x, w: ops.conv(x, w, padding=1), (2, 3, 6, 5), (4, 3, 3, 3)),
    "strided": (lambda x, w: ops.conv(x, w, stride=2, padding=1), (1, 2, 9, 8), (3, 2, 3, 3)),
    "dilated": (lambda x, w: ops.conv(x, w, stride=3, dilation=2), (1, 2, 23), (3, 2, 4)),
    "grouped": (lambda x, w: ops.conv(x, w, groups=2), (1, 4, 7), (6, 2, 3)),
    "transposed": (lambda x, w: ops.conv_transpose(x, w, stride=2), (1, 2, 5), (2, 3, 3)),
    "max pool": (lambda x: ops.max_pool(x, 3, 2, 1), (1, 2, 8, 7)),
    "average pool": (lambda x: ops.avg_pool(x, 2), (1, 2, 8, 6)),
    "softmax": (ops.softmax, (4, 9)),
    "layer norm": (ops.layer_norm, (4, 6), (6,), (6,)),
    "attention": (lambda q, k: ops.attention(q, k, k, causal=True), (2, 4, 3), (2, 4, 3)),
    "reshape": (lambda x: ops.exp(ops.reshape(x, (4, 3, 10))), (6, 5, 4)),
    "repeat": (lambda x: ops.tile(ops.repeat(x, 3, 0), (1, 4)), (5, 6)),
    "slices": (lambda x: ops.concatenate([ops.strided_slice(x, np.s_[::-3]), x]), (20, 2)),
    "diagonal": (lambda x: ops.einsum("iij->j", x), (4, 4, 3)),
}


@pytest.mark.parametrize("name", GATHERS)
def test_the_adjoint_is_a_gather_that_costs_about_the_forward_pass(name):
    function, *shapes = GATHERS[name]
    output = function(*(inputs := [tensor(*shape) for shape in shapes]))
    check(output, inputs)
    check(output, inputs, order=1, run=natively)
    for gradient in te.gradient(output, inputs, tensor(*output.shape)):
        assert not any(isinstance(op, Scatter) for op in operations([gradient.op]))
        assert work(gradient) <= 6 * work(output)


def test_indices_from_data_become_a_scatter_that_adds():
    X, places = tensor(5, 3), te.placeholder((7,), "int64")
    output = ops.exp(ops.take(X, places, 0))
    assert isinstance(te.gradient(output, X, tensor(7, 3))[0].op, Scatter)
    check(output, [X], values={places: np.array([4, 0, 4, -1, 2, 2, 0])}, run=natively)


@pytest.mark.parametrize("combiner", [None, te.sum, te.max])
def test_through_a_scatter(combiner):
    X, U, places = tensor(5), tensor(6), te.placeholder((6,), "int64")
    output = te.scatter(X, (6,), lambda i: (places[i], U[i] * U[i]), combiner)
    check(ops.sin(output), [X, U], values={places: np.array([4, 0, 4, 1, 4, 0])}, run=natively)


def test_through_reducers_of_ones_own_and_ranges_that_vary():
    X, starts = tensor(4, 5), te.placeholder((5,), "int64")
    zeroed = RNG.uniform(1, 2, (4, 5)) * (np.arange(20).reshape(4, 5) % 3 > 0)
    check(ops.prod(X, 1), [X], values={X: zeroed}, run=natively)

    def suffix(i):
        return te.sum(X[0, k := te.reduce_axis((i, 5))] * X[1, i], axis=k)

    def segment(i):
        return te.sum(te.exp(X[i, k := te.reduce_axis((starts[i], starts[i + 1]))]), axis=k)

    check(te.compute((5,), suffix), [X], run=natively)
    check(te.compute((4,), segment), [X], values={starts: np.array([0, 2, 2, 3, 5])}, run=natively)


def test_a_guarded_load_does_not_shorten_a_range_that_is_read_from_data():
    A, B, N = tensor(3), tensor(8), te.placeholder((1,), "int32")
    k = te.reduce_axis((0, N[0]))

    def padded(X):
        return te.if_then_else(k < X.shape[0], X[k], te.const(0, X.dtype))

    def gradient_by_b(term, count):
        (found,) = te.gradient(te.compute((), lambda: te.sum(term, axis=k)), B)
        return plainly([A, B, N, found], np.ones(3), np.ones(8), [count]).tolist()

    for term in (padded(A) + B[k], padded(A) + padded(B)):
        assert gradient_by_b(term, 6) == [1] * 6 + [0] * 2
    assert gradient_by_b(padded(A) + padded(B), 0) == [0] * 8
    assert gradient_by_b(padded(B), 20) == [1] * 8
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        gradient_by_b(padded(A) + B[0], 6)


def test_through_scans():
    X, W, first = tensor(5, 3), tensor(3, 3), tensor(1, 3)
    check(ops.sin(ops.cumsum(X, 1)), [X], run=natively)
    state, k = tensor(5, 3), te.reduce_axis((0, 3))
    mixed = te.compute((5, 3), lambda t, i: te.sum(state[t - 1, k] * W[k, i], axis=k))
    update = te.compute((5, 3), lambda t, i: te.tanh(mixed[t, i] / 3 - X[t, i]))
    check(te.scan(first, update, state), [W, X, first], run=natively)


def test_a_guard_skips_its_loads_and_does_not_multiply_by_zero():
    X, W, k = tensor(4), tensor(3), te.reduce_axis((0, 3))
    rooted = te.compute(
        (6,), lambda i: te.if_then_else(i < 4, te.if_then_else(X[i] > 0, te.sqrt(X[i]), 0.0), 1.0)
    )
    x = np.array([4, 0, -1, np.nan])
    np.testing.assert_array_equal(
        plainly([X, *te.gradient(ops.sum(rooted), X)], x), [0.25, 0, 0, 0]
    )
    window = te.compute((2,), lambda i: te.sum(X[i + k] * W[k], axis=k))
    found = plainly([W, *te.gradient(ops.sum(window), X)], [1, 2, np.inf])
    np.testing.assert_array_equal(found, [1, 3, np.inf, np.inf])


def test_without_a_head_it_is_the_jacobian_and_a_head_may_be_a_batch():
    X, places, heads = tensor(4), te.constant(np.array([3, 0, 3])), tensor(2, 3)
    output = ops.cumsum(ops.take(ops.sin(X), places))
    x, h = RNG.random(4), RNG.random((2, 3))
    wanted = np.tri(3) @ np.eye(4)[[3, 0, 3]] * np.cos(x)
    np.testing.assert_allclose(plainly([X, *te.gradient(output, X)], x), wanted)
    np.testing.assert_allclose(
        plainly([X, heads, *te.gradient(output, X, heads)], x, h), h @ wanted
    )


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_long_sum_has_no_guards_and_still_keeps_infinities_in_their_place(stride):
    X, W = tensor(1, 2, 11), tensor(64, 2, 4)
    head = tensor(*(output := ops.conv(X, W, stride=stride)).shape)
    check(output, [X, W], run=natively)
    w, h = RNG.random(W.shape), RNG.random(head.shape)
    w[3, 0, 3] = h[0, 5, 0] = np.inf
    wanted = np.zeros(X.shape)
    for place in range(head.shape[2]):
        wanted[0, :, place * stride :][:, :4] += (h[0, :, place, None, None] * w).sum(0)
    (gradient,) = te.gradient(output, X, head)
    unguarded = ".padded" if stride == 1 else ".taps"
    assert any(op.name.endswith(unguarded) for op in operations([gradient.op]))
    np.testing.assert_allclose(lw.compile([W, head, gradient])(w, h), wanted)


@pytest.mark.parametrize(
    ("window", "stride", "dilation", "padding", "groups"),
    [(1, 2, 1, 0, 1), (3, 2, 1, 1, 1), (3, 2, 2, 2, 2), (2, 3, 1, 1, 1), (3, 4, 2, 0, 1)],
)
def test_the_adjoint_of_a_strided_convolution(window, stride, dilation, padding, groups):
    X, W = tensor(1, 2, 7, 9), tensor(16, 2 // groups, window, window)
    output = ops.conv(X, W, None, stride, padding, dilation, groups)
    check(output, [X, W], order=1, run=natively)


def test_ties_share_the_gradient():
    X = tensor(4)
    found = plainly([X, *te.gradient(ops.max(X), X)], [3, 1, 3, 2])
    np.testing.assert_array_equal(found, [0.5, 0, 0.5, 0])


def test_symbolic_sizes_stay_symbolic_under_automatic_schedules():
    n = te.var("n")
    X, W = te.placeholder((1, 2, n)), te.placeholder((3, 2, 3))
    output = ops.conv(X, W, stride=2)
    kernel = lw.compile([X, W, *te.gradient(ops.sum(output), [X, W])])
    for size in (7, 12):
        x, w = RNG.random((1, 2, size), "f4"), RNG.random((3, 2, 3), "f4")
        wanted, starts = np.zeros_like(x), range(0, size - 2, 2)
        for start in starts:
            wanted[0, :, start : start + 3] += w.sum(0)
        dx, dw = kernel(x, w)
        np.testing.assert_allclose(dx, wanted, 1e-5)
        np.testing.assert_allclose(dw[1], sum(x[0, :, s : s + 3] for s in starts), 1e-5)


def test_a_scan_that_reads_several_rows_back():
    X, Start, state = tensor(7, 2), tensor(3, 2), tensor(7, 2)
    mixed = te.compute((7, 2), lambda t, j: state[t - 3, 1 - j] * X[t, j])
    step = te.compute((7, 2), lambda t, j: te.sin(mixed[t, j] + state[t - 2, j]) * state[t - 1, j])
    check(te.scan(Start, step, state), [X, Start])


def test_a_recurrence_in_two_dimensions():
    X = tensor(3, 4)

    def cell(R, i, j):
        R = te.extend(R, value=1)
        return te.sin(R[i - 1, j] * X[i, j] + R[i, j - 1]) * R[i - 1, j - 1]

    check(te.recurrence(X.shape, cell, "float64"), [X], order=1, run=natively)


def test_what_has_no_derivative_is_named():
    X, state = tensor(4), tensor(4)
    lagged = te.scan(tensor(2), te.compute((4,), lambda t: state[t // 2] * X[t]), state)
    for output, inputs, message in (
        (te.compute((4,), lambda i: te.call_extern("float64", "cbrt", X[i])), X, "cbrt has no"),
        (ops.argmax(X), X, "needs floats"),
        (X, "X", "must be a tensor"),
        (lagged, X, "a constant number of rows back"),
    ):
        with pytest.raises(lw.LoopwrightError, match=message):
            te.gradient(output, inputs)
    with pytest.raises(lw.LoopwrightError, match="of its shape"):
        te.gradient(ops.exp(X), X, tensor(3))


def random_program(rng):
    """Stages that read earlier ones at affine indices, with divisions, under guards."""
    tensors = [tensor(*(rng.randint(1, 7) for _ in range(rng.randint(1, 3)))) for _ in range(2)]
    inputs = list(tensors)

    def read(axes):
        source, indices = rng.choice(tensors), []
        for extent in source.shape:
            terms = rng.sample(axes, min(len(axes), rng.choice([0, 1, 1, 1, 2, 2, 3])))
            i = sum(x * rng.choice([1, 1, 1, 2, 3, -1, -2]) for x in terms) + te.const(
                rng.randint(-1, 3)
            )
            n = rng.randint(2, 4)
            indices.append(rng.choice([i, i, i, i // n, i % n, i % extent, te.min(i, extent - 1)]))
        inside = (c for i, n in zip(indices, source.shape, strict=True) for c in (i >= 0, i < n))
        if (condition := te.all(*inside)) is te.all(False):
            return te.const(0.5, "float64")
        return te.if_then_else(condition, source(*indices), te.const(0.5, "float64"))

    def element(*index):
        ks = [
            te.reduce_axis((s := rng.randint(0, 1), s + rng.randint(1, 4)))
            for _ in range(rng.randint(0, 2))
        ]
        a, b = read([*index, *ks]), read([*index, *ks])
        value = rng.choice([a * b, te.sin(a) + b, te.if_then_else(a > 0.8, a * b, te.exp(b))])
        value = rng.choice([te.sum, te.sum, te.max])(value, axis=ks) if ks else value
        return rng.choice([value, te.tanh(value * 0.3) * read(list(index))])

    for _ in range(rng.randint(1, 3)):
        tensors.append(te.compute([rng.randint(1, 6) for _ in range(rng.randint(1, 3))], element))
    return tensors[-1], inputs


@pytest.mark.parametrize("batch", range(4))
def test_random_programs(batch):
    for seed in range(batch * EXAMPLES // 12, (batch + 1) * EXAMPLES // 12):
        output, inputs = random_program(random.Random(seed))
        check(
            output, inputs, order=1 + (seed % 5 == 0), run=natively if seed % 4 == 1 else evaluate
        )
