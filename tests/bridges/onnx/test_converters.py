"""Operators against ONNX Runtime, and a share of ONNX's own node tests."""

import random as sampling
from typing import get_args

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.bridges.onnx import Backend
from loopwright.bridges.onnx.converters import CONVERTERS, NEWEST_OPSET
from loopwright.bridges.onnx.converters.resizing import Rounding, Transformation
from tests.bridges.onnx_support import assert_as_onnx_runtime, one_node, parsed, random
from tools import onnx_node_tests as node_tests

X, IMAGE, EMPTY = random(2, 3, 4), random(2, 4, 5, 6), np.zeros(0, np.float32)
BYTES = (IMAGE * 40 + 128).clip(0, 255).astype(np.uint8)


def floats(*values):
    return np.array(values, np.float32)


def recurrent(gates, *more):
    weights = random(2, 5 * gates, 4), random(2, 5 * gates, 5), random(2, 10 * gates)
    return [X, *weights, np.array([2, 1, 2], np.int32), random(2, 3, 5), *more]


NATIVE = [
    ("Softmax", [X], 11, {"axis": 1}),
    ("Softmax", [X], 13, {"axis": 1}),
    ("LogSoftmax", [X], 11, {}),
    ("Gather", [X, -1], 13, {"axis": 1}),
    ("Gather", [X, [[-1, 0], [1, 1]]], 13, {"axis": -1}),
    ("Slice", [X, [-1], [-(2**63)], [2], [-1]], 13, {}),
    ("Slice", [X, [-9, 9], [-99, 0], [1, 2], [-1, -2]], 13, {}),
    ("Conv", [IMAGE, random(6, 2, 3, 2), random(6)], 11, {"group": 2, "auto_pad": "SAME_LOWER"}),
    ("Resize", [IMAGE, None, floats(1, 1, 2, 3)], 13, {}),
]
IN_NUMPY = [
    ("Hardmax", [X], 11, {}),
    ("Slice", [X], 9, {"starts": [1], "ends": [99], "axes": [2]}),
    ("Squeeze", [X[:1]], 11, {"axes": [0]}),
    ("Unsqueeze", [X], 11, {"axes": [-1, 0]}),
    ("Split", [X], 11, {"axis": 2, "split": [1, 3], "outputs": 2}),
    ("ReduceSum", [X], 11, {"axes": [0, -1], "keepdims": 0}),
    ("ReduceMean", [X.astype(np.int32) * 7], 13, {"axes": [1]}),
    ("Clip", [X], 7, {"min": -0.5}),
    ("Pad", [X], 7, {"pads": [0, 1, 2, 0, 0, -1], "value": 3.0}),
    ("Pad", [X, [0, 1, 2, 0, 2, -1]], 13, {"mode": "reflect"}),
    ("TopK", [X], 9, {"k": 2, "outputs": 2}),
    ("Div", [np.array([-7, 7, -8]), [2, -2, 2]], 14, {}),
    ("Upsample", [IMAGE, floats(1, 1, 2, 1.5)], 9, {"mode": "linear"}),
    ("Resize", [IMAGE, floats(1, 1, 0.6, 1.5)], 10, {}),
    ("Resize", [IMAGE, EMPTY, EMPTY, [2, 4, 7, 3]], 11, {"mode": "cubic"}),
    ("Resize", [IMAGE, None, None, [3, 2]], 18, {"mode": "linear", "antialias": 1, "axes": [2, 3]}),
    ("Resize", [IMAGE, None, floats(1, 1, 1.1, 2)], 13, {"mode": "linear"}),
    ("ConvTranspose", [IMAGE, random(4, 3, 3, 3)], 11, {"strides": [2, 2], "group": 2}),
    (
        "ConvTranspose",
        [IMAGE, random(4, 3, 3, 3)],
        11,
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    ),
    ("MaxPool", [IMAGE], 12, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "outputs": 2}),
    (
        "AveragePool",
        [IMAGE],
        19,
        {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
    ),
    ("BatchNormalization", [IMAGE, *random(3, 4), random(4) ** 2], 9, {}),
    ("GroupNormalization", [IMAGE, *random(2, 4)], 21, {"num_groups": 2}),
    ("GridSample", [IMAGE, random(2, 3, 7, 2)], 20, {"padding_mode": "reflection"}),
    ("RoiAlign", [IMAGE, floats([0, 0, 5, 4], [1, 2, 2, 3]), [1, 0]], 16, {"output_width": 2}),
    ("DequantizeLinear", [BYTES, random(4), np.arange(4, dtype=np.uint8)], 13, {}),
    ("QuantizeLinear", [IMAGE, np.float32(0.01), np.int8(-3)], 13, {}),
    ("DynamicQuantizeLinear", [IMAGE], 11, {"outputs": 3}),
    ("DynamicQuantizeLinear", [IMAGE * 0], 11, {"outputs": 3}),
    ("RNN", recurrent(1), 14, {"direction": "bidirectional", "hidden_size": 5, "outputs": 2}),
    *(
        ("GRU", recurrent(3), 14, {"direction": "bidirectional", "hidden_size": 5, **more})
        for more in ({"outputs": 2}, {"linear_before_reset": 1, "clip": 0.7})
    ),
    *(
        (
            "LSTM",
            recurrent(4, -random(2, 3, 5), random(2, 15)),
            14,
            {"direction": "bidirectional", "hidden_size": 5, **more},
        )
        for more in ({"outputs": 3}, {"input_forget": 1}, {"clip": 0.7})
    ),
]


