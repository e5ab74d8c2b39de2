"""Models with symbolic sizes or control flow. Each is one graph, which compiles once."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from onnx import numpy_helper

import loopwright as lw
from loopwright.bridges.onnx import weights
from loopwright.errors import SizeError
from tests.bridges.onnx_support import assert_as_onnx_runtime, parsed, random, session

ROWS = parsed("g (float[n, 3] x) => (float[n, 3] y) { y = Tanh (x) }")
PAIR = parsed("g (float[n] a, float[m] b) => (y) { y = Add (a, b) }")
SEQUENCE = parsed("g (float[n] x) => (y) { z = Neg (x) y = SequenceConstruct (x, z) }")
BRANCHES = """
    g (float[n] x) => (y) <float zero = {0}, int64 three = {3}> {
        CONDITION
        y = If (c) <
            then_branch = t () => (float[?] r) { r = Concat <axis = 0> (x, x) },
            else_branch = e () => (float[?] r) { r = Neg (x) }
        >
    }
"""
BY_SIGN = BRANCHES.replace("CONDITION", "s = ReduceSum (x) c = Greater (s, zero)")
LOOP = """
    g (int64 n, float[3] x) => (float[3] y, float[?, 3] all) <float top = {50}> {
        y, all = Loop (n, "", x) <body = b (int64 i, bool c, float[3] s)
            => (bool d, float[3] t, float[3] u) {
            f = Cast <to = 1> (i)
            t = Add (s, f)
            u = Neg (t)
            peak = ReduceMax <keepdims = 0> (t)
            d = Less (peak, top)
        }>
    }
"""
GROWING = """
    g (int64 n, float[m] x) => (y) {
        y = Loop (n, "", x) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t) {
            d = Identity (c)
            last = ReduceSum (s)
            t = Concat <axis = 0> (s, last)
        }>
    }
"""
SCAN = """
    g (float[2] s, float[2, n] x) => (last, all) {
        last, all = Scan (s, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1],
            body = b (float[2] a, float[2] item) => (float[2] b, float[2] c) {
                b = Add (a, item)
                c = Mul (b, item)
            }>
    }
