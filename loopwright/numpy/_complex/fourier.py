"""`numpy.fft`. As in NumPy, each function is a series of transforms along one axis."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from loopwright import graph as G
from loopwright.numpy._complex.rules import call, pairs_of, rule
from loopwright.numpy._core.arrays import as_result
from loopwright.numpy._core.dispatch import lnp
from loopwright.numpy._core.pairs import Pair
from loopwright.numpy._core.parts import has_complex
from loopwright.numpy._routines.reductions import axes_of

_INVERSES = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}
_OPPOSITES = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _transform(name: str, z: Pair, n: int, norm: Any) -> Pair:
    """Transforms the last axis, which has just the elements that `n` points need."""
    bins = np.arange(n // 2 + 1)
    counts = np.where((bins == 0) | (2 * bins == n), 1, 2).astype(z.real.dtype)  # with conjugates

    def function(x: Any) -> Any:
        return getattr(np.fft, name)(x.real if name == "rfft" else x, n, norm=norm)

    def adjoint(g: Pair) -> Pair:
        found = _transform(
            _INVERSES[name], g / counts if name == "rfft" else g, n, _OPPOSITES[norm]
        )
        return found * counts if name == "irfft" else found

    def tangent(change: Pair, *_: Pair) -> list[Pair]:
        return [_transform(name, change, n, norm)]

    shape = (*z.shape[:-1], len(bins) if name == "rfft" else n)
    return call(f"numpy.fft.{name}", function, [z], [shape], tangent, adjoint)[0]


def _along(name: str, z: Pair, n: int | None, axis: int, norm: Any) -> Pair:
    length = z.shape[axis := normalize_axis_index(axis, z.ndim)]
    n = operator.index(n) if n is not None else 2 * length - 2 if name == "irfft" else length
    if n < 1 or norm not in _OPPOSITES:
        raise ValueError(f"a Fourier transform cannot have {n} points and the norm {norm!r}.")
    needed = n // 2 + 1 if name == "irfft" else n
    z = z.map(G.moveaxis, axis, -1).map(G.slice_along, -1, 0, min(needed, length))
    if needed > length:
        z = z.map(G.pad, [(0, 0)] * (z.ndim - 1) + [(0, needed - length)])
    return _transform(name, z, n, norm).map(G.moveaxis, -1, axis)


def _over_axes(
    name: str, usual: Any, a: Any, s: Any = None, axes: Any = ..., norm: Any = None
) -> Any:
    if name == "rfft" and has_complex(a):
        raise TypeError("a real Fourier transform takes no complex array.")
    (z,), axes = pairs_of(a), usual if axes is ... else axes
    axes = list(range(-(z.ndim if s is None else len(s)), 0) if axes is None else axes)
    if s is not None and len(s) != len(axes):
        raise ValueError(f"the shape {s} and the axes {axes} have different lengths.")
    if not axes and "r" not in name:
        return a
    sizes = [None if name == "irfft" and d == len(axes) - 1 else -1 for d in range(len(axes))]
    pairs = zip(sizes if s is None else s, axes, strict=True)
    *others, last = ((z.shape[d] if n == -1 else n, d) for n, d in pairs)
    steps: list[Any] = [(name, *last), *((name.replace("r", ""), *x) for x in reversed(others))]
    for step, n, axis in reversed(steps) if name == "irfft" else steps:
        z = _along(step, z, n, axis, norm)
    return as_result(z.real) if name == "irfft" else z


def _over_one(name: str, a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    if n is not None and n < 1:
        raise ValueError(f"a Fourier transform cannot have {n} points.")
    return _over_axes(name, None, a, [n], [axis], norm)


for _name in _INVERSES:
    rule(getattr(np.fft, _name), _name, takes_reals=True)(_over_one)
    rule(getattr(np.fft, f"{_name}2"), _name, (-2, -1), takes_reals=True)(_over_axes)
    rule(getattr(np.fft, f"{_name}n"), _name, None, takes_reals=True)(_over_axes)


@rule(np.fft.hfft, takes_reals=True)
def _hfft(a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    return _over_one("irfft", lnp.conjugate(a), n, axis, _OPPOSITES.get(norm, norm))


@rule(np.fft.ihfft, takes_reals=True)
def _ihfft(a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    return _over_one("rfft", a, n, axis, _OPPOSITES.get(norm, norm)).conj()


@rule(np.fft.fftshift, 1, takes_reals=True)
@rule(np.fft.ifftshift, -1, takes_reals=True)
def _shift(sign: int, x: Any, axes: Any = None) -> Any:
    axes = axes_of(tuple(axes) if isinstance(axes, list) else axes, (x := lnp.asarray(x)).ndim)
    return lnp.roll(x, [sign * (x.shape[d] // 2) for d in axes], axes)
