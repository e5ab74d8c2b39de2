"""The pipelines in Halide, under a hand schedule and under its autoschedulers for CPUs.

Halide lists dimensions from the innermost, the reverse of NumPy. All sizes are fixed when it
compiles, as they are for us.
"""

import os
from functools import cache
from pathlib import Path

import halide as hl
import numpy as np

from benchmarks.pipelines.filters import RADIUS
from benchmarks.pipelines.images import BINOMIAL, BOX, HARRIS_K, LEVELS, LUMA, RESIZED
from benchmarks.pipelines.stencils import DIFFUSION, STEPS

_AUTOSCHEDULERS = "Adams2019", "Mullapudi2016"
_TARGET = hl.get_host_target()
_LANES = _TARGET.natural_vector_size(hl.Float(32))
_THREADS = len(os.sched_getaffinity(0))
_TYPES = {"float32": hl.Float(32), "uint8": hl.UInt(8), "uint16": hl.UInt(16)}
x, y, z, c, outer, inner = map(hl.Var, ("x", "y", "z", "c", "outer", "inner"))


@cache
def _load(autoscheduler):
    folder = Path(hl.__file__).parent
    hl.load_plugin(str(next(folder.rglob(f"*autoschedule_{autoscheduler.lower()}.*"))))


def _fix(buffer, shape):
    stride = 1
    for d, extent in enumerate(reversed(shape)):
        buffer.dim(d).set_bounds(0, extent).set_stride(stride)
        stride *= extent


def _compiled(define, array, shapes):
    """Maps each way of scheduling to a function of an input buffer and the output buffers.

    `define(image)` returns the output functions, and a function that schedules them by hand.
    """
    found = {}
    for way in ("by hand", *_AUTOSCHEDULERS):
        image = hl.ImageParam(_TYPES[array.dtype.name], array.ndim)
        _fix(image, array.shape)
        image.set_estimates([hl.Range(0, n) for n in reversed(array.shape)])
        outputs, by_hand = define(image)
        for output, shape in zip(outputs, shapes, strict=True):
            _fix(output.output_buffer(), shape)
            output.set_estimates([hl.Range(0, n) for n in reversed(shape)])
        pipeline = hl.Pipeline(outputs)
        if way in _AUTOSCHEDULERS:
            _load(way)
            options = hl.AutoschedulerParams(way, {"parallelism": str(_THREADS)})
            pipeline.apply_autoscheduler(_TARGET, options)
        else:
            by_hand()
        found[way] = pipeline.compile_to_callable([image], _TARGET)
    return found


def _calls(define, array, shapes=None, dtype=None):
    def caller(function):
        outputs = [np.empty(shape, dtype or array.dtype) for shape in shapes]
        buffers = [hl.Buffer(each) for each in (array, *outputs)]

        def call():
            function(*buffers)
            return outputs

        return call

    shapes = shapes or [array.shape]
    return {way: caller(function) for way, function in _compiled(define, array, shapes).items()}


def _func(variables, value):
    func = hl.Func()
    func[variables] = value
    return func


def _repeated(func, *extents):
    return hl.BoundaryConditions.repeat_edge(func, [hl.Range(0, n) for n in extents])


