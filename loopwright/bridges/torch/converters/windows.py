"""Converters for convolution and pooling, forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import require
from loopwright.bridges.common.windows import Windows
from loopwright.bridges.torch.converters.registry import OpCall, converts
from loopwright.graph.ir.node import Array, Shape, is_symbolic
from loopwright.graph.ops.views import with_shape
from loopwright.ir.sizes import Dim, minimum
from loopwright.ops.definitions.arguments import per_dimension
from loopwright.ops.definitions.precision import limit

Sizes = Sequence[int]


def _windows(
    image: Shape,
    counts: Shape,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Windows:
    """Returns the windows for PyTorch's arguments, padded so that there are `counts` of them.

    Where the padding that just fits would be symbolic, a constant one gives the same count.
    """
    given = kernel, stride or kernel, padding, dilation
    taps, steps, before, gaps = (per_dimension(x, len(image), "sizes") for x in given)
    require(not is_symbolic((*steps, *before, *gaps)), "its stride or padding is symbolic")
    windows = Windows(image, taps, steps, [(n, n) for n in before], gaps)
    pads = []
    for (n, after), step, span in zip(
        windows.fitted(counts).pads, steps, windows.spans, strict=True
    ):
        if is_symbolic(after):  # with `ceil_mode`, the last window still starts in the image
            after = minimum(n + step - 1, span - 1) if ceil_mode else n
        pads.append((n, after))
    return windows._replace(pads=pads)


def _positions(windows: Windows) -> Any:
    """Returns each tap's index in the flattened image. A tap on the padding is past the end."""
    area = math.prod(windows.image)
    if is_symbolic(area):
        return windows.extract(G.reshape(G.arange(area), windows.image), np.iinfo(np.int64).max)
    flat = np.arange(area, dtype=np.int32 if area < 2**31 else np.int64)
    return windows.extract(flat.reshape(windows.image), area)


