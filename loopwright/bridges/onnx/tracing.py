"""Applies steps to values. Nodes give nodes, and arrays give arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from loopwright.bridges.onnx.files import frozen
from loopwright.bridges.onnx.operators.table import NotStatic
from loopwright.bridges.onnx.program import Body, Step, Stream, Subgraph, Template
from loopwright.errors import LoopwrightError

Scope = MutableMapping[str, Any]
Enter = Callable[[Body, Scope], tuple[Any, ...]]
"""Gives the outputs of a body, from a scope that holds its inputs."""

# What a converter or NumPy raises when a damaged model gives it operands of the wrong form.
_MISFITS = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


def scope_of(body: Body, arguments: Sequence[Any], outer: Mapping[str, Any]) -> dict[str, Any]:
    if len(arguments) != len(body.inputs):
        raise LoopwrightError(f"its body takes {len(body.inputs)} inputs, not {len(arguments)}.")
    captured = {name: outer[name] for name in body.captures}
    given = {x.name: value for x, value in zip(body.inputs, arguments, strict=True)}
    return {**captured, **given, **body.constants}


def _no_generator(stream: Stream) -> np.random.Generator:
    raise NotStatic("draws random numbers in Python")


def apply(
    step: Step,
    scope: Mapping[str, Any],
    enter: Enter,
    generator: Callable[[Stream], np.random.Generator] = _no_generator,
) -> dict[str, Any]:
    """The results of a step, by name."""

    def call(body: Body | Template, arguments: Sequence[Any]) -> tuple[Any, ...]:
        body = body.expand(arguments) if isinstance(body, Template) else body
        return enter(body, scope_of(body, arguments, scope))

    def bound(x: Any) -> Any:
        if isinstance(x, Body | Template):
            return Subgraph(partial(call, x), x.outputs if isinstance(x, Body) else ())
        return partial(generator, x) if isinstance(x, Stream) else x

    operands: list[Any] = [scope[name] if name else None for name in step.inputs]
    try:
        step.check(operands)
        with np.errstate(all="ignore"):
            made = step.convert(*operands, **{k: bound(x) for k, x in step.attributes.items()})
    except LoopwrightError as error:
        raise type(error)(f"{step.label}: {error}") from error
    except _MISFITS as error:
        shapes = ", ".join(str(x.shape) for x in operands if hasattr(x, "shape")) or "none"
        raise LoopwrightError(
            f"{step.label}: its attributes and operands (shapes: {shapes}) do not fit: {error}."
        ) from error
    results = made if isinstance(made, tuple) else (made,)
    if len(results) < len(step.outputs):
        raise LoopwrightError(f"{step.label} has {len(results)} outputs, not {len(step.outputs)}.")
    return {
        name: np.asarray(x) if isinstance(x, np.generic) else x
        for name, x in zip(step.outputs, results, strict=False)
        if name
    }


def trace_step(step: Step, scope: Scope) -> None:
    """Adds a step's results to `scope`, or raises `NotStatic` and leaves it as it was."""
    if step.obstacle:
        raise NotStatic(f"{step.label} {step.obstacle}")
    try:
        results = apply(step, scope, trace)
    except NotStatic as obstacle:
        raise NotStatic(f"{step.label} {obstacle}", obstacle.needed) from None
    scope.update(
        {name: frozen(x) if isinstance(x, np.ndarray) else x for name, x in results.items()}
    )


def trace(body: Body, scope: Scope) -> tuple[Any, ...]:
    for step in body.steps:
        trace_step(step, scope)
    return tuple(scope[output.name] for output in body.outputs)
