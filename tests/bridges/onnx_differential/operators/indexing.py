"""Operators that read and write at indices, and those whose shapes depend on their data."""

import math

import numpy as np

from tests.bridges.onnx_differential import values
from tests.bridges.onnx_differential.drawing import recipe
from tests.bridges.onnx_differential.operators.shapes import resized
from tests.bridges.onnx_differential.tolerances import BITS, EQUAL, SUM


def places(d, extent):
    return values.between(-extent if d.opset >= 11 else 0, extent - 1)


@recipe("Gather")
def gather(d):
    axis = d.axis(len(shape := d.shape(1, 3)))
    shape = resized(shape, axis, extent := d.extent(1))
    d.node(d.tensor(shape), d.tensor(d.shape(0, 2), places(d, extent), d.type_of(1)), axis=axis)


@recipe("GatherElements")
def gather_elements(d):
    axis = d.axis(len(shape := d.shape(1, least=1)))
    picked = resized([d.int(1, n) for n in shape], axis, d.extent())
    d.node(d.tensor(shape), d.tensor(picked, places(d, shape[axis]), d.type_of(1)), axis=axis)


@recipe("GatherND")
def gather_nd(d):
    shape = d.shape(1, least=1)
    batch = d.int(0, len(shape) - 1) if d.has("batch_dims") else 0
    ends = np.array(shape[batch : d.int(batch + 1, len(shape))])
    indices = d.tensor(
        (*shape[:batch], *d.shape(0, 2), ends.size), values.between(-ends, ends - 1), "int64"
    )
    d.node(d.tensor(shape), indices, batch_dims=batch or None)


def scattering(d):
    """The reduction, and a kind of values for it. With none, a repeated index is undefined."""
    choices = [None] + ["add", "mul"] * (d.opset >= 16) + ["max", "min"] * (d.opset >= 18)
    reduction = d.pick(*choices)
    d.tolerance = {None: BITS, "add": SUM, "mul": SUM}.get(reduction, EQUAL)
    return reduction, {BITS: values.anything, SUM: values.summable, EQUAL: values.ordered}[
        d.tolerance
    ]


@recipe("Scatter ScatterElements")
def scatter_elements(d):
    axis, (reduction, kind) = d.axis(len(shape := d.shape(1, least=1))), scattering(d)
    given, extent = [d.int(1, n) for n in shape], shape[axis]

    def distinct(rng, _, dtype):
        order = (
            rng.random(resized(given, axis, extent)).argsort(axis).take(range(given[axis]), axis)
        )
        return (order - extent * rng.integers(0, 1 + (d.opset >= 11), given)).astype(dtype)

    indices = d.tensor(given, places(d, extent) if reduction else distinct, d.type_of(1))
    d.node(d.tensor(shape, kind), indices, d.tensor(given, kind), axis=axis, reduction=reduction)


@recipe("ScatterND")
def scatter_nd(d):
    shape, (reduction, kind) = d.shape(1, least=1), scattering(d)
    ends = shape[: d.int(1, len(shape))]
    count = d.int(0, min(math.prod(ends), 6))
    outer = d.pick((count,), (1, count), ())

    def coordinates(rng, own, _):
        flat = rng.choice(math.prod(ends), math.prod(outer), replace=bool(reduction))
        return (
            np.stack(np.unravel_index(flat, ends), -1).reshape(own) - rng.integers(0, 2, own) * ends
        )

    indices = d.tensor((*outer, len(ends)), coordinates, "int64")
    updates = d.tensor((*outer, *shape[len(ends) :]), kind)
    d.node(d.tensor(shape, kind), indices, updates, reduction=reduction)


@recipe("TensorScatter")
def tensor_scatter(d):
    shape, mode = d.shape(3, least=1), d.pick(None, "linear", "circular")
    axis = d.signed(d.int(1, len(shape) - 1), len(shape))
    count = d.int(1, shape[axis])
    starts = d.tensor(
        shape[:1], values.between(0, 20 if mode == "circular" else shape[axis] - count), "int64"
    )
    d.node(
        d.tensor(shape),
        d.tensor(resized(shape, axis, count)),
        d.maybe(starts),
        axis=axis,
        mode=mode,
    )


@recipe("OneHot")
def one_hot(d):
    d.dtype, depth = np.dtype(d.pick("int64", "int64", "int32", "float32")), d.extent(1)
    indices = d.tensor(d.shape(1, 3), values.between(-depth - 2 if d.opset >= 11 else 0, depth + 2))
    count = np.array(depth, d.pick("int64", "int32", "float32"))
    pair = d.tensor((2,), dtype=d.pick("int64", "int32", "float32"))
    d.node(indices, count, pair, axis=d.maybe(d.axis(len(indices.shape) + 1)))


@recipe("ReverseSequence")
def reverse_sequence(d):
    shape, time = d.shape(2), d.int(0, 1)
    lengths = d.tensor([shape[1 - time]], values.between(0, shape[time]), "int64")
    d.node(d.tensor(shape), lengths, time_axis=time, batch_axis=1 - time)


@recipe("NonZero")
def non_zero(d):
    d.node(d.tensor(d.shape(1)))


@recipe("Compress")
def compress(d):
    axis = d.maybe(d.axis(len(shape := d.shape(1))))
    extent = math.prod(shape) if axis is None else shape[axis]
    d.node(d.tensor(shape), d.tensor([d.pick(extent, d.int(0, extent))], dtype=bool), axis=axis)


@recipe("Unique", EQUAL)
def unique(d):
    has_axis = d.chance()  # with an axis, ONNX Runtime aborts on an empty tensor
    x = d.tensor(d.shape(1, 3, least=has_axis), values.ordered)
    d.node(x, axis=d.axis(len(x.shape)) if has_axis else None, sorted=d.flag(), outputs=d.int(1, 4))


@recipe("NonMaxSuppression")
def non_max_suppression(d):
    (images, kinds), count = d.ints(2, 1, 2), d.extent()
    d.node(
        d.tensor((images, count, 4), values.between(0, 4)),
        d.tensor((images, kinds, count), values.between(0, 1)),
        d.maybe([d.int(0, 9)]),
        d.maybe(np.float32([d.pick(0, 0.25, 0.5, 1)])),
        d.maybe(np.float32([d.pick(0, 0.25, 0.5)])),
        center_point_box=d.flag(),
    )
