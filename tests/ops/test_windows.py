"""Convolution and pooling, against loops over their definitions."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from tests.ops.support import check, refused, stages, tensor
from tests.support import automatically, integers, plainly


def conv_by_loops(x, w, b, stride, padding, dilation, groups):
    x = np.pad(x, [(0, 0), (0, 0), *padding])
    spatial = (np.array(x.shape[2:]) - (np.array(w.shape[2:]) - 1) * dilation - 1) // stride + 1
    y = np.zeros((len(x), len(w), *spatial), x.dtype)
    for o, c, *tap in np.ndindex(w.shape):
        channel = o // (len(w) // groups) * w.shape[1] + c
        for place in np.ndindex(*spatial):
            source = np.multiply(place, stride) + np.multiply(tap, dilation)
            y[:, o, *place] += x[:, channel, *source] * w[o, c, *tap]
    return y + b.reshape(-1, *[1] * len(spatial))


def transposed_by_loops(x, w, b, stride, padding, extra, dilation, groups):
    sizes, kernel = np.array(x.shape[2:]), np.array(w.shape[2:])
    spatial = (sizes - 1) * stride + (kernel - 1) * dilation + 1 + extra
    y = np.zeros((len(x), len(b), *spatial), x.dtype)
    for c, o, *tap in np.ndindex(w.shape):
        channel = c // (len(w) // groups) * w.shape[1] + o
        for place in np.ndindex(*sizes):
            target = np.multiply(place, stride) + np.multiply(tap, dilation)
            y[:, channel, *target] += x[:, c, *place] * w[c, o, *tap]
    kept = [slice(before, n - after) for n, (before, after) in zip(spatial, padding, strict=True)]
    return y[:, :, *kept] + b.reshape(-1, *[1] * len(spatial))


def pool_by_loops(x, spatial, kernel, stride, padding, dilation, combine):
    """`combine` gets a window's elements, and how many of its taps are in the padded tensor."""
    y, sizes = np.zeros((*x.shape[:2], *spatial), x.dtype), np.array(x.shape[2:])
    for place in np.ndindex(*spatial):
        start = np.multiply(place, stride) - padding
        taps = [start + np.multiply(tap, dilation) for tap in np.ndindex(*[kernel] * len(sizes))]
        values = [x[:, :, *i] for i in taps if np.all((i >= 0) & (i < sizes))]
        y[:, :, *place] = combine(np.array(values), sum(np.all(i < sizes + padding) for i in taps))
    return y


def symbolic(x):
    """The shape of `x`, with all but its channels left open."""
    return (te.var("n"), x.shape[1], *(te.var(f"size{d}") for d in range(x.ndim - 2)))


@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding", "pairs", "dilation", "groups"),
    [
        ((2, 3, 9), (4, 3, 3), 2, 1, [(1, 1)], 1, 1),
        ((1, 2, 6, 7), (3, 2, 3, 2), (2, 1), (1, (0, 2)), [(1, 1), (0, 2)], (1, 2), 1),
        ((1, 3, 5, 6), (3, 1, 3, 3), 2, "same", [(1, 1), (0, 1)], 1, 3),
        ((2, 2, 7), (6, 1, 4), 1, "same", [(1, 2)], 1, 2),
        ((1, 4, 3, 4, 3), (4, 2, 2, 2, 2), 1, "valid", [(0, 0)] * 3, 1, 2),
        ((1, 4, 5), (2, 2, 2), 1, 0, [(0, 0)], 3, 2),
    ],
)
def test_conv(shape, kernel, stride, padding, pairs, dilation, groups):
    x, w, b = arrays = [integers(*shape), integers(*kernel), integers(kernel[0])]
    expected = conv_by_loops(*arrays, stride, pairs, dilation, groups)

    def conv(*tensors):
        return getattr(ops, f"conv{x.ndim - 2}d")(*tensors, stride, padding, dilation, groups)

    check(conv, arrays, expected, automatically)
    check(conv, arrays, expected, plainly, [symbolic(x), w.shape, b.shape])


def test_the_stages_of_conv_are_affine():
    X = tensor(1, 4, 8, 8)
    plain = stages(ops.conv(X, tensor(6, 4, 3, 3)))
    depthwise = stages(ops.conv(X, tensor(4, 1, 3, 3), padding=1, groups=4))
    grouped = stages(ops.conv(X, tensor(6, 2, 3, 3), groups=2))
    assert [*plain, *depthwise, *grouped] == ["conv", "conv.pad", "conv", "conv.groups", "conv"]
    assert len(depthwise["conv"].reduce_axis) == 2
    for op in (plain["conv"], depthwise["conv"], grouped["conv.groups"]):
        assert "//" not in str(op.body) and "%" not in str(op.body)