def _weighted(taps, at):
    first, *rest = (at(d - len(taps) // 2) * tap for d, tap in enumerate(taps))
    return sum(rest, first)


def _floats(values):
    return [hl.f32(value) for value in values]


def _in_strips(output, *producers, rows=32, lanes=_LANES):
    """Threads take strips of rows, and each producer slides down the strip."""
    output.split(y, outer, y, rows).parallel(outer).vectorize(x, lanes)
    for producer in producers:
        producer.store_at(output, outer).compute_at(output, y).vectorize(x, lanes)


def unsharp(a):
    def define(image):
        edged = hl.BoundaryConditions.repeat_edge(image)
        gray = _func((x, y), _weighted(_floats(LUMA), lambda d: edged[x, y, d + 1]))
        down = _func((x, y), _weighted(_floats(BOX), lambda d: gray[x, y + d]))
        blur = _weighted(_floats(BOX), lambda d: down[x + d, y])
        ratio = _func((x, y), (2 * gray[x, y] - blur) / gray[x, y])
        out = _func((x, y, c), ratio[x, y] * image[x, y, c])

        def by_hand():
            out.reorder(x, c, y)
            _in_strips(out, gray, down, ratio, rows=64)

        return [out], by_hand

    return _calls(define, a)


def gaussian(a):
    def define(image):
        edged = hl.BoundaryConditions.repeat_edge(image)
        down = _func((c, x, y), _weighted(BINOMIAL, lambda d: hl.u16(edged[c, x, y + d])))
        across = _weighted(BINOMIAL, lambda d: down[c, x + d, y])
        out = _func((c, x, y), hl.u8((across + 128) >> 8))

        def by_hand():
            out.bound(c, 0, 3).unroll(c).split(y, outer, y, 32).parallel(outer)
            out.vectorize(x, 4 * _LANES)
            down.compute_at(out, y).reorder_storage(x, c, y).unroll(c).vectorize(x, 4 * _LANES)

        return [out], by_hand

    return _calls(define, a)


def harris(a):
    h, w = a.shape

    def define(image):
        edged, sobel = hl.BoundaryConditions.repeat_edge(image), _floats((1 / 12, 2 / 12, 1 / 12))
        ix = _func((x, y), _weighted(sobel, lambda d: edged[x + 1, y + d] - edged[x - 1, y + d]))
        iy = _func((x, y), _weighted(sobel, lambda d: edged[x + d, y + 1] - edged[x + d, y - 1]))

        def box(p, q):
            product = _repeated(_func((x, y), p[x, y] * q[x, y]), w, h)
            ones = 1, 1, 1
            return _weighted(ones, lambda d: _weighted(ones, lambda e: product[x + d, y + e]))

        xx, yy, xy = box(ix, ix), box(iy, iy), box(ix, iy)
        out = _func((x, y), xx * yy - xy * xy - hl.f32(HARRIS_K) * (xx + yy) * (xx + yy))
        return [out], lambda: _in_strips(out, ix, iy)

    return _calls(define, a)


def pyramid(a):
    shapes = [tuple(-(-n // 2**level) for n in a.shape) for level in range(LEVELS + 1)]
    taps = _floats(tap / 16 for tap in BINOMIAL)

    def halved(source, h, w):
        edged = _repeated(source, w, h)
        down = _func((x, y), _weighted(taps, lambda d: edged[x, 2 * y + d]))
        return down, _func((x, y), _weighted(taps, lambda d: down[2 * x + d, y]))

    def define(image):
        levels, source = [], _func((x, y), image[x, y])
        for shape in shapes[:-1]:
            levels.append(halved(source, *shape))
            source = levels[-1][1]

        def by_hand():
            for down, level in levels:
                _in_strips(level.compute_root(), down, rows=16)

        return [level for _, level in levels], by_hand

    return _calls(define, a, shapes[1:])


def resize(a):
    channels, h, w = a.shape

    def blend(i, n, resized, at):
        position = (i + hl.f32(0.5)) * hl.f32(n / resized) - hl.f32(0.5)
        low = hl.i32(hl.floor(position))
        first, second = (at(hl.clamp(low + d, 0, n - 1)) for d in (0, 1))
        return hl.lerp(first, second, position - hl.floor(position))

    def define(image):
        down = _func((x, y, c), blend(y, h, RESIZED[0], lambda i: image[x, i, c]))
        out = _func((x, y, c), blend(x, w, RESIZED[1], lambda i: down[i, y, c]))

        def by_hand():
            out.split(y, outer, y, 8).reorder(y, x, c, outer).parallel(outer)
            out.split(x, x, inner, _LANES).reorder(inner, y, x).vectorize(inner)
            down.compute_at(out, c).vectorize(x, _LANES)

        return [out], by_hand

    return _calls(define, a, [(channels, *RESIZED)])


def histogram(a):
    h, w = a.shape

    def define(image):
        counts, r = _func(x, 0), hl.RDom([hl.Range(0, w), hl.Range(0, h)])
        counts[hl.i32(image[r.x, r.y])] += 1
        out = _func(x, counts[x])

        def by_hand():
            strip, row = hl.RVar("strip"), hl.RVar("row")
            parts = counts.update().split(r.y, strip, row, h // 8).rfactor(strip, y)
            parts.compute_root().vectorize(x, _LANES).update().parallel(y)
            counts.compute_root().vectorize(x, _LANES).update().vectorize(x, _LANES)

        return [out], by_hand

    return _calls(define, a, [(256,)], np.int32)


def dilate(a):
    def define(image):
        edged, around = hl.BoundaryConditions.repeat_edge(image), range(-RADIUS, RADIUS + 1)
        down = _func((x, y), hl.max(*(edged[x, y + d] for d in around)))
        out = _func((x, y), hl.max(*(down[x + d, y] for d in around)))
        return [out], lambda: _in_strips(out, down, lanes=4 * _LANES)

    return _calls(define, a)


def demosaic(a):
    def by_place(at_red, beside_red, beside_blue, at_blue):
        even = hl.select(x % 2 == 0, at_red, beside_red)
        return hl.select(y % 2 == 0, even, hl.select(x % 2 == 0, beside_blue, at_blue))

    def define(image):
        edged = hl.BoundaryConditions.repeat_edge(image)

        def mean(*offsets):
            total = sum(hl.u32(edged[x + dx, y + dy]) for dy, dx in offsets)
            return hl.u16((total + len(offsets) // 2) / len(offsets))

        own, across, down = edged[x, y], mean((0, -1), (0, 1)), mean((-1, 0), (1, 0))
        sides = mean((0, -1), (0, 1), (-1, 0), (1, 0))
        corners = mean((-1, -1), (-1, 1), (1, -1), (1, 1))
        red, blue = by_place(own, across, down, corners), by_place(corners, down, across, own)
        out = _func((c, x, y), hl.mux(c, [red, by_place(sides, own, own, sides), blue]))

        def by_hand():
            """Unrolled pairs of rows leave a choice only between lanes, which is a blend."""
            out.bound(c, 0, 3).unroll(c).vectorize(x, 2 * _LANES)
            out.split(y, y, inner, 2).unroll(inner).split(y, outer, y, 15).parallel(outer)
            edged.store_at(out, outer).compute_at(out, y).vectorize(edged.args()[0], 2 * _LANES)

        return [out], by_hand

    return _calls(define, a, [(*a.shape, 3)])


def _stepped(define, a):
    """Halide has no recurrence over whole grids, so one step runs between two buffers in turn."""

    def caller(function):
        planes = [np.empty_like(a), np.empty_like(a)]
        first, *buffers = map(hl.Buffer, (a, *planes))

        def call():
            source = first
            for step in range(STEPS):
                function(source, source := buffers[step % 2])
            return planes[(STEPS - 1) % 2]

        return call

    return {way: caller(function) for way, function in _compiled(define, a, [a.shape]).items()}


def jacobi(a):
    def define(image):
        s = hl.BoundaryConditions.repeat_edge(image)
        around = s[x, y - 1] + s[x, y + 1] + s[x - 1, y] + s[x + 1, y]
        out = _func((x, y), hl.f32(0.2) * (s[x, y] + around))
        return [out], lambda: _in_strips(out)

    return _stepped(define, a)


def heat(a):
    def define(image):
        s = hl.BoundaryConditions.repeat_edge(image)
        before, after = (s[x, y, z + e] + s[x, y + e, z] + s[x + e, y, z] for e in (-1, 1))
        out = _func((x, y, z), s[x, y, z] + hl.f32(DIFFUSION) * (before + after - 6 * s[x, y, z]))
        return [out], lambda: out.parallel(z, 8).vectorize(x, _LANES)

    return _stepped(define, a)
