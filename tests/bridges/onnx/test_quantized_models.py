"""Quantized models: they compute in integers, keep their weights narrow, and share kernels."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import loopwright as lw
from loopwright.graph.compile.planning import ExecutionPlan
from loopwright.graph.ir.node import compact
from loopwright.target import Target
from tests.bridges.onnx_support import session
from tests.graph.support import assert_close

RNG = np.random.default_rng(0)


def real(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def whole(*shape, dtype="int8", low=None, high=None):
    limits = ml_dtypes.iinfo(dtype)
    ends = limits.min if low is None else low, limits.max + 1 if high is None else high
    return RNG.integers(*ends, shape).astype(dtype)


def scales(*shape):
    return np.asarray(RNG.uniform(0.01, 0.03, shape), np.float32)


def model_of(body, inputs="float[n, 64] x", outputs="y", **weights):
    head = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{head} f ({inputs}) => ({outputs}) {{ {body} }}")
    arrays = (numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    model.graph.initializer.extend(arrays)
    return model


def plan_of(model):
    return ExecutionPlan.of(lw.from_onnx(model), Target("llvm"))


def product_types(model):
    nodes = (x for task in plan_of(model).tasks() for x in task.group.nodes)
    return {x.dtype.name for x in nodes if x.primitive.name == "product"}


def constant_bytes(model):
    inputs = {x for task in plan_of(model).tasks() for x in task.group.inputs}
    arrays = (x.params["array"] for x in inputs if x.primitive.name == "constant")
    return sum(compact(x).nbytes for x in arrays)


def assert_runs_as_onnx_runtime(model, *feeds, tolerance=1e-4, compiles=True):
    graph = lw.from_onnx(model)
    runs = [graph.evaluate, *([graph.compile().run] if compiles else [])]
    for feed in feeds:
        for run in runs:
            for got, wanted in zip(run(feed), session(model).run(None, feed), strict=True):
                assert_close(got, wanted, tolerance)


ROUNDED = "q = QuantizeLinear(x, s, z)\na = DequantizeLinear(q, s, z)\n"
UNSIGNED, SIGNED = ({"s": scales(), "z": x} for x in (np.uint8(131), np.int8(-9)))
IN_INTEGERS = {
    "per-column": model_of(
        ROUNDED + "b = DequantizeLinear<axis = 1>(w, t)\ny = MatMul(a, b)",
        **UNSIGNED,
        w=whole(64, 80),
        t=scales(80),
    ),
    "zero points in the weights": model_of(
        ROUNDED + "b = DequantizeLinear<axis = 0>(w, t, u)\ny = Gemm<transB = 1>(a, b, c)",
        "float[5, 64] x",
        **SIGNED,
        w=whole(80, 64, dtype="uint8"),
        t=scales(80),
        u=whole(80, dtype="uint8"),
        c=real(80),
    ),
    "convolution": model_of(
        ROUNDED + "b = DequantizeLinear<axis = 0>(w, t)\n"
        "y = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(a, b, c)",
        "float[2, 21, 7, 9] x",
        **SIGNED,
        w=whole(24, 21, 3, 3),
        t=scales(24),
        c=real(24),
    ),
    "depthwise": model_of(
        ROUNDED + "b = DequantizeLinear(w, t)\ny = Conv<group = 12, pads = [1, 1, 1, 1]>(a, b)",
        "float[1, 12, 7, 9] x",
        **UNSIGNED,
        w=whole(12, 1, 3, 3),
        t=scales(),
    ),
    "two activations": model_of(
        ROUNDED + "b = Transpose(a)\ny = MatMul(a, b)", "float[9, 64] x", **UNSIGNED
    ),
}


def feed_of(model, rows=3):
    dims = model.graph.input[0].type.tensor_type.shape.dim
    return {"x": real(*(x.dim_value or rows for x in dims))}


@pytest.mark.parametrize("name", IN_INTEGERS)
def test_a_product_of_dequantized_values_is_one_of_integers(name):
    model = IN_INTEGERS[name]
    assert product_types(model) == {"int32"}
    assert_runs_as_onnx_runtime(model, feed_of(model))


def test_a_scale_that_varies_along_the_depth_keeps_the_product_in_floats():
    body = ROUNDED + "b = DequantizeLinear<axis = 0>(w, t)\ny = MatMul(a, b)"
    model = model_of(body, **UNSIGNED, w=whole(64, 80), t=scales(64))
    assert product_types(model) == {"float32"}
    assert_runs_as_onnx_runtime(model, feed_of(model), compiles=False)


def test_a_sum_that_int32_could_not_hold_is_taken_in_floats():
    depth, body = 40_000, ROUNDED + "b = DequantizeLinear(w, s, z)\ny = MatMul(a, b)"
    weights = {"s": np.float32(1), "z": np.uint8(0), "w": np.full((depth, 2), 255, np.uint8)}
    model = model_of(body, f"float[1, {depth}] x", **weights)
    (y,) = lw.from_onnx(model).compile().run([np.full((1, depth), 255, np.float32)])
    np.testing.assert_allclose(y, 255.0**2 * depth, rtol=1e-4)


def test_layers_share_kernels_and_pass_bytes_whatever_their_scales_and_zero_points():
    layer = (
        "a{0} = DequantizeLinear(q{0}, s{0}, z{0})\nb{0} = DequantizeLinear(w{0}, t{0})\n"
        "m{0} = MatMul(a{0}, b{0})\nq{1} = QuantizeLinear(m{0}, s{1}, z{1})\n"
    )
    weights = {}
    for n in range(5):
        own = {"s": scales() * 30**n, "t": scales(), "z": np.uint8(120 + n), "w": whole(64, 64)}
        weights |= {f"{name}{n}": np.asarray(x) for name, x in own.items()}
    body = "".join(layer.format(n, n + 1) for n in range(4))
    model = model_of(body, "uint8[6, 64] q0", "q4", **weights)
    assert {x.result_types[0].dtype.name for x in plan_of(model).tasks()} == {"uint8"}
    executable, feed = lw.from_onnx(model).compile(), {"q0": whole(6, 64, dtype="uint8")}
    assert re.search(r"4 kernels, 1 distinct", repr(executable))
    np.testing.assert_array_equal(executable.run(feed), lw.from_onnx(model).evaluate(feed))
    np.testing.assert_allclose(executable.run(feed), session(model).run(None, feed), atol=1)


def test_layers_with_7_and_8_bits_do_not_share_the_instruction_that_saturates():
    body = "y = MatMulInteger(x, small)\nz = MatMulInteger(x, large)"
    small, large = np.full((64, 80), 64, np.int8), np.full((64, 80), 65, np.int8)
    model = model_of(body, "uint8[4, 64] x", "y, z", small=small, large=large)
    y, z = lw.from_onnx(model).compile().run([np.full((4, 64), 255, np.uint8)])
    assert (set(y.flat), set(z.flat)) == ({255 * 64 * 64}, {255 * 65 * 64})


def n_bits(depth=64, block=32, bits=4, zeros=None, dtype="float32", bias=None, **attributes):
    columns, blocks = 80, -(-depth // block)
    packed_zeros = whole(columns, -(-blocks * bits // 8), dtype="uint8")
    weights = {
        "w": whole(columns, blocks, block * bits // 8, dtype="uint8"),
        "t": scales(columns, blocks).astype(dtype),
        "u": {"packed": packed_zeros, "float": real(columns, blocks) + 7}.get(zeros),
        "g": None,
        "c": bias,
    }
    inputs = ["x", *(name * (x is not None) for name, x in weights.items())]
    attributes |= {"K": depth, "N": columns, "block_size": block, "bits": bits}
    given = {name: x for name, x in weights.items() if x is not None}
    element = {"float32": "float"}.get(dtype, dtype)
    model = model_of("y = Identity(x)", f"{element}[n, {depth}] x", **given)
    node = helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **attributes)
    model.graph.node[0].CopyFrom(node)
    return model


@pytest.mark.parametrize(
    ("options", "compiles"),
    [
        ({}, True),
        ({"depth": 200, "block": 64, "zeros": "packed", "bias": real(80)}, True),
        ({"block": 16, "zeros": "float"}, False),
        ({"bits": 8, "zeros": "packed"}, False),
        ({"bits": 2}, False),
    ],
)
def test_matmul_n_bits(options, compiles):
    model = n_bits(**options)
    assert_runs_as_onnx_runtime(model, feed_of(model, 1), feed_of(model, 9), compiles=compiles)


@pytest.mark.parametrize("options", [{}, {"depth": 200, "block": 64, "zeros": "packed"}])
def test_accuracy_level_4_is_as_close_to_the_float_product_as_in_onnx_runtime(options):
    model = n_bits(accuracy_level=4, **options)
    (exact := onnx.ModelProto()).CopyFrom(model)
    next(x for x in exact.graph.node[0].attribute if x.name == "accuracy_level").i = 0
    executable = lw.from_onnx(model).compile()
    for rows in (1, 9):
        (feed := feed_of(model, rows))["x"][0, :32] = 0  # a block with no scale
        (ours,), (theirs,), (wanted,) = (
            executable.run(feed),
            *(session(x).run(None, feed) for x in (model, exact)),
        )
        assert 0 < np.linalg.norm(ours - wanted) < 1.3 * np.linalg.norm(theirs - wanted)
        assert_close(ours, lw.from_onnx(model).evaluate(feed)[0])
    feed["x"][3, 5] = np.nan
    assert np.isnan(executable.run(feed)[0]).all(1).tolist() == [n == 3 for n in range(9)]


def dequantized(w, t, u=None, attributes="axis = 0"):
    operands, given = ("w, t", {}) if u is None else ("w, t, u", {"u": u})
    body = f"b = DequantizeLinear<{attributes}>({operands})\ny = MatMul(x, b)"
    return model_of(body, "float[n, 128] x", w=w, t=t, **given)


INT4, UINT4, BLOCKS = ml_dtypes.int4, ml_dtypes.uint4, "axis = 0, block_size = 32"
SIZE = 128, 96
NARROW = {  # each with its bytes for one weight
    "int8": (dequantized(whole(*SIZE), scales(96), attributes="axis = 1"), 1),
    "int8 blocks": (dequantized(whole(*SIZE), scales(4, 96), whole(4, 96), BLOCKS), 1.25),
    "int4 blocks": (dequantized(whole(*SIZE, dtype=INT4), scales(4, 96), None, BLOCKS), 0.625),
    "uint4 by column": (
        dequantized(whole(*SIZE, dtype=UINT4), scales(96), whole(96, dtype=UINT4), "axis = 1"),
        0.55,
    ),
    "MatMulNBits": (n_bits(128), 0.625 * 80 / 96),
    "cast from float16": (
        model_of(
            "b = Cast<to = 1>(w)\nc = Transpose(b)\ny = MatMul(x, c)",
            "float[n, 128] x",
            w=real(96, 128).astype("f2"),
        ),
        2,
    ),
}


@pytest.mark.parametrize("name", NARROW)
def test_weights_stay_narrow(name):
    model, each = NARROW[name]
    assert constant_bytes(model) <= 1.1 * each * np.prod(SIZE)
    assert_runs_as_onnx_runtime(model, feed_of(model), compiles="int4" in name or "16" in name)


def test_weights_stay_narrow_in_a_branch():
    arm = "g () => (float[n, 96] r) {{ p = MatMul(x, b)\nr = {0}(p) }}"
    arms = f"then_branch = {arm.format('Relu')}, else_branch = {arm.format('Neg')}"
    body = f"b = DequantizeLinear(w, t)\ny = If<{arms}>(c)"
    model = model_of(body, "float[n, 128] x, bool c", w=whole(*SIZE), t=scales())
    assert constant_bytes(model) < 2.1 * np.prod(SIZE)
    assert_runs_as_onnx_runtime(model, {**feed_of(model), "c": np.array(True)}, compiles=False)


def test_other_work_on_dequantized_weights_is_done_once():
    model = model_of(
        "b = DequantizeLinear(w, t)\nc = Tanh(b)\ny = MatMul(x, c)", w=whole(64, 96), t=scales()
    )
    assert [[x.primitive.name for x in task.group.nodes] for task in plan_of(model).tasks()] == [
        ["product"]
    ]


@pytest.mark.parametrize(
    ("data", "t", "u", "attributes"),
    [
        (whole(9, 32, dtype="uint8"), scales(9, 2), None, "bits = 4"),
        (whole(9, 64, dtype="uint8"), scales(9, 2), whole(9, 2, dtype="uint8"), "bits = 8"),
        (whole(9, 48, dtype="uint8"), scales(9, 3), whole(9, 2, dtype="uint8"), "bits = 4"),
        (whole(9, 70, dtype=INT4), scales(9, 3), whole(9, 3, dtype=INT4), "quantize_axis = 1"),
        (whole(64, 9, dtype=UINT4), scales(2, 9), None, "quantize_axis = 0, gather_axis = 1"),
    ],
)
def test_gather_block_quantized(data, t, u, attributes):
    operands, given = ("w, x, t", {}) if u is None else ("w, x, t, u", {"u": u})
    body = f"y = com.microsoft.GatherBlockQuantized<block_size = 32, {attributes}>({operands})"
    model = model_of(body, "int64[2, n] x", w=data, t=t, **given)
    feed = {"x": np.array([[0, 8, -1], [3, 3, -9]])}
    assert_runs_as_onnx_runtime(model, feed, compiles=u is None)
    assert not lw.from_onnx(model).evaluate([np.array([[9], [-10]])])[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"K": 96}, "K is 96"),
        ({"N": 3}, "B must hold 96 bytes"),
        ({"block_size": 24}, "power of 2"),
    ],
)
def test_matmul_n_bits_refuses_attributes_that_do_not_fit(change, message):
    model = n_bits()
    for attribute in model.graph.node[0].attribute:
        attribute.i = change.get(attribute.name, attribute.i)
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.from_onnx(model).evaluate(feed_of(model))
