"""Defines `te.scan`, which computes a recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loopwright.dtypes import INDEX
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Axis, are_same, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Compute, Placeholder, Scan, Tensor, copy_of, operations
from loopwright.te.tensors import valid_name

Tensors = Tensor | Sequence[Tensor]


def scan(
    init: Tensors,
    update: Tensors,
    state: Tensors,
    inputs: Tensors | None = None,
    name: str = "scan",
    tag: str = "",
) -> Any:
    """Defines a recurrence along dimension 0, which is time. Given lists, it returns a tuple.

    The first rows are `init`. Each later row t is row t of `update`, which reads the rows before t
    through the placeholder `state`. `inputs` is accepted for TVM's sake, and ignored.
    """
    inits, updates, states = map(_listed, (init, update, state))
    if not len(inits) == len(updates) == len(states):
        raise LoopwrightError(f"{name} needs as many inits as updates and states.")
    for start, step, held in zip(inits, updates, states, strict=True):
        _require_matching(start, step, held, name)
        pairs = (start, inits[0]), (held, states[0])
        if any(x.extents[0] is not y.extents[0] for x, y in pairs):
            raise LoopwrightError(f"the inits of {name} need one length, and so do its states.")
    if len(set(states)) < len(states):
        raise LoopwrightError(f"{name} is given one state twice.")

    first = inits[0].extents[0]
    time = Axis(INDEX, "t", first, Linear.of(states[0].extents[0] - first).expr(), True)
    if (as_int(time.extent) or 0) < 0:
        raise LoopwrightError(f"{inits[0].name} has more rows than the state {states[0].name}.")
    starts = tuple(copy_of(start, name) for start in inits)
    steps = tuple(
        x if _is_own(x, updates) else copy_of(x, f"{name}.next").output(0) for x in updates
    )
    op = Scan(valid_name(name), (time,), (), starts, states, steps, tag=tag)
    _require_valid_body(op, inits)
    return op.outputs if len(states) > 1 else op.output(0)


def _listed(given: Tensors) -> tuple[Tensor, ...]:
    tensors = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise LoopwrightError(f"te.scan takes tensors, or lists of them, got {given!r}.")
    return tensors


def _is_own(update: Tensor, updates: Sequence[Tensor]) -> bool:
    """Whether `update` comes from a `Compute` whose outputs each appear once in `updates`."""
    return isinstance(update.op, Compute) and all(updates.count(x) == 1 for x in update.op.outputs)


def _require_matching(init: Tensor, update: Tensor, state: Tensor, name: str) -> None:
    if not isinstance(state.op, Placeholder) or not state.ndim:
        raise LoopwrightError(f"the state of {name} must be a placeholder with a time dimension.")
    for tensor, skipped in ((init, 1), (update, 0)):
        is_alike = tensor.type is state.type and tensor.ndim == state.ndim
        if not is_alike or not are_same(tensor.extents[skipped:], state.extents[skipped:]):
            raise LoopwrightError(f"in {name}, {tensor!r} does not match the state, {state!r}.")


def _require_valid_body(op: Scan, inits: Sequence[Tensor]) -> None:
    length = op.states[0].extents[0]
    for inner in op.body_ops:
        if not isinstance(inner, Compute) or not inner.axis or inner.axis[0].extent is not length:
            raise LoopwrightError(
                f"{inner.name} lies between the state of {op.name} and its update, so it must be a "
                f"te.compute whose dimension 0 is time, of extent {length}."
            )
    timed = {*op.body_ops, *(state.op for state in op.states)}
    if early := [x for x in operations(init.op for init in inits) if x in timed]:
        raise LoopwrightError(f"the init of {op.name} reads {early[0].name}, which comes after it.")