@pytest.mark.parametrize(("operator", "inputs", "opset", "attributes"), NATIVE)
def test_compiled_operators_agree_with_onnx_runtime(operator, inputs, opset, attributes):
    model = one_node(operator, inputs, opset, **attributes)
    assert_as_onnx_runtime(lw.from_onnx(model).compile().run, model, {"x0": inputs[0]})


@pytest.mark.parametrize(("operator", "inputs", "opset", "attributes"), IN_NUMPY)
def test_old_and_rare_forms_agree_with_onnx_runtime(operator, inputs, opset, attributes):
    model = one_node(operator, inputs, opset, **attributes)
    assert_as_onnx_runtime(lw.from_onnx(model).evaluate, model, {"x0": inputs[0]})


@pytest.mark.parametrize(("count", "in_numpy"), [(16, False), (600, True)])
def test_a_share_of_the_node_tests_passes_or_is_refused(count, in_numpy):
    names = sampling.Random(0).sample(sorted(node_tests.cases()), count)
    outcomes = [node_tests.run_case(name, in_numpy) for name in names]
    assert [x for x in outcomes if x.verdict in (node_tests.WRONG, node_tests.CRASHED)] == []
    assert sum(x.verdict == node_tests.PASSED for x in outcomes) > 0.7 * count


def test_converters_take_every_attribute_from_opset_11_on():
    missing = {
        (name, attribute)
        for name, converter in CONVERTERS.items()
        for opset in range(11, min(NEWEST_OPSET, onnx.defs.onnx_opset_version()) + 1)
        if onnx.defs.has(name, opset)
        for attribute in onnx.defs.get_schema(name, opset).attributes
        if attribute not in converter.parameters
    }
    assert missing == {("Constant", "value_string"), ("Constant", "value_strings")}


def test_a_newer_version_is_accepted_only_if_just_its_types_changed(monkeypatch):
    monkeypatch.setattr("loopwright.bridges.onnx.reading.NEWEST_OPSET", 12)
    assert lw.from_onnx(one_node("Tanh", [X], 13)).outputs["y0"].shape == X.shape
    with pytest.raises(lw.LoopwrightError, match=r"Squeeze \(version 13\)"):
        lw.from_onnx(one_node("Squeeze", [X], 13))


def test_the_highest_version_of_an_opset_counts():
    model = one_node("Softmax", [X], 13, axis=1)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx", 11))
    np.testing.assert_allclose(lw.from_onnx(model).evaluate([X])[0].sum(1), 1, 1e-5)


@pytest.mark.parametrize(
    ("operator", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomUniformLike", {"low": 1.0, "high": 7.0}, 4, 3**0.5),
        ("Bernoulli", {}, 0.2, 0.4),
        ("Dropout", {}, 0.2, 0.4),
    ],
)
def test_random_operators_draw_anew_in_each_run(operator, attributes, mean, deviation):
    x = np.full(100_000, 0.2, np.float32)
    for seed in ({}, {"seed": 5 if operator == "Dropout" else 0.5}):
        inputs = [x, np.float32(0.8), True] if operator == "Dropout" else [x]
        model = one_node(operator, inputs, 22, **attributes, **seed)
        run, again = (lw.from_onnx(model).compile().run for _ in range(2))
        first, second = draws = [run([x])[0] for _ in range(2)]
        assert first.dtype == x.dtype and not np.array_equal(first, second)
        assert np.array_equal(draws, [again([x])[0] for _ in range(2)]) == bool(seed)
        assert (first.mean(), first.std()) == pytest.approx((mean, deviation), rel=0.05)


def test_a_seeded_operator_draws_anew_in_each_iteration_and_each_shape():
    model = parsed("""
        g (double[n] x) => (double[3, n] y) <int64 count = {3}> {
            y = Loop (count, "") <body = b (int64 i, bool c) => (bool d, double[n] r) {
                d = Identity (c)
                r = RandomUniformLike <seed = 1.0> (x)
            }>
        }
    """)
    run = lw.from_onnx(model).compile().run
    assert len(np.unique(np.hstack([run([np.zeros(n)])[0] for n in (2, 2, 3)]))) == 21


