"""Convolution, pooling, resizing and sampling."""

import numpy as np

from tests.bridges.onnx_differential import values
from tests.bridges.onnx_differential.drawing import recipe
from tests.bridges.onnx_differential.tolerances import EQUAL, SUM
from tests.bridges.onnx_differential.values import ordinary, summable


def geometry(d, rank=None):
    """The spatial shape of an input, and attributes by which a window fits into it."""
    rank = rank or d.pick(1, 2, 2, 3)
    kernel, strides = d.ints(rank, 1, 3), d.maybe(d.ints(rank, 1, 3))
    auto_pad = (
        d.pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER") if d.has("auto_pad") else None
    )
    dilations = d.maybe(d.ints(rank, 1, 2)) if d.has("dilations") else None
    pads = None if auto_pad else d.maybe([d.int(0, k - 1) for k in kernel * 2])
    spans = [(k - 1) * gap + 1 for k, gap in zip(kernel, dilations or [1] * rank, strict=True)]
    sizes = [span + d.int(0, 12 // rank) for span in spans]
    return sizes, {
        "kernel_shape": kernel,
        "strides": strides,
        "pads": pads,
        "dilations": dilations,
        "auto_pad": auto_pad,
    }


def convolution(d):
    """The shapes of the image and of the weights, the channels out, and the attributes."""
    (sizes, how), groups = geometry(d), d.pick(1, 1, 2, 3)
    depth, width = (d.pick(1, 1, 2, 3, 8, 17 if groups == 1 else 1) for _ in range(2))
    channels = (groups * depth, width) if d.operator == "ConvTranspose" else (groups * width, depth)
    image, weights = (
        (d.pick(0, *[1, 2] * 9), groups * depth, *sizes),
        (*channels, *how["kernel_shape"]),
    )
    return (
        image,
        weights,
        groups * width,
        how | {"group": groups, "kernel_shape": d.maybe(weights[2:])},
    )


def border_safe(how):
    """Infinite weights only with no padding: ONNX does not say whether its zeros are multiplied."""
    return ordinary if any(how["pads"] or ()) or "SAME" in (how["auto_pad"] or "") else summable


@recipe("Conv", SUM)
def conv(d):
    image, weights, channels, how = convolution(d)
    bias = d.maybe(d.tensor([channels], summable))
    return d.node(
        d.tensor(image, summable), d.tensor(weights, border_safe(how)), bias, **how
    ), channels


@recipe("Conv+BatchNormalization+Relu", SUM)
def conv_block(d):
    (y,), channels = conv(d)
    each, variance = (
        d.tensor([channels], kind) for kind in (values.between(0.5, 2), values.between(1, 3))
    )
    d.node(*d.node(y, each, each, each, variance, operator="BatchNormalization"), operator="Relu")


@recipe("ConvTranspose", SUM)
def conv_transpose(d):
    image, weights, channels, how = convolution(d)
    strides = how["strides"] or [1] * (len(image) - 2)
    how["output_padding"] = d.maybe([d.int(0, n - 1) for n in strides])
    if not how["pads"] and d.chance(0.3):
        how["output_shape"] = [
            max((n - 1) * s + d.int(-1, k), 1)
            for n, s, k in zip(image[2:], strides, weights[2:], strict=True)
        ]
    bias = d.maybe(d.tensor([channels], summable))
    d.node(d.tensor(image, summable), d.tensor(weights, summable), bias, **how)


@recipe("CausalConvWithState", SUM)
def causal_conv(d):
    batch, channels, length, taps = d.ints(4, 1, 4)
    shapes = (
        (batch, channels, length),
        (channels, 1, taps),
        (channels,),
        (batch, channels, taps - 1),
    )
    x, w, bias, past = (d.tensor(shape, ordinary) for shape in shapes)
    d.node(x, w, d.maybe(bias), d.maybe(past), activation=d.maybe("silu"), outputs=2)


@recipe("AveragePool LpPool", SUM)
@recipe("MaxPool", EQUAL)
def pool(d):
    (sizes, how), is_max = geometry(d), d.operator == "MaxPool"
    d.node(
        d.tensor((d.int(1, 2), d.extent(1), *sizes), values.ordered if is_max else summable),
        **how,
        ceil_mode=d.flag(),
        count_include_pad=d.flag(),
        storage_order=d.flag(),
        p=d.maybe(d.int(1, 3)),
        outputs=d.int(1, len(d.schema.outputs)),
    )


@recipe("GlobalAveragePool GlobalLpPool", SUM)
@recipe("GlobalMaxPool", EQUAL)
def global_pool(d):
    kind = values.ordered if d.operator == "GlobalMaxPool" else summable
    d.node(d.tensor(d.shape(3, 5, least=1), kind), p=d.maybe(d.int(1, 3)))


@recipe("MaxPool+MaxUnpool", EQUAL)
def unpool(d):
    d.opset, kernel = max(d.opset, 9), d.ints(d.int(1, 3), 1, 3)
    shape = (*d.ints(2, 1, 3), *(k * d.int(1, 3) for k in kernel))
    how = {"kernel_shape": kernel, "strides": kernel}
    peaks = d.node(d.tensor(shape, ordinary), **how, outputs=2)
    d.node(*peaks, d.maybe(shape), **how, operator="MaxUnpool")


@recipe("Col2Im", SUM)
def col_to_im(d):
    sizes, how = geometry(d)
    kernel, rank = np.array(how["kernel_shape"]), len(sizes)
    padded = sizes + np.reshape(how["pads"] or [0] * 2 * rank, (2, rank)).sum(0)
    blocks = (padded - (kernel - 1) * (how["dilations"] or 1) - 1) // (how["strides"] or 1) + 1
    x = d.tensor((d.int(1, 2), d.int(1, 2) * int(kernel.prod()), int(blocks.prod())), summable)
    d.node(x, sizes, kernel, **how)


def scale(d, least):
    return d.pick(
        1, 2, 3, max(d.int(1, 30) / 10, least), max(1 / d.int(1, 7), least), d.rng.uniform(least, 3)
    )


@recipe("Resize Upsample", SUM)
def resize(d):
    """A filter gets finite values, since a tap of weight 0 may be read or not."""
    is_old = d.opset < 11
    mode = d.pick("nearest", "nearest", "linear", "linear" if is_old else "cubic")
    rank = d.int(1, 3) if mode == "nearest" else 2
    shape = (*d.ints(2, 1, 2), *(d.pick(d.extent(1), d.int(1, 60 // rank)) for _ in range(rank)))
    x = d.tensor(shape, values.anything if mode == "nearest" else ordinary)
    d.tolerance = EQUAL if mode == "nearest" else d.tolerance
    scales = [1, 1, *(scale(d, 1 if d.operator == "Upsample" else 1.01 / n) for n in shape[2:])]
    if is_old:
        return d.node(x, scales=np.float32(scales), mode=mode)
    transformations = [
        "half_pixel",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
        None,
    ]
    transformations += ["tf_half_pixel_for_nn"] * (d.opset < 13) + ["half_pixel_symmetric"] * (
        d.opset >= 19
    )
    transformation, has_sizes = d.pick(*transformations), d.chance(0.4)
    axes = (
        d.maybe([d.signed(int(n), rank + 2) for n in d.rng.permutation(rank) + 2])
        if d.has("axes")
        else None
    )
    chosen = np.array(axes or range(rank + 2)) % (rank + 2)
    box = np.array(
        [[0, 0, *d.rng.uniform(-0.2, 0.4, rank)], [1, 1, *d.rng.uniform(0.6, 1.2, rank)]]
    )
    is_cropping = transformation == "tf_crop_and_resize"
    nothing = np.float32([]) if d.opset < 13 else None
    d.node(
        x._replace(values=ordinary) if is_cropping else x,
        np.float32(box[:, chosen].ravel()) if is_cropping else nothing,
        nothing if has_sizes else np.float32(scales)[chosen],
        np.ceil(np.multiply(shape, scales)).astype(np.int64)[chosen] if has_sizes else None,
        mode=mode,
        axes=axes,
        coordinate_transformation_mode=transformation,
        nearest_mode=d.pick(None, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        cubic_coeff_a=d.maybe(-0.5),
        exclude_outside=d.flag() if mode == "cubic" else None,
        extrapolation_value=d.maybe(7.0),
        antialias=None if mode == "nearest" or is_cropping else d.flag(),
        keep_aspect_ratio_policy=d.pick(None, "not_larger", "not_smaller")
        if axes and has_sizes
        else None,
    )


@recipe("GridSample", SUM)
def grid_sample(d):
    d.dtype = d.type_of(1)
    rank, batch, prefix = d.int(2, 3) if d.opset >= 20 else 2, d.int(1, 2), "bi" * (d.opset < 20)
    mode = d.pick(None, "nearest", prefix + "linear", prefix + "cubic" if rank == 2 else None)
    padding = d.pick(None, "zeros", "border", "reflection")
    # At an edge, a tap of weight 0 may be read or not, which matters only for an infinity.
    is_settled = mode == "nearest" or (padding in (None, "zeros") and "cubic" not in (mode or ""))
    x = d.tensor((batch, d.int(1, 3), *d.ints(rank, 1, 5)), summable if is_settled else ordinary)
    grid = d.tensor(
        (batch, *d.ints(rank, 1, 4), rank), values.between(*d.pick((-1, 1), (-2, 2), (-4, 4)))
    )
    d.node(x, grid, mode=mode, padding_mode=padding, align_corners=d.flag())


@recipe("AffineGrid", SUM)
def affine_grid(d):
    rank, batch = d.int(2, 3), d.int(1, 2)
    theta = d.tensor((batch, rank, rank + 1), ordinary)
    is_aligned = d.flag()  # the corners of a lone pixel are undefined
    d.node(theta, [batch, 2, *d.ints(rank, 1 + bool(is_aligned), 7)], align_corners=is_aligned)


@recipe("RoiAlign", SUM)
def roi_align(d):
    batch, count = d.int(1, 2), d.int(0, 4)

    def boxes(rng, _, dtype):
        return np.sort(values.between(-2, 6)(rng, (count, 2, 2), dtype), 1).reshape(count, 4)

    d.node(
        d.tensor((batch, d.int(1, 3), *d.ints(2, 1, 7)), ordinary),
        d.tensor((count, 4), boxes),
        d.tensor([count], values.between(0, batch - 1), "int64"),
        output_height=d.pick(None, 2, 4),
        output_width=d.pick(None, 2, 4),
        sampling_ratio=d.pick(None, 1, 2),
        spatial_scale=d.maybe(0.5),
        coordinate_transformation_mode=d.pick(None, "half_pixel", "output_half_pixel"),
    )
