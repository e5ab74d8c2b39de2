"""Works out the shape, strides and dtype of each node of an ATen graph, for concrete sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sympy import sympify
from torch import fx

from loopwright import dtypes
from loopwright.graph.ir.node import Shape

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = {getattr(torch, name): dtypes.parse(name).numpy for name in _NAMES.split()}

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Layout(NamedTuple):
    """The shape, strides and dtype of a tensor that graphs support. Strides count elements."""

    shape: Shape
    strides: Shape
    torch_dtype: torch.dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.torch_dtype]

    @property
    def order(self) -> list[int]:
        """The axes in memory order, outermost first. Those of extent 1 are not moved."""
        long = [d for d, n in enumerate(self.shape) if n > 1 and self.is_dense]
        moved = dict(zip(long, sorted(long, key=lambda d: -self.strides[d]), strict=True))
        return [moved.get(d, d) for d in range(len(self.shape))]

    @property
    def stored_shape(self) -> Shape:
        """The shape with its axes in memory order."""
        return tuple(self.shape[d] for d in self.order)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a block of memory, with no gaps and no overlaps."""
        steps = sorted((s, n) for s, n in zip(self.strides, self.shape, strict=True) if n > 1)
        return all(s == math.prod(n for _, n in steps[:d]) for d, (s, _) in enumerate(steps))

    def packed(self) -> Layout:
        """Returns this layout if it is dense, and otherwise the row-major one."""
        strides = tuple(math.prod(self.shape[d + 1 :]) for d in range(len(self.shape)))
        return self if self.is_dense else self._replace(strides=strides)


class Opaque(NamedTuple):
    """A value that only PyTorch can hold."""

    reason: str


class SymbolSource(NamedTuple):
    """Where a symbolic size gets its value: from an argument, or from its size or stride."""

    position: int
    method: str | None = None
    axis: int = 0

    def read(self, arguments: Sequence[Any]) -> Any:
        given = arguments[self.position]
        return given if self.method is None else getattr(given, self.method)(self.axis)


def symbols(graph: fx.Graph) -> dict[Any, SymbolSource]:
    """Returns each symbolic expression that a call's arguments give a value, with its source."""
    examples: list[Any] = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    found: dict[Any, SymbolSource] = {}
    for position, value in enumerate(examples):
        is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
        parts = itertools.product(("size", "stride"), range(value.ndim if is_strided else 0))
        for source in (SymbolSource(position), *(SymbolSource(position, *x) for x in parts)):
            if type(item := source.read(examples)) in _SYMBOLIC and item.node.expr.free_symbols:
                found.setdefault(item.node.expr, source)
    return found


def infer_metadata(graph: fx.Graph, known: Mapping[Any, Any]) -> dict[fx.Node, Any]:
    """Maps each node to a `Layout`, an `Opaque`, a number, None, or a tuple of those."""
    numbers = {symbol: sympify(value) for symbol, value in known.items()}
    solved: dict[Any, Any] = {}

    def scalar(value: Any) -> Any:
        if type(value) not in _SYMBOLIC:
            return value
        if (expr := value.node.expr) not in solved:
            solved[expr] = expr.xreplace(numbers)
        if solved[expr].free_symbols:
            return Opaque("it takes or gives a number that depends on the data")
        return _SYMBOLIC[type(value)](solved[expr])

    def tensor(value: torch.Tensor) -> Layout | Opaque:
        if not value.is_cpu:
            return Opaque(f"a tensor is on {value.device.type}, not on the CPU")
        if value.layout != torch.strided or value.is_nested or value.is_neg():
            return Opaque("a tensor is not a plain strided one")
        if value.dtype not in DTYPES:
            return Opaque(f"{value.dtype} is not supported")
        shape, strides = (tuple(map(scalar, sizes)) for sizes in (value.shape, value.stride()))
        if any(isinstance(n, Opaque) for n in shape + strides):
            return Opaque("a shape depends on the data")
        return Layout(shape, strides, value.dtype)

    def anything(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return tensor(value)
        if isinstance(value, list | tuple):
            return tuple(map(anything, value))
        if value is None or type(value) in (*_SYMBOLIC, bool, int, float):
            return scalar(value)
        return Opaque("it takes or gives something other than tensors and numbers")

    return {node: anything(node.meta.get("val", ...)) for node in graph.nodes}
