"""Reconciles symbolic extents that PyTorch's guards make equal, but whose forms differ."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from torch import fx

from loopwright import graph as G
from loopwright.bridges.torch.symbols import SymbolTable
from loopwright.graph.ops.views import with_shape
from loopwright.ir.sizes import Dim


def reconciled(
    arguments: Any, pair: tuple[Dim, Dim], traced: Container[Dim], table: SymbolTable
) -> Any | None:
    """Returns an operator's arguments with one extent of `pair` replaced, or None if none can be.

    PyTorch accepted the operator, so its guards say that the two are equal, or that one is 1. The
    `traced` extents of the results are kept if possible.
    """
    tensors: list[Any] = []
    fx.node.map_aggregate(arguments, tensors.append)
    present = {n for x in tensors for n in getattr(x, "shape", ())}
    orders: Sequence[tuple[Dim, Dim]] = pair, pair[::-1]
    for old, new in sorted(orders, key=lambda x: (type(x[0]) is int, x[0] in traced)):
        if old in present and old != 1:
            if table.first_value(old) == 1:
                return _replaced(arguments, old, 1)
            if table.first_value(old) == table.first_value(new):
                return _replaced(arguments, old, new)
    return None


def _replaced(arguments: Any, old: Dim, new: Dim) -> Any:
    def replace(x: Any) -> Any:
        if old not in getattr(x, "shape", ()):
            return x
        shape = tuple(new if n == old else n for n in x.shape)
        return G.reshape(x, shape) if new == 1 else with_shape(x, shape)

    return fx.node.map_aggregate(arguments, replace)
