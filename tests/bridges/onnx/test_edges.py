"""Ties, infinities and NaN, where a rearranged formula gives another answer."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import loopwright as lw
from tests.bridges.onnx_support import assert_as_onnx_runtime, one_node, parsed, random, session

INF = np.inf


def image(*values):
    return np.float32(values).reshape(1, 1, 1, -1)


def compiled(model):
    return lw.from_onnx(model).compile().run


def test_a_convolution_between_quantizers_equals_onnx_runtime_exactly():
    model = parsed("""
        g (int8[1, 8, 16, 16] x) => (int8[1, 16, 16, 16] y)
        <float half = {0.5}, float step = {1.5}, int8 zero = {0}> {
            image = DequantizeLinear (x, half, zero)
            weights = DequantizeLinear (w, half, zero)
            sums = Conv (image, weights)
            y = QuantizeLinear (sums, step, zero)
        }
    """)
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 10, shape, np.int8) for shape in [(1, 8, 16, 16), (16, 8, 1, 1)])
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    assert (np.einsum("nchw,oc->nohw", x, w[..., 0, 0], dtype=int) % 6 == 3).sum() > 500  # ties
    (expected,) = session(model).run(None, {"x": x})
    np.testing.assert_array_equal(compiled(model)([x])[0], expected, strict=True)


@pytest.mark.parametrize("is_causal", [0, 1])
def test_a_mask_is_added_so_it_hides_no_nan_in_a_key(is_causal):
    """ONNX defines it so, and ONNX Runtime agrees. In PyTorch, a causal mask does hide it."""
    q, k, v = random(3, 1, 2, 4, 8)
    k[0, 0, -1, 0] = np.nan
    mask = [] if is_causal else [np.tri(4, dtype=bool)]
    model = one_node("Attention", [q, k, v, *mask], 24, is_causal=is_causal)
    (y,) = compiled(model)([q])
    assert np.isnan(y[0, 0]).all() and np.isfinite(y[0, 1]).all()
    for judge in session(model), ReferenceEvaluator(model):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(y, judge.run(None, {"x0": q})[0], atol=1e-5)


def test_the_keys_past_the_end_of_a_cache_may_be_nan():
    q, k, v = random(3, 1, 2, 4, 8)
    k[:, :, 3:] = np.nan
    padded = one_node("Attention", [q, k, v, None, None, None, [3]], 24)
    cut = one_node("Attention", [q, k[:, :, :3], v[:, :, :3]], 24)
    assert_as_onnx_runtime(compiled(padded), cut, {"x0": q})


@pytest.mark.parametrize(
    ("operator", "inputs", "opset", "attributes"),
    [
        ("Pow", [np.float32([-1, -1]), [2**24 + 1, 2**24]], 15, {}),
        ("Shrink", [np.int32([-3, -2, 2, 3])], 9, {"lambd": 2.5, "bias": 1.5}),
        ("Hardmax", [np.zeros((2, 0), np.float32)], 13, {}),
        ("QuantizeLinear", [np.float16([1000, 999]), np.float16(0.1), np.int16(0)], 21, {}),
        ("Resize", [image(1, 2, 4), None, np.float32([1, 1, 1, 1.2])], 19, {"mode": "linear"}),
        ("GridSample", [image(INF, 1), np.float32([[[[-3, 0], [1, 0]]]])], 20, {}),
    ],
)
def test_an_edge_agrees_with_onnx_runtime(operator, inputs, opset, attributes):
    model = one_node(operator, inputs, opset, **attributes)
    assert_as_onnx_runtime(compiled(model), model, {"x0": inputs[0]})


def test_a_region_outside_the_image_reads_no_pixel():
    model = one_node("RoiAlign", [x := image(INF, 1), np.float32([[-9, -9, -8, -8]]), [0]], 16)
    assert compiled(model)([x])[0].item() == 0


def test_an_infinity_spoils_its_row_of_log_softmax_as_in_pytorch():
    x = np.float32([[INF, 1], [-INF, -INF], [-INF, 1]])
    (y,) = compiled(one_node("LogSoftmax", [x], 13))([x])
    np.testing.assert_array_equal(y, torch.log_softmax(torch.from_numpy(x), -1))


@pytest.mark.parametrize(
    ("operator", "weights", "attributes"),
    [("LayerNormalization", 1, {}), ("BatchNormalization", 4, {"training_mode": 1})],
)
def test_the_mean_that_a_norm_gives_out_keeps_an_infinity(operator, weights, attributes):
    x = image(INF, 1, 2)
    model = one_node(operator, [x, *np.ones((weights, 1), np.float32)], 17, 3, **attributes)
    assert compiled(model)([x])[1].item() == INF


def test_mean_variance_normalization_does_not_cancel():
    x = image(10_000, 10_002)
    (y,) = compiled(one_node("MeanVarianceNormalization", [x], 13))([x])
    assert y.ravel().tolist() == [-1, 1]


@pytest.mark.filterwarnings("ignore:Since version 1.3.0, affine_grid")
def test_an_affine_grid_puts_a_lone_pixel_where_pytorch_does():
    theta, size = random(1, 2, 3), [1, 1, 1, 3]
    (y,) = compiled(one_node("AffineGrid", [theta, size], 20, align_corners=1))([theta])
    expected = torch.nn.functional.affine_grid(torch.from_numpy(theta), size, align_corners=True)
    np.testing.assert_allclose(y, expected, atol=1e-6)


@pytest.mark.parametrize("x", [[0, 0, 0], [1, 1, 0]])
def test_log_softmax_has_its_curvature_where_logits_tie(x):
    f, x = lw.numpy.wrap(lw.from_onnx(one_node("LogSoftmax", [np.float32(x)], 13))), np.float32(x)
    chances = np.exp(x) / np.exp(x).sum()
    got = lw.grad(lambda x: lw.grad(lambda x: f(x)[0])(x)[0])(x)
    np.testing.assert_allclose(got, chances[0] * (chances - [1, 0, 0]), 1e-5)


@pytest.mark.parametrize("operator", ["Elu", "Selu", "Celu"])
def test_an_exponential_unit_has_its_slope_where_the_exponential_overflows(operator):
    x = np.float32([1, 100, 1e30])
    graph = lw.from_onnx(one_node(operator, [x], 13))
    (slopes,) = graph.vjp().compile().run([x, np.ones_like(x)])
    assert slopes[0] == slopes[1] == slopes[2] >= 1


def test_a_logarithm_of_a_sum_of_exponentials_is_computed_as_it_is_written():
    model = parsed("""
        g (float[3, 2] x) => (float[3, 1] y) <int64[1] axes = {1}> {
            powers = Exp (x)
            total = ReduceSum (powers, axes)
            y = Log (total)
        }
    """)
    assert_as_onnx_runtime(
        compiled(model), model, {"x": np.float32([[100, 0], [-200] * 2, [1, 2]])}
    )


def test_a_range_of_floats_is_as_long_as_in_onnx_runtime():
    model = parsed("g (float a, float b, float step) => (float[?] y) { y = Range(a, b, step) }")
    for values in ((0, 0.3, 0.1), (0, 0.6, 0.2), (0, 1, 0.1)):
        feed = dict(zip(("a", "b", "step"), map(np.array, np.float32(values)), strict=True))
        assert_as_onnx_runtime(lw.from_onnx(model).evaluate, model, feed)
