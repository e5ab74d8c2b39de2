"""Converters for branches, loops, sequences and optionals."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.bridges.common.tensors import Tensor, require
from loopwright.bridges.onnx.converters.loops import traced_loop, traced_scan
from loopwright.bridges.onnx.converters.operands import Ints, extents, number
from loopwright.bridges.onnx.converters.registry import Assume, converts
from loopwright.bridges.onnx.program import NotStatic, ValueInfo
from loopwright.bridges.onnx.tracing import Subgraph
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import INPUT, Kind
from loopwright.graph.ir.replaying import replay, upstream
from loopwright.ir.sizes import equal, estimate, size_of
from loopwright.ops.definitions.arguments import one_axis


@converts("If")
def branch(
    condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph, assume: Assume
) -> tuple[Any, ...]:
    if isinstance(condition, G.Node):
        try:
            return tuple(G.cond(condition, then_branch.as_region, else_branch.as_region))
        except (LoopwrightError, NotStatic) as error:
            # As in "squeeze if the extent is 1", a test of sizes may choose between two ranks.
            if (usual := _likely_value(condition)) is None:
                raise NotStatic(f"has branches that are not one graph ({error})") from error
            assume(equal(G.as_size(condition, "condition"), int(number(usual))))
            condition = usual
    return then_branch() if number(condition) else else_branch()


def _likely_value(x: G.Node) -> Tensor:
    """Returns `x` at likely sizes, or None if it depends on more than sizes."""
    nodes = upstream([x])
    if any(node.kind in (Kind.HOST, Kind.CONTROL) or node.primitive is INPUT for node in nodes):
        return None
    return replay([x], {}, sizes={s: estimate(size_of(s)) for y in nodes for s in y.symbols})[0]


@converts("Loop")
def loop(
    limit: Tensor = None, condition: Tensor = None, *carried: Any, body: Subgraph
) -> tuple[Any, ...]:
    count, iterations = len(carried), []
    require(
        len(body.program.outputs) > count, f"its body must give a condition and {count} values."
    )
    goes_on = np.array(True) if condition is None else condition
    if body.tracer:
        return traced_loop(body, limit, goes_on, carried)
    for n in itertools.count() if limit is None else range(number(limit)):
        if not number(goes_on):
            break
        goes_on, *results = body(np.array(n, np.int64), goes_on, *carried)
        carried = tuple(results[:count])
        iterations.append(results[count:])
    return *carried, *_stacked(iterations, body.program.outputs[1 + count :])


@converts("Scan", since=9)
def scan(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> tuple[Any, ...]:
    def layouts(values: Sequence[Tensor], axes: Ints, directions: Ints) -> Any:
        require({*(directions or ())} <= {0, 1}, f"a direction must be 0 or 1, got {directions}.")
        steps = [-1 if x else 1 for x in directions or [0] * len(values)]
        return zip(values, axes or [0] * len(values), steps, strict=True)

    require(0 < num_scan_inputs <= len(operands), f"num_scan_inputs is {num_scan_inputs}.")
    count = len(operands) - num_scan_inputs
    given = layouts(operands[count:], scan_input_axes, scan_input_directions)
    scanned = [G.moveaxis(x, axis, 0)[::step] for x, axis, step in given]
    state, stacked = (traced_scan if body.tracer else _run_scan)(body, operands[:count], scanned)
    made = layouts(stacked, scan_output_axes, scan_output_directions)
    return *state, *(G.moveaxis(x[::step], 0, axis) for x, axis, step in made)


def _run_scan(
    body: Subgraph, state: Sequence[Tensor], scanned: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    require(len({len(x) for x in scanned}) == 1, "its scanned inputs differ in length.")
    count, iterations = len(state), []
    for n in range(len(scanned[0])):
        results = body(*state, *(x[n, ...] for x in scanned))
        state = results[:count]
        iterations.append(results[count:])
    return state, _stacked(iterations, body.program.outputs[count:])


def _stacked(iterations: Sequence[Sequence[Tensor]], outputs: Sequence[ValueInfo]) -> list[Tensor]:
    """Stacks each output over the iterations. If none ran, its declared type gives its shape."""
    if iterations:
        return [np.stack(column) for column in zip(*iterations, strict=True)]
    return [
        np.empty(
            [0, *(n if isinstance(n, int) else 0 for n in x.shape or ())], x.dtype or "float32"
        )
        for x in outputs
    ]


@converts("SequenceMap")
def sequence_map(first: list[Tensor], *others: Any, body: Subgraph) -> tuple[Any, ...]:
    columns = [x if isinstance(x, list) else [x] * len(first) for x in (first, *others)]
    require(all(len(x) == len(first) for x in columns), "its sequences differ in length.")
    iterations = [body(*row) for row in zip(*columns, strict=True)]
    return tuple([results[n] for results in iterations] for n in range(len(body.program.outputs)))


# A sequence is a plain list, and an empty optional is None, so neither needs its declared type.
converts("SequenceEmpty")(lambda dtype=None: [])
converts("SequenceConstruct")(lambda *tensors: list(tensors))
converts("SequenceLength")(lambda sequence: np.array(len(sequence), np.int64))
converts("Optional")(lambda x=None, type=None: x)
converts("OptionalHasElement")(lambda x=None: np.array(x is not None))


def _position(position: Tensor, sequence: list[Tensor], last: int) -> int:
    n = last if position is None else int(number(position))
    require(-len(sequence) <= n <= last, f"position {n} is outside {len(sequence)} tensors.")
    return n + len(sequence) if n < 0 else n


@converts("SequenceAt")
def sequence_at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_position(position, sequence, len(sequence) - 1)]


@converts("SequenceInsert")
def sequence_insert(sequence: list[Tensor], x: Tensor, position: Tensor = None) -> list[Tensor]:
    n = _position(position, sequence, len(sequence))
    return [*sequence[:n], x, *sequence[n:]]


@converts("SequenceErase")
def sequence_erase(sequence: list[Tensor], position: Tensor = None) -> list[Tensor]:
    n = _position(position, sequence, len(sequence) - 1)
    return [*sequence[:n], *sequence[n + 1 :]]


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: bool) -> Tensor:
    return (G.stack if new_axis else G.concatenate)(sequence, axis)


@converts("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor = None, *, axis: int, keepdims: bool
) -> list[Tensor]:
    extent, sizes = x.shape[one_axis(axis, x.ndim)], [1] if split is None else extents(split)
    if split is None or not split.ndim:
        if type(extent) is not int or type(sizes[0]) is not int:
            raise NotStatic("gives a sequence whose length is only known at run time")
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    parts = G.split(x, sizes, axis)
    return parts if keepdims or split is not None else [G.squeeze(part, axis) for part in parts]


@converts("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    require(x is not None, "the optional is empty.")
    return x