def test_uniform_halves_stay_below_their_upper_end():
    x = np.zeros(100_000, np.float16)
    (y,) = lw.from_onnx(one_node("RandomUniformLike", [x], 22, seed=0.0)).evaluate([x])
    assert (y.min() >= 0, y.max()) == (True, 1 - 2**-11)


@pytest.mark.parametrize("rounding", get_args(Rounding))
@pytest.mark.parametrize("transformation", get_args(Transformation)[:5])
def test_nearest_resize_reads_the_pixels_of_onnx_runtime(rounding, transformation):
    x = np.arange(60, dtype=np.float32).reshape(1, 1, 1, 60)
    how = {"nearest_mode": rounding, "coordinate_transformation_mode": transformation}
    by_scale = [[floats(1, 1, 1, n / 10)] for n in range(1, 30)]
    for extents in by_scale + [[None, [1, 1, 1, n]] for n in range(1, 130, 3)]:
        model = one_node("Resize", [x, None, *extents], 19, **how)
        assert_as_onnx_runtime(lw.from_onnx(model).evaluate, model, {"x0": x})


@pytest.mark.parametrize("bounds", [[], [np.float32(0)], [None, np.float32(0)]])
def test_clip_has_the_last_finite_number_for_a_bound_that_is_left_out(bounds):
    model = one_node("Clip", [x := floats(-np.inf, np.inf, np.nan), *bounds], 13)
    assert_as_onnx_runtime(lw.from_onnx(model).compile().run, model, {"x0": x})


def test_a_loop_with_no_condition_input_obeys_its_body_as_in_onnx_runtime():
    model = parsed("""
        g (int64 count) => (int64[n] y) <int64 two = {2}> {
            y = Loop (count, "") <body = b (int64 i, bool c) => (bool d, int64 r) {
                d = Less (i, two)
                r = Identity (i)
            }>
        }
    """)
    assert_as_onnx_runtime(lw.from_onnx(model).evaluate, model, {"count": np.array(9)})


@pytest.mark.parametrize("extent", ["2", "n"])
def test_an_initializer_that_is_an_input_is_a_default(extent):
    model = parsed(f"""
        g (float[{extent}] x, float[2] w, float[k] b) => (float[2] y)
        <float[2] w = {{1, 2}}, float[1] b = {{5}}> {{
            negated = Neg (w)
            y = Sum (x, negated, b)
        }}
    """)
    graph, x = lw.from_onnx(model), floats(10, 20)
    runs = graph.evaluate, graph.compile().run
    for fed in ({}, {"w": x * 3}, {"b": x * 7}, {"b": x[:1], "w": x}, {}):
        for run in runs:
            assert_as_onnx_runtime(run, model, {"x": x, **fed})


def test_noise_is_neither_folded_nor_shared():
    model = parsed("""
        g () => (double[9] y) {
            a = RandomNormal <shape = [9], dtype = 11> ()
            b = RandomNormal <shape = [9], dtype = 11> ()
            y = Sub (a, b)
        }
    """)
    executable = lw.from_onnx(model).compile()
    (first,), (second,) = executable.run([]), executable.run([])
    assert first.all() and (first != second).all()
    with pytest.raises(lw.LoopwrightError, match=r"a step that runs in Python .*standard_normal"):
        executable.export_library("never.so")


def test_local_functions_are_inlined_with_their_attributes():
    model = parsed("""
        g (float[2, 3, 4] x) => (float[2, 3, 4] y) {
            a = own.twice <slope = 0.5> (x)
            y = own.twice (a)
        }
        <domain: "own", opset_import: ["": 17]>
        twice <slope: float = 0.25> (x) => (y) {
            a = LeakyRelu <alpha: float = @slope> (x)
            y = Add (a, a)
        }
    """)
    graph = lw.from_onnx(model)
    assert type(graph) is lw.graph.Graph
    np.testing.assert_allclose(graph.evaluate([X])[0], np.where(X < 0, X / 2, X * 4))


def test_the_backend_runs_models_and_nodes():
    model = one_node("Relu", [X], 14)
    assert Backend.is_compatible(model)
    assert not Backend.is_compatible(one_node("Multinomial", [X], 14))
    assert Backend.supports_device("CPU")
    np.testing.assert_array_equal(Backend.run_model(model, [X])["y0"], X.clip(0))
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    np.testing.assert_array_equal(Backend.run_node(node, [X, X[0]])[0], X - X[0])
    with pytest.raises(lw.LoopwrightError, match="Use one of: CPU"):
        Backend.prepare(model, "TPU")
