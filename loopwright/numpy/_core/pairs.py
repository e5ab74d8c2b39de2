"""`Pair`, a complex value as two real ones. So graphs and derivatives need no complex type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from loopwright import graph as G
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.ir.node import Array, Traced
from loopwright.graph.ir.tracers import Tracer, primal, unwrap_closed
from loopwright.numpy._core.devices import OnDevice
from loopwright.numpy._core.tracing import Deferred, to_numpy


class Pair(Traced):
    """Its parts have one shape, and are both float32 or both float64."""

    __slots__ = ("dtype", "imag", "real", "shape")
    level = 1  # so that `primal` asks for `constant`

    def __init__(self, real: Any, imag: Any) -> None:
        self.shape = np.broadcast_shapes(real.shape, imag.shape)
        self.real, self.imag = (
            x if x.shape == self.shape else G.broadcast_to(x, self.shape) for x in (real, imag)
        )
        self.dtype = np.result_type(real.dtype, 1j)

    @staticmethod
    def of(value: Any) -> Pair:
        if type(value) is Pair:
            return value
        if value.dtype.kind == "c":
            return Pair(np.array(value.real), np.array(value.imag))
        return Pair(value, zeros_like(value))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return iter((self.real, self.imag))

    def map(self, linear: Any, *args: Any) -> Pair:
        return Pair(linear(self.real, *args), linear(self.imag, *args))

    def settled(self) -> Pair | Array:
        """Returns a NumPy array, unless a transformation still follows either part."""
        parts = list(map(unwrap_closed, self))
        if any(map(is_followed, parts)):
            return self
        whole = np.empty(self.shape, self.dtype)
        whole.real, whole.imag = map(to_numpy, parts)
        return whole

    def constant(self) -> Any:
        return self.map(primal).settled()

    def record(self, *_: object) -> NoReturn:
        raise TypeError("a primitive takes no complex value.")

    def __array__(self, *_: object, **__: object) -> Array:
        return np.asarray(self.map(np.asarray).settled())  # each part says why it has no value

    def conj(self) -> Pair:
        return Pair(self.real, G.negative(self.imag))

    @property
    def H(self) -> Pair:
        return self.conj().map(G.moveaxis, -1, -2)

    def __neg__(self) -> Pair:
        return self.map(G.negative)

    def __add__(self, other: Any) -> Pair:
        if type(other) is not Pair:
            return Pair(G.add(self.real, other), self.imag)
        return Pair(*map(G.add, self, other))

    def __sub__(self, other: Any) -> Pair:
        return self.__add__(-other)

    def __mul__(self, other: Any) -> Pair:
        return self._product(G.multiply, other)

    def __matmul__(self, other: Any) -> Pair:
        return self._product(G.matmul, other)

    def __truediv__(self, other: Any) -> Pair:
        if type(other) is not Pair:
            return self.map(G.divide, other)
        scale = primal(G.maximum(*map(G.abs, other)))  # or the squares could overflow
        unit = other.map(lambda x: G.where(G.isinf(x), G.sign(x), G.divide(x, scale)))
        return self / scale * unit.conj() / (unit * unit.conj()).real

    def reciprocal(self) -> Pair:
        return Pair.of(np.ones((), self.real.dtype)) / self

    def _product(self, times: Callable[..., Any], other: Any) -> Pair:
        if type(other) is not Pair:
            return self.map(times, other)
        (a, b), (c, d) = self, other
        return Pair(G.subtract(times(a, c), times(b, d)), G.add(times(a, d), times(b, c)))


def is_followed(value: Any) -> bool:
    """Whether a transformation follows a value, so that NumPy cannot stand in for us."""
    return isinstance(value, Traced) and not isinstance(value, Deferred | OnDevice)


def has_derivative(value: Any) -> bool:
    return Tracer in map(type, value) if type(value) is Pair else type(value) is Tracer
