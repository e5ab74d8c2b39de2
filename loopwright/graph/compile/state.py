"""Compiles a graph whose outputs come back as inputs, with those kept inside the executable.

A cache that grows, `present = concatenate(past, new)`, becomes a buffer with room to spare:

    buffer = dynamic_update_slice(buffer, new, at the length of past)
    present = buffer[: the length of past and new]

The update is in place, so a step costs what it adds.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.graph.compile.compiling import CompileOptions, cached, code_of
from loopwright.graph.compile.memory import Liveness
from loopwright.graph.compile.planning import ExecutionPlan
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.node import Node, Value, as_node, input, type_of
from loopwright.graph.ir.replaying import replay, upstream
from loopwright.graph.ops.moves import CONCATENATE, concatenate
from loopwright.graph.ops.sizes import requiring
from loopwright.graph.ops.updates import dynamic_update_slice
from loopwright.graph.ops.views import with_shape
from loopwright.graph.passes import without_checks
from loopwright.graph.runtime.executable import GraphCode
from loopwright.graph.runtime.state import Slot, StatefulExecutable
from loopwright.ir.sizes import Symbol, size_of, symbols_in


def compile_with_state(graph: Dataflow, state: Any, options: CompileOptions) -> StatefulExecutable:
    pairs = _pairs(graph, state)

    def code() -> tuple[GraphCode, list[Slot]]:
        slots = [Slot(x, y, type_of(graph.inputs[x])) for x, y in pairs.items()]
        if (appending := _appending(graph, slots, options)) is not None:
            return code_of(appending[0], options), appending[1]
        return code_of(ExecutionPlan.of(graph, options.target), options), slots

    made, slots = cached(graph, options, ("state", pairs), code)
    return StatefulExecutable(graph, options.loaded(made), slots)


def _pairs(graph: Dataflow, state: Any) -> dict[str, str]:
    """Returns the output for each input. In both names, a * stands for the same text."""
    if not isinstance(state, Mapping) or not all(type(x) is str for x in (*state, *state.values())):
        raise LoopwrightError(f"state must map the names of inputs to outputs, got {state!r}.")
    pairs: dict[str, str] = {}
    for pattern, output in state.items():
        before, star, after = pattern.partition("*")
        form = re.compile(f"{re.escape(before)}({'.*' * bool(star)}){re.escape(after)}", re.DOTALL)
        if not (found := list(filter(None, map(form.fullmatch, graph.inputs)))):
            listed = ", ".join(graph.inputs)
            raise LoopwrightError(f"there is no input {pattern!r}. The inputs are: {listed}.")
        pairs |= {x[0]: output.replace("*", x[1], 1) if star else output for x in found}
    for name, output in pairs.items():
        if output not in graph.outputs or list(pairs.values()).count(output) > 1:
            raise LoopwrightError(f"the state {name} needs an output {output!r} of its own.")
        old, new = graph.inputs[name], graph.outputs[output]
        if (old.ndim, old.dtype) != (new.ndim, new.dtype):
            raise LoopwrightError(
                f"{output} is {type_of(new)}, so it cannot be {name}: {type_of(old)}."
            )
    return pairs


def _appending(
    graph: Dataflow, slots: list[Slot], options: CompileOptions
) -> tuple[ExecutionPlan, list[Slot]] | None:
    """Returns the plan that appends in place, or None if there is nothing to gain or no way."""
    bare = without_checks(graph)
    axes = {x.input: d for x in slots if (d := _growing_axis(bare, x)) is not None}
    slots = [x._replace(axis=axes.get(x.input), grown=graph.outputs[x.output].shape) for x in slots]
    growing = [x for x in slots if x.axis is not None]
    lengths = {(x.type.shape[axes[x.input]], x.grown[axes[x.input]]) for x in growing}
    if options.target.gpu or graph.effects or not axes or len(dict(lengths)) < len(lengths):
        return None
    inputs, values = dict(bare.inputs), dict[Node, Value]()
    updates: dict[str, Value] = {}
    for slot in growing:
        past, shape = bare.inputs[slot.input], list(slot.type.shape)
        d = axes[slot.input]
        shape[d] = size_of(Symbol(f"room_for_{shape[d].atom.name}"))
        inputs[slot.input] = input(slot.input, shape, past.dtype)
        values[past] = with_shape(inputs[slot.input], past.shape)

    def remade(roots: Sequence[Node]) -> list[Value]:
        """Rewrites nodes, and remembers all on the way, so that none is rewritten twice."""
        nodes = upstream(roots, values)
        values.update(zip(nodes, replay(nodes, values), strict=True))
        return [values[x] for x in roots]

    # Each cache is rewritten after those that its new rows depend on.
    order = {x: n for n, x in enumerate(bare.nodes)}
    for slot in sorted(growing, key=lambda x: order[bare.outputs[x.output]]):
        present, d = bare.outputs[slot.output], axes[slot.input]
        new = concatenate(remade(present.operands[1:]), d)
        starts = [slot.type.shape[d] * (n == d) for n in range(present.ndim)]
        updates[slot.output] = dynamic_update_slice(inputs[slot.input], new, starts)
        values[present] = with_shape(updates[slot.output], present.shape)
    made = remade([*bare.outputs.values(), *bare.kept])
    outputs = dict(zip(bare.outputs, made, strict=False)) | updates
    outputs = {name: requiring(x, graph.requirements) for name, x in outputs.items()}
    changed = Dataflow(
        list(inputs.values()), outputs, graph.name, list(map(as_node, made[len(outputs) :]))
    )
    plan = ExecutionPlan.of(changed, options.target)
    plan = plan._replace(updated={x.input: x.output for x in growing})
    if not all(x.target for x in plan.steps):
        return None
    owned = plan.updated_nodes
    reused = Liveness(plan.steps, {*owned, *owned.values()}, owned).reused
    return (plan, slots) if all(reused.get(new) is old for old, new in owned.items()) else None


def _growing_axis(graph: Dataflow, slot: Slot) -> int | None:
    """Returns the axis along which the output is the input and more, if its extent is a symbol."""
    past, present = graph.inputs[slot.input], graph.outputs[slot.output]
    if present.primitive is not CONCATENATE or present.operands[0] is not past:
        return None
    axis: int = present.params["axis"]
    others = symbols_in((*past.shape[:axis], *past.shape[axis + 1 :]))
    symbol = getattr(past.shape[axis], "atom", None)
    is_known = set(symbols_in(present.shape)) <= set(graph.sizes)
    return axis if isinstance(symbol, Symbol) and symbol not in others and is_known else None
