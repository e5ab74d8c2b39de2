"""Branches, loops and sizes from data give what plain Python gives."""

import gc
import pickle
import weakref
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright.errors import SizeError
from tests.graph.support import assert_close, assert_parses_back


def plain_scan(f, state, xs=None, length=None, reverse=False):
    rows = [None] * length if xs is None else list(xs)
    ys, first = [], f(state, None if xs is None else np.zeros(xs.shape[1:]))[1]
    for row in rows[:: -1 if reverse else 1]:
        state, y = f(state, row)
        ys.append(y)
    stacked = ys[:: -1 if reverse else 1]
    return state, None if first is None else np.reshape(stacked, (len(rows), *np.shape(first)))


def plain_while(condition, body, state):
    while condition(state):
        state = body(state)
    return state


PLAIN = SimpleNamespace(
    **{name: getattr(np, name) for name in ("sum", "tanh", "sin", "concatenate", "arange")},
    cond=lambda test, a, b, *operands: (a if test else b)(*operands),
    scan=plain_scan,
    while_loop=plain_while,
    as_size=int,
    host=lambda function, operands, _: function(*operands),
)
W, ZEROS = np.random.default_rng(0).standard_normal((3, 3)), np.zeros(3)


def positives(x):
    return x[x > 0]


def branch(m, x):
    return [m.cond(m.sum(x) > 0, m.tanh, lambda a: a * x, x * 2)]


def branches_of_two_shapes(m, x):
    y = m.cond(m.sum(x) > 0, lambda: m.concatenate([x, m.sin(x)]), lambda: x[::2])
    return [y * y, m.sum(y)]


def recurrence(m, x):
    return m.scan(lambda h, row: (m.tanh(h @ W + row), h * row), ZEROS, x)


def backwards(m, x):
    return m.scan(lambda h, row: (h * 0.5 + row,) * 2, m.sum(x, 0), x, reverse=True)


def counted(m, x):
    return m.scan(lambda h, _: (m.sin(h) + x, None), x, length=x.shape[0] + 1)[:1]


def halving(m, x):
    return m.while_loop(
        lambda s: m.sum(s[0] * s[0]) > 0.5, lambda s: [s[0] / 2, s[1] + s[0]], [x, x]
    )


def growing(m, x):
    return m.while_loop(
        lambda s: s[0] < 2, lambda s: [s[0] + 1, m.concatenate([s[1] * 2, x])], [0, x]
    )[1:]


def shrinking(m, x):
    return m.scan(lambda rest, row: (rest[::2] * row, m.sum(rest, 0)), x, x)


def swapping(m, x):
    return m.scan(lambda s, row: ([s[1], s[0] + row], None), [x, x[::2] * 2], x)[0]


def prefix(m, x):
    count = m.as_size(m.sum(x > 0))
    return [x[:count] * 2, m.arange(count) * m.sum(x)]


def nested(m, x):
    def step(h, row):
        inner = lambda: m.scan(lambda t, other: (m.tanh(t + other * row), None), h, x)[0]  # noqa: E731
        return (m.cond(m.sum(row) > 0, inner, lambda: halving(m, h + row)[1]),) * 2

    return m.scan(step, ZEROS, x)


def sizes_inside(m, x):
    def step(total, row):
        kept = row[: m.as_size(m.sum(row > 0))]
        return total + m.sum(kept * kept), total

    return m.scan(step, np.float64(0), x)


def size_from_outside(m, x):
    count = m.as_size(m.sum(x > 1))
    return m.scan(lambda h, _: (m.sin(h) + m.sum(x[:count], 0), h), ZEROS, length=count)


def hosted(m, x):
    def step(total, row):
        return total + m.sum(m.host(positives, [row], [(("found",), "float64")])), total

    return m.scan(step, np.float64(0), x)


SMOOTH = [branch, branches_of_two_shapes, recurrence, backwards, counted, halving, prefix, nested]
SMOOTH += [sizes_inside, size_from_outside]
RESHAPING = [growing, shrinking, swapping]
PROGRAMS = [*SMOOTH, *RESHAPING, hosted]


def graph_of(program, rows="n"):
    x = G.input("x", (rows, 3), "float64")
    return G.Graph([x], list(program(G, x)))


def samples():
    x = np.random.default_rng(1).standard_normal((4, 3)) * 1.5
    return [x, -x, x[:1], x[:0]]


def require_plain(program, run, inputs=None):
    for x in inputs or samples():
        for got, wanted in zip(run([x]), program(PLAIN, x), strict=True):
            assert_close(got, wanted, 1e-9)


@pytest.mark.parametrize("program", PROGRAMS)
def test_numpy_gives_the_values_of_plain_python(program):
    G.verify(graph := graph_of(program))
    for own in (graph, graph.optimized(), pickle.loads(pickle.dumps(graph)).optimized()):
        require_plain(program, own.evaluate)
    require_plain(program, graph_of(program, 4).optimized().evaluate, samples()[:2])
    require_plain(program, lambda given: program(G, *given))
    assert ElementTree.fromstring(graph.to_svg()).find(".//{*}path") is not None


@pytest.mark.parametrize("program", [nested, swapping, sizes_inside, size_from_outside, hosted])
def test_native_code_gives_the_values_of_plain_python(program):
    executable = graph_of(program).compile()
    require_plain(program, executable.run)
    if program in (swapping, hosted):
        require_plain(program, pickle.loads(pickle.dumps(executable)).run)


