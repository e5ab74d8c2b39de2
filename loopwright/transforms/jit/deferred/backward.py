"""Builds the backward pass of a recorded tape as graph nodes, once for each distinct tape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from loopwright.graph.autodiff.modes import Entry, Tape, pulled_back
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.ir.dataflow import upstream
from loopwright.graph.ir.node import Node, Value, as_node
from loopwright.graph.ir.tracers import Tracer
from loopwright.numpy._core.tracing import Deferred, Recorder
from loopwright.transforms.jit.deferred.segments import key_of


def is_flat(tape: Tape, cotangents: Sequence[Value]) -> bool:
    """Whether the backward pass involves no outer differentiation and no call with its own rule."""
    return Tracer not in map(type, cotangents) and not any(
        entry and (entry[4] is None or type(entry[2]) is Tracer) for entry in tape.entries
    )


def backward_nodes(
    recorder: Recorder,
    node_of: Callable[[Value], Node],
    memo: dict[Hashable, Any],
    tape: Tape,
    outputs: Sequence[Value],
    cotangents: Sequence[Value],
    inputs: Sequence[Tracer],
) -> Sequence[Node]:
    """Returns the cotangents of `inputs` as nodes, from `memo` if an equal tape has been seen.

    That is safe because the derivative rules see only nodes, so they cannot depend on values.
    """
    positions, seeds = tape.unwrapped(outputs)[1], list(map(node_of, cotangents))
    key: list[Hashable] = [
        Tape,
        *positions,
        *seeds,
        *[(x.payload, x.shape, x.dtype) for x in inputs],
    ]
    entries: list[Entry | None] = []
    for entry in tape.entries:
        if entry is None:
            key.append(None)
        else:
            rule, payloads, result, operands, params = entry
            if type(result) is Deferred and result.value is None and result.recorder is recorder:
                node, nodes = result.node, result.node.operands
            else:
                node, nodes = node_of(result), tuple(map(node_of, operands))
                key += rule, nodes, key_of(params)
            key += node, *payloads
            entry = rule, payloads, node, nodes, params
        entries.append(entry)
    if (found := memo.get(whole := tuple(key))) is None:
        totals = pulled_back(entries, positions, seeds, is_last=True)
        found = [
            as_node(totals[x.payload] if x.payload in totals else zeros_like(x)) for x in inputs
        ]
        memo.update(
            dict.fromkeys(upstream(found))
        )  # so that they count towards the memo's size limit
        found = memo.setdefault(whole, found)
    return found  # type: ignore[no-any-return]
