"""Works out the shape, strides and dtype of each node of an ATen graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.utils._sympy.functions import Max

from loopwright.bridges.torch import gpus
from loopwright.bridges.torch.layouts import CPU, DTYPES, Layout
from loopwright.bridges.torch.symbols import SYMBOLIC, SymbolTable, terms_in
from loopwright.graph.ir.node import as_list
from loopwright.ir.sizes import Dim, Size, Term


class Opaque(NamedTuple):
    """A value that only PyTorch can hold."""

    reason: str


class Scalar(NamedTuple):
    """A number that Python computes in each call. A subgraph takes it as a tensor."""

    layout: Layout


_FROM_DATA = Opaque("it takes or gives a number that depends on the data")


def _takes_as_size(user: fx.Node, node: fx.Node) -> bool:
    """Whether `user` takes `node` for an `int` of its schema, and not a `Scalar` or a `Tensor`."""
    parameters = user.target._schema.arguments if hasattr(user.target, "_schema") else []
    given = dict(zip((x.name for x in parameters), user.args, strict=False)) | user.kwargs
    integers = (given.get(x.name) for x in parameters if "int" in str(x.type))
    return any(node in as_list(x) for x in integers)


class Metadata(dict[fx.Node, Any]):
    """Maps each node to a `Layout`, an `Opaque`, a number, None, or a tuple of those.

    A number is a constant, a `Size` or a `Scalar`. Nodes must first be looked up in their order.
    """

    def __init__(self, table: SymbolTable) -> None:
        self.table = table
        self._first_users: dict[Term, fx.Node] = {}

    def __missing__(self, node: fx.Node) -> Any:
        value: Any = node.meta.get("val", ...)
        found = self._anything(value)
        if type(found) is Size and self._is_plain_integer(node, value.node.expr):
            found = Scalar(Layout((), (), torch.int64))
        if type(found) is Scalar and not all(map(self.is_number, node.all_input_nodes)):
            found = _FROM_DATA
        for term in terms_in(found):
            self._first_users.setdefault(term, node)
        self[node] = found
        return found

    def is_number(self, node: fx.Node) -> bool:
        return isinstance(self[node], int | float | Size | Scalar)

    def layout(self, node: fx.Node) -> Layout | None:
        """Returns the layout in which a subgraph takes the node, if it takes it as a tensor."""
        found = self[node]
        return found.layout if type(found) is Scalar else found if type(found) is Layout else None

    def device(self, node: fx.Node) -> torch.device:
        """Returns the device of a node's first tensor. A number is on the CPU."""
        found = self[node] if type(self[node]) is tuple else (self[node],)
        return next((x.device for x in found if type(x) is Layout), CPU)

    def adopt(self, node: fx.Node, extents: Iterable[tuple[Dim, Dim]]) -> None:
        """Takes (traced, converted) extents of a node, and lets the converted forms flow on.

        After two strides of 2, PyTorch has `(h + 3) // 4` and a graph `((h + 1) // 2 + 1) // 2`.
        A view from one to the other would keep a convolution from fusing with what follows.
        """
        for traced, own in extents:
            new = (x for x in terms_in(traced) if self._first_users.get(x) is node)
            if any(self.table.adopt(term, traced, own) for term in new):
                self.pop(node, None)

    def _is_plain_integer(self, node: fx.Node, expr: Any) -> bool:
        """Whether an integer is only computed with, as a seed is. A size could not be as large."""
        if self.table.is_of_extents(expr) or not all(map(self.is_number, node.all_input_nodes)):
            return False
        return not any(_takes_as_size(user, node) for user in node.users)

    def _anything(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, list | tuple):
            return tuple(map(self._anything, value))
        if value is None or type(value) in (*SYMBOLIC, bool, int, float):
            return self._number(value)
        return Opaque("it takes or gives something other than tensors and numbers")

    def _number(self, value: Any) -> Any:
        if (kind := SYMBOLIC.get(type(value))) is None:
            return value
        if not (expr := value.node.expr).free_symbols:
            return kind(expr)
        if not self.table.knows(expr):
            return _FROM_DATA
        if kind is int:
            return self.table.size(expr)
        return Scalar(Layout((), (), torch.float64 if kind is float else torch.bool))

    def _tensor(self, value: torch.Tensor) -> Layout | Opaque:
        if reason := gpus.obstacle(value.device):
            return Opaque(reason)
        if value.layout != torch.strided or value.is_nested or value.is_neg():
            return Opaque("a tensor is not a plain strided one")
        if value.dtype not in DTYPES:
            return Opaque(f"{value.dtype} is not supported")
        shape, strides = (tuple(map(self._number, x)) for x in (value.shape, value.stride()))
        if any(isinstance(n, Opaque) for n in shape + strides):
            return Opaque("a shape depends on the data")
        if any(x.op == "max" for x in terms_in(strides)):
            strides = self._strides_if_filled(value)
        return Layout(shape, strides, value.dtype, value.device)

    def _strides_if_filled(self, value: Any) -> tuple[Dim, ...]:
        """Returns the strides with n for each `max(1, n)`. They differ only for an empty tensor."""
        extents = [n.node.expr for n in value.shape if type(n) is torch.SymInt]
        plain = {Max(sympy.S.One, n): n for n in extents}  # type: ignore[no-untyped-call]
        return tuple(
            n if type(n) is int else self.table.size(n.node.expr.xreplace(plain))
            for n in value.stride()
        )
