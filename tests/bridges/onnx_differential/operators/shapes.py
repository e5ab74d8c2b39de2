"""Operators that make tensors, and those that rearrange them."""

import math

import numpy as np
from onnx import numpy_helper

from tests.bridges.onnx_differential.drawing import FLOATS, INTEGERS, code, recipe
from tests.bridges.onnx_differential.tolerances import SUM


@recipe("Constant ConstantOfShape")
def constant(d):
    dtype = d.pick(*FLOATS, *INTEGERS, "bool") if d.opset >= 9 else "float32"
    is_filled = d.operator == "ConstantOfShape"
    value = numpy_helper.from_array(
        d.tensor((1,) if is_filled else d.shape(), dtype=dtype).draw(d.rng)
    )
    d.node(*[d.shape()] * is_filled, value=d.maybe(value) if is_filled else value)


@recipe("EyeLike")
def eye_like(d):
    dtype = d.maybe(code(d.pick(*FLOATS, "int32", "int64")))
    d.node(d.tensor(d.shape(2, 2)), k=d.maybe(d.int(-6, 6)), dtype=dtype)


@recipe("Range", SUM)
def arange(d):
    steps = (1, 2, 5, -1, -3) + (0.25, -0.5, 0.1, 0.3) * (d.dtype.kind == "f")
    d.node(*(d.dtype.type(x) for x in (d.int(-4, 4), d.int(-6, 6), d.pick(*steps))))


@recipe("BlackmanWindow HammingWindow HannWindow", SUM)
def window(d):
    d.node(d.dtype.type(d.int(2, 40)), periodic=d.flag(), output_datatype=d.maybe(1))


@recipe("Shape Size")
def shape(d):
    d.node(d.tensor(d.shape()), start=d.maybe(d.int(-6, 6)), end=d.maybe(d.int(-6, 6)))


@recipe("Reshape")
def reshape(d):
    x, allows_zero = d.tensor(d.shape()), d.flag() if d.has("allowzero") else None
    extents = [int(n) for n in d.rng.permutation([*x.shape, *[1] * d.int(0, 1)])]
    cut = d.int(0, len(extents))
    wanted = [*extents[:cut], math.prod(extents[cut:])] if extents else []
    if wanted and all(wanted) and d.chance():
        wanted[d.int(0, cut)] = -1
    if not allows_zero:
        wanted = [
            0 if x.shape[k : k + 1] == (n,) and d.chance() else n for k, n in enumerate(wanted)
        ]
    d.node(x, wanted, allowzero=allows_zero)


@recipe("Flatten")
def flatten(d):
    x = d.tensor(d.shape(1))
    d.node(x, axis=d.pick(None, len(x.shape), d.axis(len(x.shape))))


@recipe("Squeeze")
def squeeze(d):
    axes = d.axes(len(extents := list(d.shape(1))))
    for axis in axes:
        extents[axis] = 1
    d.node(d.tensor(extents), axes=d.maybe(axes))


@recipe("Unsqueeze")
def unsqueeze(d):
    axes = d.axes(rank := d.int(1, 5))
    d.node(d.tensor(d.shape(rank - len(axes), rank - len(axes))), axes=axes)


@recipe("Transpose")
def transpose(d):
    x = d.tensor(d.shape(1, 5))
    d.node(x, perm=d.maybe(d.rng.permutation(len(x.shape))))


@recipe("Expand")
def expand(d):
    whole = d.shape()
    d.node(d.tensor(d.broadcastable(whole)), d.broadcastable(whole))


@recipe("Tile")
def tile(d):
    d.node(x := d.tensor(d.shape(0, 3)), [d.pick(0, 1, 1, 2, 2, 3) for _ in x.shape])


def resized(shape, axis, extent):
    return tuple(extent if k == axis % len(shape) else n for k, n in enumerate(shape))


@recipe("Concat")
def concat(d):
    axis = d.axis(len(shape := d.shape(1)))
    d.node(*(d.tensor(resized(shape, axis, d.extent())) for _ in range(d.int(1, 4))), axis=axis)


@recipe("Split")
def split(d):
    axis, count = d.axis(len(shape := d.shape(1))), d.int(1, 4)
    sizes = d.maybe([d.extent() for _ in range(count)])
    extent = sum(sizes) if sizes else count * d.extent(2) - (d.opset >= 18 and d.chance())
    x = d.tensor(resized(shape, axis, extent))
    d.node(x, split=sizes, axis=axis, num_outputs=None if sizes else count, outputs=count)


@recipe("Slice")
def strided_slice(d):
    axes = d.axes(len(shape := d.shape(1)))

    def bounds():
        return [d.pick(*d.ints(8, -6, 6), 2**63 - 1, -(2**63), 1000) for _ in axes]

    steps = d.maybe([d.pick(1, 1, 2, 3, -1, -1, -2, 1000, -1000) for _ in axes])
    d.node(d.tensor(shape), starts=bounds(), ends=bounds(), axes=d.maybe(axes), steps=steps)


@recipe("Pad")
def pad(d):
    mode = d.pick(None, "constant", "edge", "reflect", "wrap" if d.opset >= 19 else None)
    is_constant = mode in (None, "constant")
    shape = d.shape(1, least=0 if is_constant else 1)
    axes = d.maybe(d.axes(len(shape))) if d.has("axes") else None
    extents = [shape[axis] for axis in axes or range(len(shape))]
    pads = [d.pick(0, d.int(0, 4), d.int(-((n - 1) // 2) if n else 0, 2)) for n in extents * 2]
    fill = {"constant_value": d.maybe(d.tensor(())), "value": d.maybe(1.5)}
    d.node(d.tensor(shape), pads=pads, mode=mode, axes=axes, **fill)


@recipe("CenterCropPad")
def center_crop_pad(d):
    axes = d.maybe(d.axes(len(shape := d.shape(1, 3, least=1))))
    d.node(d.tensor(shape), [d.extent(1) for _ in axes or shape], axes=axes)


@recipe("DepthToSpace SpaceToDepth")
def blocks(d):
    (n, c, h, w), b = d.ints(4, 1, 3), d.int(1, 3)
    shape = (n, c * b * b, h, w) if d.operator == "DepthToSpace" else (n, c, h * b, w * b)
    d.node(d.tensor(shape), blocksize=b, mode=d.pick(None, "DCR", "CRD"))


@recipe("Trilu")
def trilu(d):
    d.node(d.tensor(d.shape(2)), d.maybe(np.int64(d.int(-6, 6))), upper=d.flag())