def _in_groups(x: Any, groups: int) -> Any:
    """Gives axis 0 a form that `groups` divides. PyTorch has checked that it does."""
    return x if x is None else with_shape(x, (x.shape[0] // groups * groups, *x.shape[1:]))


@converts("convolution")
def _convolution(op: OpCall, x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    stride, padding, dilation, is_transposed, output_padding, groups = geometry
    weight, bias = _in_groups(weight, groups), _in_groups(bias, groups)
    if is_transposed:
        return G.conv_transpose(x, weight, bias, stride, padding, output_padding, dilation, groups)
    return G.conv(x, weight, bias, stride, padding, dilation, groups)


@converts("convolution_backward")
def _convolution_backward(op: OpCall, gradient: Any, x: Any, weight: Any, *rest: Any) -> Any:
    """Returns the gradients of `x`, `weight` and the bias. Transposing swaps input and output."""
    _bias_shape, stride, padding, dilation, is_transposed, _output_padding, groups, wanted = rest
    image, features = (gradient, x) if is_transposed else (x, gradient)
    weight, taps = _in_groups(weight, groups), weight.shape[2:]
    windows = _windows(image.shape[2:], features.shape[2:], taps, stride, padding, dilation)
    if is_transposed:
        padded = G.pad(gradient, [(0, 0), (0, 0), *windows.pads])
        d_x = G.conv(padded, weight, None, stride, 0, dilation, groups)
    else:
        d_x = _image_gradient(gradient, weight, windows, groups)
        if wanted[0] and max(windows.strides) == 1 and set(taps) != {1} and not op.is_on_gpu:
            # The gradient is padded with zeros, and 0 * inf would put NaN along the border.
            # A GPU lets that happen, since looking for it would make every backward pass wait.
            op.fall_back_if(G.invert(G.less(G.abs(weight), math.inf)), "a weight was not finite")

    def grouped(value: Any) -> Any:
        batch, channels, *spatial = value.shape
        shape = (batch, groups, channels // groups, *spatial)
        return value if groups == 1 else G.reshape(value, shape)

    g, at, tap = "g" * (groups > 1), "xyz"[: len(taps)], "uvw"[: len(taps)]
    subscripts = f"n{g}o{at},n{g}c{at}{tap}->{g}oc{tap}"
    d_weight = G.einsum(subscripts, grouped(features), windows.extract(grouped(image)))
    d_bias = G.sum(gradient, [0, *range(2, x.ndim)])
    return d_x, G.reshape(d_weight, weight.shape), d_bias


def _image_gradient(gradient: Any, weight: Any, windows: Windows, groups: int) -> Any:
    if max(windows.strides) > 1:
        # Symbolic extents may end anywhere in a stride, so all of the last one is made, and cut.
        extra = [
            (step - 1) * is_symbolic(n)
            for step, n in zip(windows.strides, windows.image, strict=True)
        ]
        geometry = windows.strides, windows.pads, extra, windows.dilations, groups
        whole = G.conv_transpose(gradient, weight, None, *geometry)
        return with_shape(whole, (*whole.shape[:2], *windows.image))
    # At stride 1 it is a convolution too, which needs no buffer for the terms of each tap.
    outputs, depth, *taps = weight.shape
    swapped = G.moveaxis(G.reshape(weight, (groups, outputs // groups, depth, *taps)), 1, 2)
    mirrored = G.flip(G.reshape(swapped, (groups * depth, -1, *taps)), windows.tap_axes)
    widths = [(n - 1 - a, n - 1 - b) for n, (a, b) in zip(windows.spans, windows.pads, strict=True)]
    padded = G.pad(gradient, [(0, 0), (0, 0), *widths])  # a width may be negative
    return G.conv(padded, mirrored, None, 1, 0, windows.dilations, groups)


def _uniform_windows(sizes: Shape, counts: Shape) -> Windows | None:
    """Returns the windows of an adaptive pool if they all have one size, and otherwise None."""
    if is_symbolic((sizes, counts)):
        return None
    if any(not count or size % count for size, count in zip(sizes, counts, strict=True)):
        return None
    taps = [size // count for size, count in zip(sizes, counts, strict=True)]
    return _windows(sizes, counts, taps, taps, [0])


def _max_windows(sizes: Shape, counts: Shape, geometry: Sequence[Any]) -> Windows | None:
    """Returns the windows of a max pool, unless it is adaptive and they may differ in size."""
    if geometry:
        return _windows(sizes, counts, *geometry)
    require(0 not in (*sizes, *counts), "a tensor is empty")
    return _uniform_windows(sizes, counts)


def _adaptive_taps(size: Dim, count: Dim) -> tuple[Any, Any]:
    """Returns the elements of each window of an adaptive pool, and the last one of each.

    The shapes are (count, taps) and (count, 1). Some taps lie past the last element.
    """
    window = G.reshape(G.arange(count), (count, 1))
    starts = G.floor_divide(G.multiply(window, size), count)
    lasts = G.floor_divide(G.add(G.multiply(window, size), size - 1), count)
    return G.add(starts, G.arange((size + 2 * count - 2) // count)), lasts


def _uneven_windows(x: Any, counts: Shape) -> tuple[Any, Any]:
    """Returns the taps of an adaptive max pool, and their indices in the flattened image.

    A window that is shorter than the others repeats its last element.
    """
    rank, places, flat = len(counts), [], G.cast(0, "int64")
    for d, (size, count) in enumerate(zip(x.shape[-rank:], counts, strict=True)):
        own = G.minimum(*_adaptive_taps(size, count))
        places.append(G.expand_dims(own, [n for n in range(2 * rank) if n % rank != d]))
        flat = G.add(G.multiply(flat, size), places[-1])
    return G.gather(x, places, -rank), flat


def _max_pool(rank: int, op: OpCall, x: Any, *rest: Any) -> Any:
    """Returns the maximum of each window, and its first index in the flattened image.

    Among NaNs, PyTorch takes the last. Inverting the bits of their indices makes that the minimum.
    """
    image, axes = x.shape[-rank:], range(-rank, 0)
    geometry = rest if len(rest) > 1 else ()  # an adaptive pool has only its output size
    if windows := _max_windows(image, op.shape[-rank:], geometry):
        taps, positions = windows.extract(x, limit(x.dtype, upper=False)), _positions(windows)
    else:
        taps, positions = _uneven_windows(x, op.shape[-rank:])
    peak = G.max(taps, axes)
    peaks = G.where(G.equal(taps, G.expand_dims(peak, axes)), positions, math.prod(image))
    first = G.min(G.where(G.isnan(taps), G.invert(positions), peaks), axes)
    return peak, G.cast(G.maximum(first, G.invert(first)), op.results[1].dtype)


def _max_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any, *rest: Any) -> Any:
    """Adds each window's gradient at its maximum's index, which is the last item of `rest`."""
    *geometry, chosen = rest
    windows = _max_windows(x.shape[-rank:], gradient.shape[-rank:], geometry)
    if windows is None:
        planes = x.shape[:-rank]
        index, terms = (
            G.reshape(y, (*planes, math.prod(y.shape[-rank:]))) for y in (chosen, gradient)
        )
        zeros = G.full((*planes, math.prod(x.shape[-rank:])), 0, terms.dtype)
        return op.as_results(G.scatter(zeros, G.along_axis(index, -1), terms, 0, "add"))
    positions = _positions(windows)
    is_chosen = G.equal(positions, G.expand_dims(G.cast(chosen, positions.dtype), windows.tap_axes))
    return windows.overlap_add(G.where(is_chosen, G.expand_dims(gradient, windows.tap_axes), 0))


def _divisors(windows: Windows, counts_padding: bool, override: int | None) -> Any:
    """Returns what to divide each window's sum by. Padding that `ceil_mode` adds never counts."""
    if override:
        return override
    counts = []
    for size, count, taps, stride, (padding, after) in zip(
        windows.image, windows.counts, windows.kernel, windows.strides, windows.pads, strict=True
    ):
        margin = padding * counts_padding
        if margin >= max(padding, after) and is_symbolic(size):  # every window is whole
            counts.append(G.cast(taps, "int64"))
            continue
        starts = G.arange(count) * stride - padding
        inside = G.subtract(G.minimum(starts + taps, size + margin), G.maximum(starts, -margin))
        counts.append(G.reshape(inside, (count, *[1] * (len(windows.image) - 1 - len(counts)))))
    total = functools.reduce(G.multiply, counts)
    is_even = isinstance(total, np.ndarray) and total.min() == total.max()
    return int(np.max(total)) if is_even else total


def _average_pool(rank: int, op: OpCall, x: Any, *geometry: Any) -> Any:
    taps, stride, padding, ceil_mode, *counting = geometry
    windows = _windows(x.shape[-rank:], op.shape[-rank:], taps, stride, padding, 1, ceil_mode)
    totals = G.sum(windows.extract(op.promote(x)), windows.tap_axes)
    require(totals.dtype.kind == "f", "only floats are averaged")
    return G.cast(G.divide(totals, op.promote(_divisors(windows, *counting))), op.dtype)


def _average_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any, *geometry: Any) -> Any:
    taps, stride, padding, ceil_mode, *counting = geometry
    windows = _windows(x.shape[-rank:], gradient.shape[-rank:], taps, stride, padding, 1, ceil_mode)
    shares = G.divide(op.promote(gradient), op.promote(_divisors(windows, *counting)))
    return op.as_results(windows.overlap_add(G.expand_dims(shares, windows.tap_axes)))


def _averaging_matrix(size: int, count: int) -> Array:
    """Returns the weight of each element (column) in each window (row) of an adaptive average."""
    window, element = np.ogrid[:count, :size]
    is_inside = (window * size // count <= element) & (element < -(-(window + 1) * size // count))
    shares: Array = is_inside / is_inside.sum(1, keepdims=True)
    return shares


def _banded(x: Any, axis: int, matrix: Array) -> Any:
    """Multiplies by `matrix` along a negative `axis`. It skips zeros, so NaNs do not spread."""
    is_used = matrix != 0
    columns = np.argsort(~is_used, axis=1, kind="stable")[:, : is_used.sum(1).max()]
    weights = np.take_along_axis(matrix, columns, 1).reshape(*columns.shape, *[1] * (-1 - axis))
    terms = G.multiply(G.take(x, columns, axis), G.cast(weights, x.dtype))
    return G.sum(G.where(weights != 0, terms, 0), axis)


def _window_sums(x: Any, axis: int, count: Dim) -> Any:
    """Sums `count` adaptive windows along a negative `axis`. Going back is the adjoint."""
    taps, lasts = _adaptive_taps(x.shape[axis], count)
    is_inside = G.expand_dims(G.less_equal(taps, lasts), range(axis + 1, 0))
    return G.sum(G.where(is_inside, G.take(x, G.minimum(taps, lasts), axis), 0), axis)


def _shared(x: Any, axis: int, size: Dim) -> Any:
    """Divides each item along a negative `axis` by the length of its window among `size`."""
    taps, lasts = _adaptive_taps(size, x.shape[axis])
    lengths = lasts - with_shape(taps, lasts.shape) + 1
    return G.divide(x, G.cast(G.reshape(lengths, (lasts.size, *[1] * (-1 - axis))), x.dtype))


def _adaptive_average_pool(rank: int, op: OpCall, x: Any, size: Any) -> Any:
    require(0 not in (*x.shape, *op.shape), "a tensor is empty")
    if windows := _uniform_windows(x.shape[-rank:], op.shape[-rank:]):
        return G.mean(windows.extract(x), windows.tap_axes)
    x = op.promote(x)
    for axis in range(-rank, 0):
        size, count = x.shape[axis], op.shape[axis]
        if is_symbolic((size, count)):
            x = _shared(_window_sums(x, axis, count), axis, size)
        else:
            x = _banded(x, axis, _averaging_matrix(size, count))
    return op.as_results(x)


def _adaptive_average_pool_backward(rank: int, op: OpCall, gradient: Any, x: Any) -> Any:
    require(0 not in (*x.shape, *gradient.shape), "a tensor is empty")
    gradient = op.promote(gradient)
    for axis in range(-rank, 0):
        size, count = x.shape[axis], gradient.shape[axis]
        if is_symbolic((size, count)):
            gradient = _window_sums(_shared(gradient, axis, size), axis, size)
        elif size % count:
            gradient = _banded(gradient, axis, _averaging_matrix(size, count).T)
        else:
            gradient = G.repeat(gradient / (size // count), size // count, axis)
    return op.as_results(gradient)


_POOLS: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _max_pool,
    "adaptive_max_pool{}d_backward": _max_pool_backward,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_backward,
}
for _name, _pool in _POOLS.items():
    for _rank in (2, 3):
        converts(_name.format(_rank))(functools.partial(_pool, _rank))
