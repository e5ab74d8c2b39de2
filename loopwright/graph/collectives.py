"""Communication among the ranks of an MPI job, as operations with derivatives.

The objective is the sum of all ranks' losses, so all ranks must take the same derivatives. Each
derivative communicates even where it is zero here, since it may not be zero elsewhere.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.distributed.ranks import world
from loopwright.graph.ir.effects import perform
from loopwright.graph.ir.node import (
    Array,
    Operand,
    Type,
    Value,
    as_value,
    is_float,
    is_symbolic,
    type_of,
)
from loopwright.graph.ir.tracers import Tangents
from loopwright.graph.ops import pointwise as p
from loopwright.graph.ops.views import strided_slice

__all__ = ["all_reduce", "broadcast", "gather", "rank", "recv", "send", "size"]

_OPS = ("sum", "mean", "max", "min")


def rank() -> int:
    """The number of this process, from 0."""
    return world().rank


def size() -> int:
    """How many ranks there are."""
    return world().size


def all_reduce(x: Operand, op: str = "sum") -> Value:
    """The "sum", "mean", "max" or "min" of each element over all ranks, on each of them."""
    value = as_value(x)
    check_reduction(op, value.dtype)
    return _AllReduce(type_of(value), op).of(value)


def broadcast(x: Operand, root: int = 0) -> Value:
    """The `x` of rank `root`, on every rank. On the others, `x` gives only the shape and dtype."""
    value = as_value(x)
    return _Broadcast(type_of(value), _valid_rank(root, "root")).of(value)


def gather(x: Operand, root: int | None = None) -> Value:
    """The `x` of each rank, along a new first axis. Given a `root`, the other ranks get zeros."""
    value = as_value(x)
    stacked = Type((size(), *value.shape), value.dtype)
    return _Gather(stacked, None if root is None else _valid_rank(root, "root")).of(value)


def send(x: Operand, to: int) -> None:
    """Sends `x` to rank `to` without waiting. Messages between two ranks arrive in order."""
    value = as_value(x)
    _Send(Type((), value.dtype), _valid_rank(to, "to")).of(value)


def recv(like: Operand, source: int) -> Value:
    """Returns the next message from rank `source`. It must have the shape and dtype of `like`."""
    value = as_value(like)
    return _Recv(type_of(value), _valid_rank(source, "source")).of(value)


def check_reduction(op: Any, dtype: np.dtype[Any]) -> None:
    if not isinstance(op, str) or op not in _OPS:
        raise LoopwrightError(f"op must be one of {', '.join(_OPS)}, got {op!r}.")
    if (op == "mean" and not is_float(dtype)) or (op == "sum" and dtype.kind == "b"):
        raise LoopwrightError(f"all_reduce has no {op} of {dtype.name}. Cast it first.")


def _valid_rank(given: Any, name: str) -> int:
    if not (isinstance(given, numbers.Integral) and 0 <= int(given) < size()):
        raise LoopwrightError(f"{name} must be a rank from 0 to {size() - 1}, got {given!r}.")
    return int(given)


@dataclass(eq=False, repr=False)
class _Collective:
    """A collective call, with one operand and one result. `option` is its op, root or peer."""

    result: Type
    option: Any
    has_effects = True
    serial = 0

    @property
    def types(self) -> tuple[Type]:
        return (self.result,)

    def of(self, x: Value) -> Value:
        if is_symbolic(x.shape):
            raise LoopwrightError(f"{self} needs a fixed shape, got {x.shape}.")
        return perform(self, [x])[0]

    def __call__(self, x: Array) -> Sequence[Array]:
        return [self.run(x)]

    def jvp(self, tangents: Tangents, operands: Sequence[Value], results: Any) -> Tangents:
        (t,), (x,) = tangents, operands
        return [self.forward(zeros_like(x) if t is None else t, x, results[0])]

    def vjp(
        self, cotangents: Tangents, operands: Sequence[Value], results: Any, wanted: Any
    ) -> Tangents:
        (g,), (out,) = cotangents, results
        return [self.backward(zeros_like(out) if g is None else g, operands[0], out)]

    def run(self, x: Array) -> Array:
        raise NotImplementedError

    def forward(self, t: Value, x: Value, out: Value) -> Value:
        return self.of(t)

    def backward(self, g: Value, x: Value, out: Value) -> Value | None:
        raise NotImplementedError


class _AllReduce(_Collective):
    def run(self, x: Array) -> Array:
        return world().all_reduce(x, self.option)

    def forward(self, t: Value, x: Value, out: Value) -> Value:
        if self.option in ("sum", "mean"):
            return self.of(t)
        return all_reduce(p.multiply(t, _share(x, out)))

    def backward(self, g: Value, x: Value, out: Value) -> Value:
        if self.option in ("sum", "mean"):
            return self.of(g)
        return p.multiply(all_reduce(g), _share(x, out))

    def __repr__(self) -> str:
        return f"all_reduce {self.option}"


def _share(x: Value, out: Value) -> Value:
    """Returns this rank's share of the derivative of a max or min. Ranks that tie split it."""
    wins = p.cast(p.equal(x, out), "int32")
    return p.divide(p.cast(wins, x.dtype), p.cast(all_reduce(wins), x.dtype))


class _Broadcast(_Collective):
    def run(self, x: Array) -> Array:
        return world().broadcast(x, self.option)

    def backward(self, g: Value, x: Value, out: Value) -> Value | None:
        total = all_reduce(g)
        return total if rank() == self.option else None

    def __repr__(self) -> str:
        return f"broadcast from {self.option}"


class _Gather(_Collective):
    def run(self, x: Array) -> Array:
        return world().gather(x, self.option)

    def backward(self, g: Value, x: Value, out: Value) -> Value:
        total = all_reduce(g) if self.option is None else broadcast(g, self.option)
        return strided_slice(total, rank())

    def __repr__(self) -> str:
        return f"gather to {'all' if self.option is None else self.option}"


class _Send(_Collective):
    """The call behind `send`. It returns a dummy zero, to keep it on a tape or in a graph."""

    def run(self, x: Array) -> Array:
        world().send(x, self.option)
        return np.zeros((), x.dtype)

    def backward(self, g: Value, x: Value, out: Value) -> Value:
        return recv(zeros_like(x), self.option)

    def __repr__(self) -> str:
        return f"send to {self.option}"


class _Recv(_Collective):
    def run(self, x: Array) -> Array:
        return world().recv(self.result, self.option)

    def backward(self, g: Value, x: Value, out: Value) -> None:
        send(g, self.option)

    def __repr__(self) -> str:
        return f"recv from {self.option}"
