"""Primitives on tensors that sum over labels or over windows."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from loopwright import dtypes, te
from loopwright.ir import Expr
from loopwright.ops.definitions.extents import ceildiv, greatest
from loopwright.ops.definitions.namespace import Labels, Shape, Term, Window
from loopwright.ops.definitions.precision import working
from loopwright.ops.definitions.products import label_extents
from loopwright.ops.tensors.lazy import AnyTensor, Index, Lazy, over, reduce_axes, store


def contract(terms: Sequence[Term], result: Labels) -> Lazy:
    """Multiplies the terms, and sums over the labels that are not in `result`."""
    extents = label_extents(terms)
    wide = working(functools.reduce(dtypes.promote, (term.value.type for term in terms)))
    summed = {x: te.reduce_axis((0, n), str(x)) for x, n in extents.items() if x not in result}

    def element(index: Index) -> Expr:
        point = dict(zip(result, index, strict=True)) | summed
        factors = (value(*(point[x] for x in labels)).astype(wide) for value, labels in terms)
        return over(te.sum, functools.reduce(operator.mul, factors), list(summed.values()))

    return Lazy(tuple(extents[x] for x in result), element)


def overlap_add(x: AnyTensor, windows: Sequence[Window], shape: Shape) -> Lazy:
    """The adjoint of `windows`: tap k of position p is added at p * stride + k * dilation.

    Each element visits only the taps that can land on it, which are a `period` apart. With stride 2
    and dilation 1, the even taps make the even elements, and the odd taps the odd ones.
    """
    periods = [window.stride // math.gcd(window.stride, window.dilation) for window in windows]
    steps = reduce_axes(
        [greatest(ceildiv(w.taps, p), 1) for w, p in zip(windows, periods, strict=True)]
    )

    def element(index: Index) -> Expr:
        places, taps, hits = list(index), [], []
        for (axis, count, stride, dilation), period, k in zip(windows, periods, steps, strict=True):
            pitch, i = stride // period, index[axis]
            taps.append(i // pitch * pow(dilation // pitch, -1, period) % period + k * period)
            places[axis] = place = (i - taps[-1] * dilation) // stride
            hits += [i % pitch == 0, taps[-1] < count, place >= 0, place < x.shape[axis]]
        term = te.if_then_else(te.all(*hits), x(*places, *taps), te.const(0, x.type))
        return over(te.sum, term, steps)

    s = next((window.stride for window in windows if window.axis == len(shape) - 1), 1)
    if s == 1:
        return Lazy(shape, element)
    # Neighbours in a row read different taps, so each phase of the stride is summed on its own.
    split = *shape[:-1], s, ceildiv(shape[-1], s)
    sums = Lazy(split, lambda i: element((*i[:-2], i[-1] * s + i[-2])))
    phases = store(sums, f"{x.name}.phases")
    return Lazy(shape, lambda i: phases(*i[:-1], i[-1] % s, i[-1] // s))
