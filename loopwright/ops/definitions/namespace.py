"""The primitives that a definition may call. `ops.tensors` and `graph.ops` each implement them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from loopwright.ir import Expr, broadcasting

Extent: TypeAlias = broadcasting.Extent
Shape: TypeAlias = broadcasting.Shape
Scalar: TypeAlias = bool | int | float | np.generic | Expr
Widths: TypeAlias = Sequence[tuple[Any, Any]]
"""The padding before and after each axis."""
Labels: TypeAlias = Sequence[Hashable]
"""A name for each axis, as in the subscripts of `einsum`."""
Value: TypeAlias = Any
"""What a primitive returns: a lazy tensor, a node or a NumPy array. Python's operators apply."""


class Array(Protocol):
    """An operand: a tensor for `ops`, and a node or a NumPy array for `graph`."""

    @property
    def shape(self) -> Shape: ...

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> Any: ...


class Term(NamedTuple):
    """An operand of a contraction."""

    value: Value
    labels: Labels


class Window(NamedTuple):
    """`taps` points, `dilation` apart, that move along an axis in steps of `stride`."""

    axis: int
    taps: Any  # an extent, which in a graph is an int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> Any:
        """The distance from the first tap to the last, both included."""
        return (self.taps - 1) * self.dilation + 1

    def __str__(self) -> str:
        stride = f" stride {self.stride}" * (self.stride > 1)
        dilation = f" dilation {self.dilation}" * (self.dilation > 1)
        return f"{self.taps} along {self.axis}{stride}{dilation}"


class Namespace(Protocol):
    """The primitives. One that has no docstring here means what its namesake in `graph` does."""

    name: str  # of the operator's result, on tensors

    def __getattr__(self, name: str, /) -> Callable[..., Value]:
        """Each function in the table `ir.functions` is an attribute, as in `xp.exp(x)`."""

    def stage(self, x: Value, name: str, layout: Sequence[int] | None = None, /) -> Value:
        """Returns `x`. On tensors it is stored, as a stage with this suffix that users schedule.

        `layout` lists the axes to store, outermost first. It may leave out axes of extent 1.
        """

    def promote(self, operands: Sequence[Value], is_fractional: bool = False) -> list[Value]:
        """Casts the operands to their common type, which is a float if `is_fractional`."""

    def arange(self, count: Extent, /) -> Value:
        """Returns the positions 0, 1, ..., count - 1."""

    def pad(self, x: Value, widths: Widths, value: Scalar, /) -> Value:
        """Adds a border of `value`. A negative width crops."""

    def windows(self, x: Value, windows: Sequence[Window], /) -> Value:
        """Each window's axis becomes its positions, and a new last axis holds its taps."""

    def overlap_add(self, x: Value, windows: Sequence[Window], shape: Shape, /) -> Value:
        """The adjoint of `windows`: adds each tap back to where it came from in `shape`."""

    def center(self, x: Value, axes: Sequence[int], /) -> Value:
        """Returns the mean along `axes`, which stay with extent 1, accurate enough to subtract."""

    def contract(self, terms: Sequence[Term], result: Labels, /) -> Value:
        """Multiplies one or two terms, and sums over the labels that are not in `result`.

        Half-precision terms may give a float32, so the caller casts its final result.
        """

    def cast(self, x: Value, dtype: object, /) -> Value: ...
    def where(self, condition: Value, a: Value, b: Value, /) -> Value: ...
    def reshape(self, x: Value, shape: Sequence[Extent], /) -> Value: ...
    def transpose(self, x: Value, axes: Sequence[int], /) -> Value: ...
    def broadcast_to(self, x: Value, shape: Sequence[Extent], /) -> Value: ...
    def strided_slice(self, x: Value, key: tuple[slice, ...], /) -> Value: ...
    def concatenate(self, parts: Sequence[Value], axis: int, /) -> Value: ...
    def gather(self, x: Value, indices: Sequence[Value], axis: int, /) -> Value: ...
    def sum(self, x: Value, axes: Sequence[int], keepdims: bool, /) -> Value: ...
    def max(self, x: Value, axes: Sequence[int], keepdims: bool, /) -> Value: ...
