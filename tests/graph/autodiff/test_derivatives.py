"""Each rule against finite differences in float64, along random directions, to second order."""

import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import ops
from loopwright.graph.autodiff.rules import RULES
from loopwright.graph.ops.pointwise import Pointwise, root
from loopwright.graph.ops.sizes import CHECK
from tests.graph.support import RNG, assert_close, graph_of, normal
from tests.graph.test_random_graphs import Maker
from tests.powers import POINTS, assert_partial

PLACES = np.array([2, 0, 2, -1])
CASES = {
    **{
        name: lambda a, b, f=f: f(*(a, b[0])[: f._arity])
        for name, f in vars(G).items()
        if isinstance(f, Pointwise) and RULES.get(f.primitive)
    },
    "copy": lambda a, b: G.ops.pointwise.copy(a) * G.floor(b * 3),
    "root": lambda a, b: root(a * a + b * b),
    "cast": lambda a, b: G.cast(G.cast(a * 4, "int32"), "float64") * b,
    "where": lambda a, b: G.where(a > b, a * a, b[:1]),
    "views": lambda a, b: G.broadcast_to(G.reshape(G.transpose(a), (2, 1, 6)), (2, 2, 6)),
    "slices": lambda a, b: a[::-2, 1::2] * b[1:, :0:-2],
    "pad": lambda a, b: G.concatenate([G.pad(a, [(1, 0), (0, 0)], value=3), b * b]),
    "gather": lambda a, b: G.take(a, PLACES, 1) * G.gather(b, [PLACES, PLACES]),
    **{
        f"scatter {combine}": lambda a, b, c=combine: G.scatter(a, [PLACES], b * b, 1, c)
        for combine in (None, "add", "maximum", "minimum")
    },
    "update": lambda a, b: G.dynamic_update_slice(a * a, b[:2, 1:] * b[1:, 1:], [1, 0]),
    "reductions": lambda a, b: G.sum(a, 0) * G.max(b, 0) * G.min(a) * G.cumsum(b, 0),
    "variance": lambda a, b: G.var(a, 1) * G.var(b),
    "cumprod": lambda a, b: G.cumprod(a * np.tri(3, 4, 2), 1) + G.cumprod(b, 0),
    "prod": lambda a, b: G.prod(a * np.tri(3, 4, 2), 1) + G.prod(b),
    "product": lambda a, b: G.einsum("ij,kj->ki", a, b),
    "conv": lambda a, b: G.conv(a[None], b[None, :, :3], stride=2, padding=2, dilation=2),
    "conv transpose": lambda a, b: G.conv_transpose(a[None], b[:, None], stride=2),
    "kernel": lambda a, b: G.kernel(lambda x, y: ops.sum(ops.multiply(ops.sin(x), y), 1), a, b),
}


def check(graph, arrays, order, compiles=False):
    def run(own, values):
        return own.compile().run(values) if compiles else own.evaluate(values)

    def moved(step):
        return graph.evaluate([x + step * t for x, t in zip(arrays, tangents, strict=True)])

    tangents = [RNG.standard_normal(x.shape) for x in arrays]
    heads = [RNG.standard_normal(x.shape) for x in graph.outputs.values()]
    forward, backward = run(graph.jvp(), arrays + tangents), run(graph.vjp(), arrays + heads)
    for got, up, down in zip(forward, moved(1e-6), moved(-1e-6), strict=True):
        assert_close(got + 1, (up - down) / 2e-6 + 1, 1e-5)
    sides = [sum(map(np.vdot, *pair)) for pair in ((forward, heads), (backward, tangents))]
    np.testing.assert_allclose(*sides, 1e-8, 1e-10)
    if order > 1:
        check(graph.vjp(), arrays + heads, order - 1)
        check(graph.jvp(), arrays + tangents, order - 1)


def arguments():
    return [RNG.uniform(0.3, 1.3, (3, 4)) for _ in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_each_rule(name):
    check(graph_of(CASES[name], *(arrays := arguments())), arrays, order=2)


def test_the_cases_cover_every_rule():
    graphs = [graph_of(case, *arguments()) for case in CASES.values()]
    covered = {node.primitive for graph in graphs for node in graph.nodes}
    assert covered | {CHECK} >= set(filter(RULES.get, RULES))  # a check needs symbolic sizes


@pytest.mark.parametrize("batch", range(4))
def test_random_graphs(batch):
    for seed in range(batch * 40, (batch + 1) * 40):
        maker = Maker(seed, is_smooth=True)
        check(maker.graph(), maker.arrays, order=1, compiles=seed % 40 == 39)


@pytest.mark.parametrize("of_w", [lambda w: w * w, lambda w: w**3, G.exp, G.expm1])
def test_fusion_does_not_lose_the_winner_of_a_maximum(of_w):
    x, w = normal(37, 37), normal(37)
    graph = graph_of(lambda x, w: G.max(x + of_w(w), 1), x, w).gradient()
    np.testing.assert_array_equal(
        graph.compile().run([x, w])[0], np.eye(37)[(x + of_w(w)).argmax(1)]
    )


@pytest.mark.parametrize("derive", [G.gradient, G.jvp])
def test_each_partial_derivative_of_a_power(derive):
    operands = [G.input(name, (len(POINTS),)) for name in "xy"]
    found = {(): G.power(*operands)}
    for order in (1, 2, 3):
        for *before, n in itertools.product((0, 1), repeat=order):
            found[*before, n] = derive(found[tuple(before)], operands[n], np.ones(len(POINTS)))
    results = G.Graph(operands, list(found.values())).evaluate(list(np.float32(POINTS).T))
    for places, values in zip(found, results, strict=True):
        for (x, y), value in zip(POINTS, values, strict=True):
            assert_partial(value, x, y, places)


def test_a_gradient_by_an_inner_node_and_by_name():
    x, w = G.input("x", (3,)), G.input("w", (3,))
    graph = G.Graph([x, w], {"y": G.sin(inner := x * w), "count": G.argmax(x, -1)})
    a, b = normal(3), normal(3)
    assert list(graph.gradient("w").outputs) == ["d_w"]
    assert_close(*graph.gradient("w").compile().run([a, b]), np.cos(a * b) * a)
    by_inner = G.gradient(graph.outputs["y"], inner)
    assert_close(*G.Graph([x, w], by_inner).evaluate([a, b]), np.cos(a * b))
    with pytest.raises(lw.LoopwrightError, match="outputs that are floats"):
        graph.gradient(outputs="count")


def test_what_has_no_derivative_is_named():
    graph = graph_of(lambda x: G.host(np.cbrt, [x], [((3,), "float32")]), normal(3))
    with pytest.raises(lw.LoopwrightError, match="cbrt runs in Python, and has no derivative"):
        graph.gradient()
