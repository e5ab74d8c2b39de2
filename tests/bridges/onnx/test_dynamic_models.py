"""Dynamic models: those with symbolic shapes or control flow."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopwright as lw
from loopwright.bridges.onnx import running
from tests.bridges.onnx_support import assert_as_onnx_runtime, parsed, random

ROWS = parsed("g (float[n, 3] x) => (float[n, 3] y) { y = Tanh (x) }")
SLICED = parsed("""
    g (float[20] x, int64[1] start) => (float[?] y) <int64[1] two = {2}> {
        end = Add (start, two)
        part = Slice (x, start, end)
        y = Exp (part)
    }
""")
BRANCHES = """
    g (float[3] x) => (float[?] y) <float zero = {0}, int64 three = {3}> {
        CONDITION
        y = If (c) <
            then_branch = t () => (float[?] r) { r = Concat <axis = 0> (x, x) },
            else_branch = e () => (float[?] r) { r = Neg (x) }
        >
    }
"""
LOOP = parsed("""
    g (int64 n, float[3] x, float[3] w) => (float[3] y, float[?, 3] all) <float top = {50}> {
        y, all = Loop (n, "", x) <body = b (int64 i, bool c, float[3] s)
            => (bool d, float[3] t, float[3] u) {
            f = Cast <to = 1> (i)
            u = Mul (f, w)
            t = Add (s, u)
            peak = ReduceMax <keepdims = 0> (t)
            d = Less (peak, top)
        }>
    }
""")


def test_each_shape_is_compiled_once_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(running, "MAX_VERSIONS", 2)
    executable, seen = lw.from_onnx(ROWS).compile(), []
    for rows in (1, 2, 1, 3):
        assert_as_onnx_runtime(executable.run, ROWS, {"x": random(rows, 3)})
        seen.append({x.inputs["x"].shape[0]: x for x in executable.specializations})
    assert [sorted(x) for x in seen] == [[1], [1, 2], [1, 2], [1, 3]]
    assert seen[0][1] is seen[3][1]


def test_threads_share_one_executable():
    executable, inputs = lw.from_onnx(ROWS).compile(), [random(n % 2 + 1, 3) * n for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: executable.run([x]), inputs), strict=True):
            np.testing.assert_allclose(y, np.tanh(x), 1e-5)
    assert len(executable.specializations) == 2


def test_a_value_that_keeps_changing_stops_being_compiled_for():
    executable, start = lw.from_onnx(SLICED).compile(), np.zeros(1, np.int64)
    for start[0] in [*range(12), 0]:
        assert_as_onnx_runtime(executable.run, SLICED, {"x": random(20), "start": start})
    assert len(executable.specializations) <= running.MAX_VALUE_VERSIONS + 2


def test_if_follows_its_data():
    model = parsed(BRANCHES.replace("CONDITION", "s = ReduceSum (x) c = Greater (s, zero)"))
    executable = lw.from_onnx(model).compile()
    for scale in (1, -1, 2, -2):
        assert_as_onnx_runtime(executable.run, model, {"x": random(3) * scale})
    assert len(executable.specializations) == 3


def test_if_on_a_shape_is_inlined():
    model = parsed(BRANCHES.replace("CONDITION", "s = Size (x) c = Equal (s, three)"))
    graph = lw.from_onnx(model)
    assert type(graph) is lw.graph.Graph
    assert_as_onnx_runtime(graph.evaluate, model, {"x": random(3)})


def test_a_loop_body_is_compiled_once():
    executable, x, w = lw.from_onnx(LOOP).compile(), random(3), np.ones(3, np.float32)
    for n in (0, 1, 100, 5):
        assert_as_onnx_runtime(executable.run, LOOP, {"n": np.array(n), "x": x, "w": w})
    (body,) = executable.specializations
    profile = executable.profile([np.array(5), x, w], runs=1)
    assert sum(row.calls for row in profile.rows) == 5 * len(body.kernels)


def test_scan_takes_axes_and_directions():
    model = parsed("""
        g (float[2] s, float[2, 5] x) => (float[2] last, float[2, 5] all) {
            last, all = Scan (s, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1],
                body = b (float[2] a, float[2] item) => (float[2] b, float[2] c) {
                    b = Add (a, item)
                    c = Mul (b, item)
                }>
        }
    """)
    inputs = {"s": random(2), "x": random(2, 5)}
    assert_as_onnx_runtime(lw.from_onnx(model).compile().run, model, inputs)


def test_a_shape_that_depends_on_data_splits_the_model():
    model = parsed("""
        g (float[6] x) => (float[?, 1] y, seq(float[?]) parts) {
            positive = Relu (x)
            places = NonZero (positive)
            column = Transpose (places)
            y = Gather (x, column)
            parts = SequenceConstruct (x, positive)
        }
    """)
    graph = lw.from_onnx(model)
    executable = graph.compile()
    for x in (random(6), -abs(random(6))):
        assert_as_onnx_runtime(executable.run, model, {"x": x})
        assert not np.shares_memory(executable.run([x])[1][0], x)
    with pytest.raises(lw.LoopwrightError, match="NonZero 'places' has a shape that depends"):
        executable.export_library("never.so")


def test_what_needs_fixed_shapes_asks_for_them():
    graph = lw.from_onnx(ROWS)
    assert graph.inputs["x"].shape == ("n", 3)
    assert "x: float32[n, 3]" in repr(graph)
    for action in (graph.tune, graph.to_svg, lambda: graph.compile().export_library("never.so")):
        with pytest.raises(lw.LoopwrightError, match="shapes="):
            action()
    with pytest.raises(lw.LoopwrightError, match=r"must be float32\[n, 3\], got float32\[2, 4\]"):
        graph.evaluate([random(2, 4)])


def test_tuning_follows_typical_inputs():
    tuning = lw.from_onnx(ROWS).tune(inputs=[random(64, 3)], trials=2, progress=False)
    assert tuning.kernels == 1
