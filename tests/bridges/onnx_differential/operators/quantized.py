"""Quantization. Results are integers, so they must be equal."""

import math

import numpy as np

from tests.bridges.onnx_differential import values
from tests.bridges.onnx_differential.drawing import code, recipe
from tests.bridges.onnx_differential.operators.layers import depth
from tests.bridges.onnx_differential.operators.shapes import resized
from tests.bridges.onnx_differential.operators.windows import convolution
from tests.bridges.onnx_differential.tolerances import EQUAL
from tests.bridges.onnx_differential.values import whole_range

scales = values.one_of(0.5, 1.5, 0.25, 0.1, 0.007, 3)
# Products with these are exact. With others, how the scales are grouped decides a tie.
binary_scales = values.one_of(1, 0.5, 0.125, 1 / 64)


def granularity(d, shape):
    """The shape of a scale: for the whole tensor, for an axis, or for blocks along one."""
    if d.opset < 13 or d.chance(0.3):
        return (), {}
    axis, block = d.axis(len(shape)), d.maybe(d.int(1, 4)) if d.has("block_size") else None
    own = resized(shape, axis, math.ceil(shape[axis] / block)) if block else (shape[axis],)
    return own, {"axis": axis, "block_size": block}


@recipe("QuantizeLinear")
def quantize(d):
    own, how = granularity(d, shape := d.shape(1))
    small = d.pick("int8", "uint8", *["int16", "uint16"] * (d.opset >= 21))
    zero = d.maybe(d.tensor(own, whole_range, small))
    x = d.tensor(shape, values.ordered)  # NaN has no integer
    d.node(
        x,
        d.tensor(own, scales),
        zero,
        **how,
        output_dtype=d.maybe(code(small)) if d.opset >= 21 else None,
    )


@recipe("DequantizeLinear", EQUAL)
def dequantize(d):
    own, how = granularity(d, shape := d.shape(1))
    zero = None if d.dtype == np.int32 else d.maybe(d.tensor(own, whole_range))
    d.node(d.tensor(shape, whole_range), d.tensor(own, scales, d.type_of(1)), zero, **how)


@recipe("DynamicQuantizeLinear")
def dynamic_quantize(d):
    d.node(d.tensor(d.shape(least=1), values.ordinary), outputs=3)


def quantized(d, shape, own=(), dtype=None):
    """A tensor of bytes, its scale and its zero point."""
    dtype = dtype or d.pick("uint8", "int8")
    scale = d.tensor(own, binary_scales, "float32")
    return d.tensor(shape, whole_range, dtype), scale, d.tensor(own, whole_range, dtype)


def rescaled(d, like):
    return d.tensor((), values.one_of(1, 8, 64), "float32"), d.tensor((), whole_range, like.dtype)


@recipe("MatMulInteger QLinearMatMul")
def matmul(d):
    """With nothing to add up, ONNX Runtime leaves its output unwritten."""
    batch, k, n = d.shape(0, 1, least=1), max(depth(d), 1), d.extent(1)
    a = quantized(d, (*batch, d.extent(), k))
    b = quantized(d, (*d.pick((), batch), k, n))
    b = quantized(d, (k, n), (n,)) if d.chance(0.3) else b
    if d.operator == "MatMulInteger":
        return d.node(a[0], b[0], d.maybe(a[2]), d.maybe(b[2]))
    d.node(*a, *b, *rescaled(d, a[0]))


@recipe("ConvInteger QLinearConv")
def conv(d):
    image, weights, channels, how = convolution(d)
    x, w = quantized(d, image), quantized(d, weights)
    if d.operator == "ConvInteger":
        return d.node(x[0], w[0], d.maybe(x[2]), d.maybe(w[2]), **how)
    w = w[0], w[1]._replace(shape=d.pick((), (channels,))), w[2]
    bias = d.maybe(d.tensor([channels], values.between(-999, 999), "int32"))
    d.node(*x, *w, *rescaled(d, x[0]), bias, **how)


@recipe("DequantizeLinear+Conv+QuantizeLinear")
def conv_between_quantizers(d):
    """The sums are exact, so only the division by the last scale rounds."""
    inputs, channels, taps = d.extent(1), d.extent(1), d.pick(1, 1, 3)
    shapes = (1, inputs, *d.ints(2, 3, 8)), (channels, inputs, taps, taps)
    x, w = (d.tensor(shape, values.between(-9, 9), "int8") for shape in shapes)
    (image,), (weights,) = (d.node(each, d.tensor((), binary_scales, "float32")) for each in (x, w))
    (y,) = d.node(image, weights, operator="Conv")
    d.node(y, d.tensor((), scales, "float32"), np.int8(0), operator="QuantizeLinear")


@recipe("Pack Unpack")
def pack(d):
    axis, word = d.axis(len(shape := d.shape(1, 3))), np.dtype(d.pick("uint8", "uint32"))
    bits = d.int(1, 8)
    if d.operator == "Pack":
        codes = d.tensor(shape, values.between(0, 2**bits - 1))
        return d.node(codes, bits=bits, axis=axis, output_type=code(word))
    words = resized(shape, axis, math.ceil(shape[axis] * bits / (8 * word.itemsize)))
    d.node(d.tensor(words, whole_range, word), shape[axis], bits=bits, axis=axis)
