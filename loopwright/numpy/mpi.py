"""MPI communication for arrays and pytrees (nested lists, tuples, dicts and dataclasses).

Everything works under `lw.jit` and under `lw.grad`, where the objective is the sum of all ranks'
losses. A pytree travels as one message per dtype, so it must have the same structure on every rank.
A dict may be filled in any order if its keys can be sorted. Without MPI there is one rank.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph import collectives
from loopwright.graph.collectives import rank, size
from loopwright.graph.ir.node import Value
from loopwright.numpy._core.arrays import NUMBERS, BaseArray, as_result
from loopwright.numpy._core.operands import UnsupportedError, operand, static
from loopwright.numpy._core.pytrees import flatten

__all__ = ["all_reduce", "broadcast", "gather", "rank", "recv", "send", "size"]


def all_reduce(x: Any, op: str = "sum") -> Any:
    """Returns the elementwise "sum", "mean", "max" or "min" over all ranks, on every rank."""
    for leaf in flatten(x)[0]:  # check everything before sending anything
        collectives.check_reduction(op, _value(leaf).dtype)
    return _exchanged(x, lambda message: collectives.all_reduce(message, op))


def broadcast(x: Any, root: int = 0) -> Any:
    """Returns rank `root`'s `x` on every rank. Elsewhere `x` only gives the shapes and dtypes."""
    return _exchanged(x, lambda message: collectives.broadcast(message, static(root, "a rank")))


def gather(x: Any, root: int | None = None) -> Any:
    """Stacks every rank's `x` along a new first axis. Given a `root`, other ranks get zeros."""
    return _exchanged(x, lambda message: collectives.gather(message, static(root, "a rank")))


def send(x: Any, to: int) -> None:
    """Sends `x` without waiting. Messages from one rank to another arrive in order."""
    for _, message in _messages(list(map(_value, flatten(x, sorts_keys=True)[0]))):
        collectives.send(message, static(to, "a rank"))


def recv(like: Any, source: int) -> Any:
    """Returns the next message from `source`, which must match `like` in structure and types."""
    return _exchanged(like, lambda message: collectives.recv(message, static(source, "a rank")))


def _exchanged(tree: Any, exchange: Callable[[Value], Value]) -> Any:
    """Packs `tree` into messages, calls `exchange` on each, and unpacks the answers."""
    leaves, build = flatten(tree, sorts_keys=True)
    values = list(map(_value, leaves))
    results: dict[int, Value] = {}
    for positions, message in _messages(values):
        answer, start = exchange(message), 0
        if len(positions) == 1:
            results[positions[0]] = answer
            continue
        for n in positions:
            end = start + math.prod(values[n].shape)
            part = G.slice_along(answer, answer.ndim - 1, start, end)
            results[n], start = G.reshape(part, (*answer.shape[:-1], *values[n].shape)), end
    return build(as_result(_own(results[n])) for n in range(len(values)))


def _messages(values: Sequence[Value]) -> Iterator[tuple[list[int], Value]]:
    """Yields (positions, message) for each dtype. A lone array keeps its shape, to be checked."""
    for dtype in dict.fromkeys(x.dtype for x in values):
        positions = [n for n, x in enumerate(values) if x.dtype == dtype]
        if len(positions) == 1:
            yield positions, values[positions[0]]
        else:
            flat = [G.reshape(values[n], values[n].size) for n in positions]
            yield positions, G.concatenate(flat)


def _value(leaf: Any) -> Value:
    try:
        if type(leaf) in NUMBERS or isinstance(leaf, BaseArray | np.ndarray | np.generic):
            return operand(leaf)
    except UnsupportedError:
        pass
    raise LoopwrightError(f"a message is made of arrays of real numbers or bools, got {leaf!r}.")


def _own(value: Value) -> Value:
    """Copies a known value, since the user may write it while a tape still holds the message."""
    return value.copy() if isinstance(value, np.ndarray) else value