@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding", "extra", "dilation", "groups"),
    [
        ((2, 3, 5), (3, 2, 3), 1, [(0, 0)], 0, 1, 1),
        ((1, 2, 3, 4), (2, 3, 4, 3), 2, [(1, 1), (0, 2)], (0, 1), 1, 1),
        ((1, 4, 4), (4, 3, 5), 3, [(2, 0)], 2, 2, 2),
        ((1, 2, 4), (2, 1, 3), 4, [(1, 0)], 3, 6, 2),
        ((1, 2, 2, 3, 2), (2, 1, 1, 2, 2), (3, 2, 1), [(0, 0)] * 3, 0, (1, 2, 2), 1),
    ],
)
def test_conv_transpose(shape, kernel, stride, padding, extra, dilation, groups):
    x, w, b = arrays = [integers(*shape), integers(*kernel), integers(kernel[1] * groups)]
    options = (stride, padding, extra, dilation, groups)
    expected = transposed_by_loops(*arrays, *options)
    for run, declared in ((automatically, x.shape), (plainly, symbolic(x))):
        shapes = [declared, w.shape, b.shape]
        check(lambda *x: ops.conv_transpose(*x, *options), arrays, expected, run, shapes)


@pytest.mark.parametrize("operand", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 2, 1), (3, 1, 1), (2, 3, 2)])
def test_conv_transpose_multiplies_an_infinity_by_no_zero(operand, taps, stride, dilation):
    x, w = arrays = np.ones((1, 2, 5), "f4"), np.ones((2, 3, taps), "f4")
    arrays[operand][0, 0, 1] = np.inf
    wanted = np.zeros((1, 3, 4 * stride + (taps - 1) * dilation + 1), "f4")
    for i, k in np.ndindex(5, taps):
        wanted[0, :, i * stride + k * dilation] += (x[0, :, i, None] * w[:, :, k]).sum(0)
    X, W = tensor(*x.shape), tensor(*w.shape)
    Y = ops.conv_transpose(X, W, stride=stride, dilation=dilation)
    np.testing.assert_array_equal(lw.compile([X, W, Y])(x, w), wanted)


POOLS = [
    ((2, 2, 7), (3,), 2, 2, 0, False),
    ((1, 2, 6, 5), (4, 3), 3, 2, 1, True),
    ((1, 1, 5), (3,), 2, 2, 1, True),  # a fourth window would start in the padding
    ((1, 1, 3, 4, 3), (4, 5, 4), 2, 1, 1, False),
]


@pytest.mark.parametrize(("shape", "spatial", "kernel", "stride", "padding", "ceil"), POOLS)
def test_pooling(shape, spatial, kernel, stride, padding, ceil):
    x, window = integers(*shape) - 5, (kernel, stride, padding)

    def expected(combine):
        return pool_by_loops(x, spatial, *window, 1, combine)

    greatest = expected(lambda values, _: values.max(0))
    check(lambda x: ops.max_pool(x, *window, ceil_mode=ceil), [x], greatest, automatically)
    with_padding = expected(lambda values, count: values.sum(0) / count)
    check(lambda x: ops.avg_pool(x, *window, ceil), [x], with_padding, shapes=[symbolic(x)])
    without = expected(lambda values, _: values.mean(0))
    check(lambda x: ops.avg_pool(x, *window, ceil, count_include_pad=False), [x], without)


def test_dilated_max_pool_of_integers():
    x = integers(1, 2, 9, dtype="int8") - 5
    expected = pool_by_loops(x, (3,), 3, 3, 1, 2, lambda values, _: values.max(0))
    check(lambda x: ops.max_pool(x, 3, padding=1, dilation=2), [x], expected)


def test_global_avg_pool():
    x = integers(2, 3, 4, 5)
    check(ops.global_avg_pool, [x], x.mean((2, 3), keepdims=True), shapes=[symbolic(x)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ops.conv2d(x, w), r"conv2d: .* \(batch, channels, height, width\)"),
        (lambda x, w: ops.conv(x, w, groups=2), "conv: .* channels .* 4 is not 8"),
        (lambda x, w: ops.conv(x, w, groups=3), "conv: .* does not divide into 3 groups"),
        (lambda x, w: ops.conv(x, w, tensor(3)), r"conv: .* shape \(4,\) to be the bias"),
        (lambda x, w: ops.conv1d(x, w, stride=0), "conv1d: stride must be at least 1"),
        (lambda x, w: ops.conv(x, w, padding=(1, 2)), "conv: padding needs one value"),
        (lambda x, w: ops.conv(x, w, padding="full"), "conv: padding must be"),
        (lambda x, w: ops.conv(x, w, dilation=3), "conv: the window spans 7 .* only 5"),
        (lambda x, w: ops.conv_transpose(x, w, output_padding=-1), "conv_transpose: output_pad"),
        (lambda x, w: ops.conv(x, w, padding=-1), "conv: padding must be at least 0"),
        (lambda x, w: ops.max_pool(tensor(4, 4), 2), "max_pool: .* at least one spatial"),
    ],
)
def test_bad_input(call, message):
    with refused(f"^ops.{message}"):
        call(tensor(1, 4, 5), tensor(4, 4, 3))