@pytest.mark.parametrize("program", [*SMOOTH, *RESHAPING])
def test_text_parses_back(program):
    graph = graph_of(program)
    require_plain(program, assert_parses_back(graph).evaluate)
    require_plain(program, assert_parses_back(graph.optimized()).optimized().evaluate)
    assert_parses_back(graph.gradient() if program in SMOOTH else graph.jvp())


def test_a_size_still_leads_to_the_call_that_finds_it_after_pickling_or_parsing():
    graph = graph_of(growing)
    for copy in (pickle.loads(pickle.dumps(graph)), G.parse(str(graph))):
        count = copy.outputs["output0"].shape[0]
        assert G.Graph([copy.inputs["x"]], count).evaluate(samples()[:1]) == [12]


def test_arithmetic_on_a_size_from_data_does_not_keep_its_graph_alive():
    weights = G.constant(np.ones(3))
    count, array = (
        G.as_size(G.sum(G.input("x", (3,)) > weights)),
        weakref.ref(weights.params["array"]),
    )
    assert (count * 2 + 1 > count) is True
    del weights, count
    gc.collect()
    assert array() is None


def differences(program, x, direction, step=1e-6):
    above, below = (program(PLAIN, x + sign * step * direction) for sign in (1, -1))
    return [(a - b) / (2 * step) for a, b in zip(above, below, strict=True)]


@pytest.mark.parametrize("program", [*SMOOTH, *RESHAPING])
def test_derivatives_match_finite_differences(program):
    graph = graph_of(program)
    forward = graph.jvp().optimized()
    backward = graph.gradient().optimized() if program in SMOOTH else None
    for x in samples():
        direction = np.cos(x * 7)
        wanted = differences(program, x, direction)
        for got, own in zip(forward.evaluate([x, direction]), wanted, strict=True):
            assert_close(got + 1, own + 1, 1e-6)
        if backward:
            total = np.sum(backward.evaluate([x])[0] * direction)
            assert total == pytest.approx(sum(map(np.sum, wanted)), abs=1e-5)


def test_what_cannot_be_done_is_refused():
    x = G.input("x", ("n", 3), "float64")
    for message, build in {
        "has no gradient": lambda: graph_of(growing).gradient(),
        "same ranks and dtypes": lambda: G.cond(G.sum(x) > 0, lambda: x, lambda: x[0]),
        "must have one element": lambda: G.cond(x > 0, lambda: x, lambda: x),
        "cannot stack": lambda: G.scan(lambda s, _: (s[::2], s), x, x),
        "lengths of a scan differ": lambda: G.scan(lambda s, _: (s, s), x, x, length=2),
        r"must return \(state, y\)": lambda: G.scan(lambda s, _: s, x, x),
    }.items():
        with pytest.raises(lw.LoopwrightError, match=message):
            build()


def test_a_negative_size_fails_the_run():
    count = G.input("count", (), "int64")
    graph = G.Graph([count], G.arange(G.as_size(count, "wanted")))
    for run in (graph.evaluate, (native := graph.compile().run)):
        with pytest.raises(SizeError, match="wanted"):
            run([np.int64(-1)])
    with pytest.raises(lw.LoopwrightError, match="out of memory"):
        native([np.int64(2**61)])


def test_a_comparison_of_sizes_is_a_predicate():
    x = G.input("x", ("n",))
    long = x.shape[0] > 2
    graph = G.Graph([x], [G.cond(long, lambda: x[:2], lambda: -x), G.where(long, x, 0)])
    executable = graph.compile()
    assert [y.tolist() for y in executable.run([np.float32([1, 2])])] == [[-1, -2], [0, 0]]
    assert [y.tolist() for y in executable.run([np.float32([1, 2, 3])])] == [[1, 2], [1, 2, 3]]


def test_sizes_compare_and_mix_with_other_numbers_as_ints_do():
    def of(n):
        tests = [n == 1, n != 1, (n == 1) | (n == 4), (n > 1) & (n != 4), (n > 1) & (n < 4)]
        return [*tests, n**2, n**-0.5, n / 2, 1 / n, 0.5 * n, abs(n - 3), np.arange(2) * n]

    x = G.input("x", ("n",))
    graph = G.Graph([x], [G.cast(y, "float32") for y in of(x.shape[0])])
    for n in (1, 3, 4):
        for got, wanted in zip(graph.evaluate([np.ones(n, np.float32)]), of(n), strict=True):
            np.testing.assert_allclose(got, np.float32(wanted), rtol=1e-6)


def test_a_loop_counts_to_a_size_or_runs_until_one_is_1():
    x = G.input("x", ("n",))
    count = G.while_loop(lambda i: i < x.shape[0], lambda i: i + 1, 0)
    total = G.while_loop(lambda y: y.shape[0] != 1, lambda y: y[1:] + y[:-1], x)
    results = G.Graph([x], [count, total]).compile().run([np.float32([1, 2, 3])])
    assert [y.tolist() for y in results] == [3, [8]]


def test_an_image_of_any_size_resizes_to_a_fixed_one():
    x, image = G.input("x", (1, 1, "h", "w")), np.arange(15, dtype=np.float32).reshape(1, 1, 3, 5)
    (got,) = G.Graph([x], G.resize(x, (4, 4))).evaluate([image])
    np.testing.assert_allclose(got, G.resize(image, (4, 4)), rtol=1e-6)