"""
NONZERO = "g (float[n] x) => (y) { r = Relu (x) p = NonZero (r) y = Gather (x, p) }"
TOP_K = "g (float[n] x, int64[1] k) => (y, i) { y, i = TopK (x, k) }"
SLICE = "g (float[9] x, int64[1] start, int64[1] end) => (y) { y = Slice (x, start, end) }"


@cache
def rows():
    return lw.from_onnx(ROWS).compile()


def assert_native(model, *feeds):
    """Compiles just the graph, so that no run can go to a variant or to NumPy."""
    graph = lw.from_onnx(model)
    assert graph.obstacle is None
    executable = lw.graph.Graph.compile(graph, threads=1)
    assert not any(x.startswith("on the host") for x in executable.kernels)
    for feed in feeds:
        given = dict(zip(graph.inputs, map(np.asarray, feed), strict=True))
        assert_as_onnx_runtime(executable.run, model, given)


def assert_one_graph(model, *feeds):
    graph = lw.from_onnx(model)
    assert graph.obstacle is None
    for feed in feeds:
        given = dict(zip(graph.inputs, map(np.asarray, feed), strict=True))
        assert_as_onnx_runtime(lambda x: lw.graph.Graph.evaluate(graph, x), model, given)
    return graph


def shape_of(graph):
    return str(graph.outputs["y"].shape)


def recurrent(operator, gates, direction):
    model = parsed(f"""
        g (float[time, batch, 3] x) => (y, h) {{
            y, h = {operator} <hidden_size = 2, direction = "{direction}"> (x, w, r)
        }}
    """)
    count = 1 + (direction == "bidirectional")
    for name, depth in (("w", 3), ("r", 2)):
        array = random(count, gates * 2, depth)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def test_one_compilation_serves_all_sizes_and_threads(monkeypatch):
    executable, inputs = rows(), [random(n % 7, 3) * n for n in range(40)]
    monkeypatch.delattr(lw.graph.Graph, "compile")
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: executable.run([x]), inputs), strict=True):
            np.testing.assert_allclose(y, np.tanh(x), 1e-5, strict=True)


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (BY_SIGN, [[abs(random(3))], [-abs(random(5))], [random(0)]]),
        (LOOP, [[n, random(3)] for n in (1, 100, 5)]),
        (GROWING, [[0, random(2)], [4, random(1)], [2, random(0)]]),
        (SCAN, [[random(2), random(2, n)] for n in (5, 1)]),
        (NONZERO, [[random(9)], [-abs(random(4))], [random(0)]]),
        (TOP_K, [[random(9), [4]], [random(1), [1]], [random(3), [0]]]),
        (
            SLICE,
            [[random(9), [a], [b]] for a, b in ((2, 5), (-3, 2**63 - 1), (-(2**63), 1), (5, 2))],
        ),
    ],
    ids=["if", "loop", "growing", "scan", "nonzero", "top_k", "slice"],
)
def test_control_flow_and_sizes_from_data_are_native(text, feeds):
    assert_native(parsed(text), *feeds)


@pytest.mark.parametrize(
    ("operator", "gates", "direction", "check"),
    [
        ("RNN", 1, "bidirectional", assert_one_graph),
        ("RNN", 1, "forward", assert_native),
        ("GRU", 3, "reverse", assert_native),
        ("LSTM", 4, "forward", assert_native),
    ],
)
def test_a_recurrent_layer_takes_any_length_and_batch(operator, gates, direction, check):
    check(recurrent(operator, gates, direction), [random(5, 2, 3)], [random(1, 1, 3)])


def test_an_lstm_has_a_gradient_by_its_weights():
    model, x = recurrent("LSTM", 4, "forward"), random(4, 2, 3)
    given, step = weights(model), random(1, 8, 2) * 1e-2
    gradient = lw.from_onnx(model, trainable=["r"]).gradient("r")
    (slope,) = gradient.evaluate([x, given["r"]])

    def total(r):
        model.graph.initializer[1].CopyFrom(numpy_helper.from_array(r, "r"))
        return sum(y.sum() for y in session(model).run(None, {"x": x}))

    change = (total(given["r"] + step) - total(given["r"] - step)) / 2
    assert (slope * step).sum() == pytest.approx(change, rel=1e-2)


def test_if_on_a_fixed_shape_is_inlined():
    text = BRANCHES.replace("CONDITION", "s = Size (x) c = Equal (s, three)").replace("[n]", "[3]")
    assert type(assert_one_graph(parsed(text), [random(3)])) is lw.graph.Graph


def test_a_run_that_breaks_an_assumption_goes_to_a_variant():
    graph = lw.from_onnx(PAIR)
    assert shape_of(graph) in ("(n,)", "(m,)")
    with pytest.raises(SizeError):
        lw.graph.Graph.evaluate(graph, [random(4), random(1)])
    for run in (graph.evaluate, graph.compile(threads=1).run):
        for n, m in ((4, 4), (4, 1), (6, 1)):
            assert_as_onnx_runtime(run, PAIR, {"a": random(n), "b": random(m)})
        with pytest.raises(lw.LoopwrightError, match="do not broadcast"):
            run([random(4), random(3)])


@pytest.mark.parametrize(
    "node", ["Squeeze (x)", "Hardmax (x)", "Reshape (x, zero)", "Resize (x, , wider)"]
)
def test_an_extent_of_0_or_1_means_what_it_does_in_a_fixed_shape(node):
    model = parsed(f"""
        g (float[n, m] x) => (y) <int64[2] zero = {{0, 0}}, float[2] wider = {{1, 1.25}}> {{
            y = {node.replace(", ,", ', "",')}
        }}
    """)
    graph = lw.from_onnx(model)
    assert graph.obstacle is None
    for shape in ((2, 5), (1, 3), (1, 1), (0, 2), (2, 0)):
        assert_as_onnx_runtime(graph.evaluate, model, {"x": random(*shape)})


@pytest.mark.parametrize(
    ("formula", "shape"),
    [
        ("a = Mul (f, half) b = Floor (a)", "(n // 2,)"),
        ("a = Div (f, seven) c = Ceil (a) b = Mul (c, seven)", "(7 * ((n + 6) // 7),)"),
        ("a = Div (f, seven) b = Add (a, seven)", "(n // 7 + 7,)"),
        ("b = Mul (f, tenth)", "(size,)"),  # it rounds, so only a run can tell
        ("a = Div (f, seven) b = Mul (a, seven)", "(size,)"),
    ],
)
def test_a_size_that_goes_through_floats_stays_a_formula_if_that_is_exact(formula, shape):
    model = parsed(f"""
        g (float[n] x) => (y) <float half = {{0.5}}, float seven = {{7}}, float tenth = {{0.1}}> {{
            s = Shape (x) f = Cast <to = 1> (s) {formula} t = Cast <to = 7> (b)
            y = ConstantOfShape (t)
        }}
    """)
    assert shape_of(assert_one_graph(model, *([random(n)] for n in range(31)))) == shape


def test_a_size_that_floats_cannot_hold_rounds_as_they_do():
    model = parsed("""
        g (float[n, 0] x) => (y) { s = Shape (x) f = Cast <to = 1> (s) y = Cast <to = 7> (f) }
    """)
    assert lw.from_onnx(model).evaluate([random(2**24 + 1, 0)])[0].tolist() == [2**24, 0]


def test_nearest_upsampling_of_any_image_is_a_broadcast():
    model = parsed("""
        g (float[n, 2, h, w] x) => (y) <float[4] s = {1, 1, 2, 3}> { y = Resize (x, "", s) }
    """)
    graph = assert_one_graph(model, [random(2, 2, 3, 4)], [random(1, 2, 1, 1)])
    assert shape_of(graph) == "(n, 2, 2 * h, 3 * w)"
    assert "gather" not in repr(graph)


@pytest.mark.parametrize("options", ['"nearest"', '"cubic"', '"linear", antialias = 1'])
def test_an_image_is_resized_to_the_shape_of_another(options):
    text = f"""
        g (float[n, 2, h, w] x, float[n, 2, a, b] like) => (y) {{
            s = Shape (like) y = Resize <mode = {options}> (x, "", "", s)
        }}
    """
    x, edged = random(1, 2, 5, 4), np.full((1, 2, 2, 2), np.inf, np.float32)
    feeds = [x, random(1, 2, 9, 3)], [x, random(1, 2, 1, 7)], [edged, edged]
    assert shape_of(assert_one_graph(parsed(text, 19), *feeds)) == "(n, 2, a, b)"


def test_sizes_from_data_may_have_to_match_others():
    split = "g (float[n] x, int64[2] s) => (y, z) { y, z = Split (x, s) }"
    assert_one_graph(parsed(split), [random(5), [2, 3]], [random(1), [0, 1]])
    expand = "g (float[3, 1] x, int64[2] s) => (y) { y = Expand (x, s) }"
    assert_one_graph(parsed(expand), [random(3, 1), [3, 2]], [random(3, 1), [1, 4]])


def test_shapes_fixes_a_dimension_by_its_name():
    graph = lw.from_onnx(ROWS, {"n": 5})
    assert (type(graph), shape_of(graph)) == (lw.graph.Graph, "(5, 3)")
    assert shape_of(lw.from_onnx(PAIR, {"a": (1,)})) == "(m,)"
    with pytest.raises(lw.LoopwrightError, match="Their dimensions are: n"):
        lw.from_onnx(ROWS, {"m": 5})


@pytest.mark.parametrize(
    "model", [parsed("g (float[3] x) => (y) { y = Neg (x) }"), parsed(BY_SIGN), SEQUENCE],
    ids=["fixed", "symbolic", "partly_in_numpy"],
)  # fmt: skip
def test_a_graph_and_its_executable_can_be_pickled(model):
    graph = lw.from_onnx(model)
    for own, method in ((graph, "evaluate"), (graph.compile(threads=1), "run")):
        copy = pickle.loads(pickle.dumps(own))
        assert type(copy) is type(own)
        assert_as_onnx_runtime(getattr(copy, method), model, {"x": random(3)})


def test_what_is_not_one_graph_runs_partly_in_numpy_and_says_why():
    graph, x = lw.from_onnx(SEQUENCE), random(3)
    assert "partly in NumPy: it gives a value that is not a tensor" in repr(graph)
    executable = graph.compile(threads=1)
    assert not np.shares_memory(executable.run([x])[0][0], x)
    for action in (graph.gradient, graph.to_svg, lambda: executable.export_library("never.so")):
        with pytest.raises(lw.LoopwrightError, match="not a tensor"):
            action()


def test_a_seed_fixes_the_random_numbers_at_any_size():
    model = parsed("g (float[n] x) => (y) { y = RandomUniformLike <seed = 3.0> (x) }")
    first, second = (lw.from_onnx(model).compile(threads=1) for _ in range(2))
    (a,), (b,), (again,) = first.run([random(9)]), first.run([random(4)]), second.run([random(9)])
    assert (a.shape, b.shape) == ((9,), (4,))
    assert (a == again).all() and (a[:4] != b).all()


@pytest.mark.parametrize("x", [random(2, 4), random(3), np.zeros((2, 3))])
def test_an_error_names_the_input_and_its_symbolic_type(x):
    for run in (lw.from_onnx(ROWS).evaluate, rows().run):
        with pytest.raises(lw.LoopwrightError, match=r"the input x must be float32\[n, 3\], got"):
            run([x])
