"""Calls the converters of a body. On nodes that builds a graph, and on arrays it computes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loopwright.bridges.onnx.files import read_only
from loopwright.bridges.onnx.program import Body, NotStatic, Operation, RandomStream, TypedFunction
from loopwright.errors import LoopwrightError

Scope = MutableMapping[str, Any]
Enter = Callable[[Body, Scope], tuple[Any, ...]]
"""Traces or runs a nested body, given a scope that holds its inputs, and returns its outputs."""

# What a converter or NumPy raises when a damaged model gives it operands of the wrong form.
_BAD_OPERAND_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    TypeError,
    ValueError,
)


def scope_of(body: Body, arguments: Sequence[Any], outer: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the names that `body` starts with: its captures, inputs and constants."""
    if len(arguments) != len(body.inputs):
        raise LoopwrightError(f"its body takes {len(body.inputs)} inputs, not {len(arguments)}.")
    captured = {name: outer[name] for name in body.captures}
    given = {x.name: value for x, value in zip(body.inputs, arguments, strict=True)}
    return {**captured, **given, **body.constants}


class Subgraph(NamedTuple):
    """A graph attribute as a converter receives it. Calling it traces or runs `program`."""

    program: Body
    outer: Mapping[str, Any]
    enter: Enter

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        return self.enter(self.program, scope_of(self.program, arguments, self.outer))


def _no_generator(stream: RandomStream) -> np.random.Generator:
    raise NotStatic("draws random numbers in Python")


def apply(
    operation: Operation,
    scope: Mapping[str, Any],
    enter: Enter,
    generator: Callable[[RandomStream], np.random.Generator] = _no_generator,
) -> dict[str, Any]:
    """Calls an operation's converter on the values in `scope`, and returns its results by name."""

    def bound(x: Any) -> Any:
        if isinstance(x, TypedFunction):
            x = x.expand(operands)
        if isinstance(x, Body):
            return Subgraph(x, scope, enter)
        return partial(generator, x) if isinstance(x, RandomStream) else x

    operands: list[Any] = [scope[name] if name else None for name in operation.inputs]
    try:
        operation.check(operands)
        with np.errstate(all="ignore"):
            attributes = {name: bound(x) for name, x in operation.attributes.items()}
            made = bound(operation.convert)(*operands, **attributes)
    except LoopwrightError as error:
        raise type(error)(f"{operation.label}: {error}") from error
    except _BAD_OPERAND_ERRORS as error:
        shapes = ", ".join(str(x.shape) for x in operands if hasattr(x, "shape")) or "none"
        raise LoopwrightError(
            f"{operation.label}: its attributes and operands (shapes: {shapes}) "
            f"do not fit: {error}."
        ) from error
    results = made if isinstance(made, tuple) else (made,)
    if len(results) < len(operation.outputs):
        raise LoopwrightError(
            f"{operation.label} has {len(results)} outputs, not {len(operation.outputs)}."
        )
    return {
        name: np.asarray(x) if isinstance(x, np.generic) else x
        for name, x in zip(operation.outputs, results, strict=False)
        if name
    }


def trace_operation(operation: Operation, scope: Scope) -> None:
    """Adds an operation's results to `scope`, or raises `NotStatic` and leaves it as it was."""
    if operation.host_only:
        raise NotStatic(f"{operation.label} {operation.host_only}")
    try:
        results = apply(operation, scope, trace)
    except NotStatic as obstacle:
        raise NotStatic(f"{operation.label} {obstacle}", obstacle.needed) from None
    scope.update(
        {name: read_only(x) if isinstance(x, np.ndarray) else x for name, x in results.items()}
    )


def trace(body: Body, scope: Scope) -> tuple[Any, ...]:
    """Traces all of `body` and returns its outputs, or raises `NotStatic`."""
    for operation in body.operations:
        trace_operation(operation, scope)
    return tuple(scope[output.name] for output in body.outputs)
