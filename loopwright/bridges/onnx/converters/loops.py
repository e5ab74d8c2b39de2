"""Traces ONNX's Loop and Scan into the graph's loops. `control.py` has their converters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor
from loopwright.bridges.onnx.converters.operands import extent
from loopwright.bridges.onnx.program import NotStatic
from loopwright.bridges.onnx.tracing import Subgraph
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import as_node
from loopwright.graph.ops.sizes import CHECK
from loopwright.graph.passes.rewriting import known
from loopwright.ir.sizes import SizeMismatch

State = list[Tensor]


class _CanStop(Exception):
    """The body of a Loop computes its condition."""


def traced_scan(body: Subgraph, state: Sequence[Any], scanned: State) -> tuple[State, State]:
    def step(now: State, rows: State) -> tuple[State, State]:
        results = body.as_region(*now, *rows)
        return results[: len(now)], results[len(now) :]

    with _tracing():
        return G.scan(step, _nodes(state), _nodes(scanned))


def traced_loop(
    body: Subgraph, limit: Tensor, condition: Tensor, carried: Sequence[Any]
) -> tuple[Tensor, ...]:
    """Traces a Loop as a scan if it cannot stop early, and else as a while loop."""
    with _tracing():
        if limit is not None and _is_true(condition):
            try:
                return _counted(body, extent(G.maximum(limit, 0), "steps"), _nodes(carried), True)
            except _CanStop:
                pass
        return _conditional(body, limit, condition, _nodes(carried))


def _counted(body: Subgraph, length: Any, carried: State, is_checked: bool) -> tuple[Tensor, ...]:
    """Runs the body `length` times. If `is_checked`, its condition must be a constant true."""
    counter, test = body.program.inputs[:2]
    numbers = [np.zeros((), np.int64)] * (counter.name in body.program.last_reads)

    def step(state: State, _: None) -> tuple[State, State]:
        now, number = state[: len(carried)], state[len(carried) :]
        first = number[0] if number else None
        goes_on, *results = body.as_region(first, _shaped(np.array(True), test), *now)
        if is_checked and not _is_true(goes_on):
            raise _CanStop
        return [*results[: len(now)], *(n + 1 for n in number)], results[len(now) :]

    state, stacked = G.scan(step, [*carried, *_nodes(numbers)], length=length)
    return *state[: len(carried)], *stacked


def _conditional(
    body: Subgraph, limit: Tensor, condition: Tensor, carried: State
) -> tuple[Tensor, ...]:
    """Runs the loop. If it stacks rows, that only counts them, and a scan runs it again."""
    test, draws = body.program.inputs[1], body.tracer.draws if body.tracer else []

    def goes_on(state: State) -> Tensor:
        return state[1] if limit is None else state[1] & G.less(state[0], G.reshape(limit, ()))

    def step(state: State) -> State:
        results = body.as_region(state[0], _shaped(np.array(True), test), *state[2:])
        return [state[0] + 1, G.reshape(results[0], ()), *results[1 : len(state) - 1]]

    before, first = len(draws), [np.zeros((), np.int64), G.reshape(condition, ())]
    steps, _, *last = G.while_loop(goes_on, step, [*_nodes(first), *carried])
    if len(body.program.outputs) == 1 + len(carried):
        return tuple(last)
    if len(draws) > before:
        raise NotStatic("draws random numbers, and stacks a number of rows that depends on data")
    return _counted(body, G.as_size(steps, "steps"), carried, False)


@contextmanager
def _tracing() -> Iterator[None]:
    """A body may fail to trace and yet run, as it does when a step changes the rank of a value."""
    try:
        yield
    except SizeMismatch:
        raise
    except LoopwrightError as error:
        raise NotStatic(f"has a body that is not one graph ({error})") from error


def _nodes(values: Sequence[Any]) -> State:
    """Makes nodes even of constants, so that no loop runs while the model is imported."""
    if any(x is None or isinstance(x, list) for x in values):
        raise NotStatic("carries a value that is not a tensor")
    return list(map(as_node, values))


def _is_true(x: Tensor) -> bool:
    node = as_node(x)
    array = known(node.operands[0] if node.primitive is CHECK else node)
    return array is not None and array.size == 1 and bool(array.item())


def _shaped(x: Tensor, declared: Any) -> Tensor:
    return G.reshape(x, [1] * len(declared.shape or ()))
