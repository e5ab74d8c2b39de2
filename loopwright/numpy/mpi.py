"""Communication among the ranks of an MPI job, for arrays and for nests of them.

All of it works under `lw.grad`, where the objective is the sum of all ranks' losses, and under
`lw.jit`. The arrays of a nest travel as one message for each dtype, so all ranks must nest them
alike, though a dict may have keys that sort in any order. Without MPI there is one rank.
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
    """The "sum", "mean", "max" or "min" of each element over all ranks, on each of them."""
    for leaf in flatten(x)[0]:  # before any part is on its way
        collectives.check_reduction(op, _value(leaf).dtype)
    return _exchanged(x, lambda message: collectives.all_reduce(message, op))


def broadcast(x: Any, root: int = 0) -> Any:
    """The `x` of rank `root`, on every rank. On the others, `x` gives only shapes and dtypes."""
    return _exchanged(x, lambda message: collectives.broadcast(message, static(root, "a rank")))


def gather(x: Any, root: int | None = None) -> Any:
    """Each array of each rank, along a new first axis. Given a `root`, the others get zeros."""
    return _exchanged(x, lambda message: collectives.gather(message, static(root, "a rank")))


def send(x: Any, to: int) -> None:
    """Sends `x` without waiting. Messages from one rank to another arrive in order."""
    for _, message in _messages(list(map(_value, flatten(x, sorts_keys=True)[0]))):
        collectives.send(message, static(to, "a rank"))


def recv(like: Any, source: int) -> Any:
    """What rank `source` sends next, which must have the nesting, shapes and dtypes of `like`."""
    return _exchanged(like, lambda message: collectives.recv(message, static(source, "a rank")))


def _exchanged(tree: Any, exchange: Callable[[Value], Value]) -> Any:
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
    """An array that is alone of its dtype keeps its shape, so that ranks can compare it."""
    for dtype in dict.fromkeys(x.dtype for x in values):
        positions = [n for n, x in enumerate(values) if x.dtype == dtype]
        if len(positions) == 1:
            yield positions, values[positions[0]]
        else:
            yield (
                positions,
                G.concatenate([G.reshape(values[n], values[n].size) for n in positions]),
            )


def _value(leaf: Any) -> Value:
    try:
        if type(leaf) in NUMBERS or isinstance(leaf, BaseArray | np.ndarray | np.generic):
            return operand(leaf)
    except UnsupportedError:
        pass
    raise LoopwrightError(f"a message is made of arrays of real numbers or bools, got {leaf!r}.")


def _own(value: Value) -> Value:
    """A tape may hold the message, so an array that its owner may write is not a part of it."""
    return value.copy() if isinstance(value, np.ndarray) else value
