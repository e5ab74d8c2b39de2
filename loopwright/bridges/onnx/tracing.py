"""Calls the converters of a body. On nodes that builds a graph, and on arrays it computes."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loopwright.bridges.onnx.assumptions import Assumptions
from loopwright.bridges.onnx.program import (
    ASSUME,
    Body,
    NotStatic,
    Operation,
    RandomStream,
    TypedFunction,
    read_only,
)
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import HOST, Node, Shape, Type, Value, as_list, is_symbolic
from loopwright.graph.ir.replaying import replay, upstream
from loopwright.graph.ops.calls import Draw
from loopwright.graph.ops.pointwise import cast
from loopwright.graph.ops.sizes import of_sizes
from loopwright.graph.ops.views import reshape
from loopwright.graph.passes.size_arithmetic import entries, folded, is_small_integer, read_sizes
from loopwright.ir.sizes import SizeMismatch, Symbol, symbols_in

Scope = MutableMapping[str, Any]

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


class Interpreter:
    """Runs bodies on arrays, one operation at a time. Any number of threads may share one."""

    def __init__(self) -> None:
        self._generators: dict[RandomStream, np.random.Generator] = {}

    def run(self, body: Body, scope: Scope, start: int = 0) -> tuple[Any, ...]:
        """Returns the outputs of `body`, going on from the operation at `start`."""
        for position, operation in enumerate(body.operations[start:], start):
            self.step(operation, scope)
            for name in (x for x in operation.reads if body.last_reads[x] == position):
                del scope[name]
        return tuple(scope[output.name] for output in body.outputs)

    def step(self, operation: Operation, scope: Scope) -> None:
        """Adds an operation's results to `scope`."""
        for name, x in self._applied(operation, scope).items():
            scope[name] = replay([x], {})[0] if isinstance(x, Node) else x  # as of narrow weights

    def draw(self, stream: RandomStream, distribution: str, shape: Shape) -> Value:
        """Draws from a node's generator. It is seeded once, so each run continues its sequence."""
        if stream not in self._generators:
            self._generators.setdefault(stream, np.random.default_rng(stream.bits))
        return np.asarray(getattr(self._generators[stream], distribution)(shape))

    def assume(self, condition: Any) -> None:
        Assumptions().assume(condition)

    def _applied(self, operation: Operation, scope: Mapping[str, Any]) -> dict[str, Any]:
        """Calls an operation's converter on the values in `scope`, and returns its results."""

        def bound(x: Any) -> Any:
            if isinstance(x, TypedFunction):
                x = x.expand(operands)
            if isinstance(x, Body):
                return Subgraph(x, scope, self)
            if isinstance(x, RandomStream):
                return partial(self.draw, x)
            return self.assume if x is ASSUME else x

        operands: list[Any] = [scope[name] if name else None for name in operation.inputs]
        try:
            if operation.check:
                operation.check(operands)
            with np.errstate(all="ignore"):
                attributes = {name: bound(x) for name, x in operation.attributes.items()}
                made = bound(operation.convert)(*operands, **attributes)
        except LoopwrightError as error:
            error.args = (f"{operation.label}: {error}",)
            raise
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


class Tracer(Interpreter):
    """Runs bodies on nodes, which builds one graph or region. What it cannot is `NotStatic`."""

    def __init__(self, outer: Tracer | None = None) -> None:
        self.assumptions: Assumptions = Assumptions(outer.assumptions.equalities if outer else {})
        self.draws: list[RandomStream] = outer.draws if outer else []

    def step(self, operation: Operation, scope: Scope) -> None:
        """Adds an operation's results to `scope`, or raises and leaves it with equal values."""
        while True:
            for name in operation.reads if self.assumptions.equalities else ():
                scope[name] = self.assumptions.applied(scope[name])
            start = Symbol.fresh("start").serial
            try:
                results = self._applied(operation, scope)
                break
            except NotStatic as obstacle:
                raise NotStatic(f"{operation.label} {obstacle}") from None
            except LoopwrightError as error:
                if isinstance(error, SizeMismatch):
                    # Sizes that the converter read from data would be new ones in the next attempt.
                    read = [x for x in symbols_in(error.pair) if x.serial > start]
                    if (
                        _pin(read, operation, scope)
                        if read
                        else self.assumptions.unify(*error.pair)
                    ):
                        continue
                elif not any(map(_has_sizes, (scope[name] for name in operation.reads))):
                    raise
                # It may work at some sizes. If not, a run raises the error with numbers in it.
                cause = str(error).partition("\n")[0].rstrip(".")
                raise NotStatic(f"{cause}, with symbolic sizes") from error
        for name, x in results.items():
            x = folded(x) if isinstance(x, Node) else x
            scope[name] = read_only(x) if isinstance(x, np.ndarray) else x

    def draw(self, stream: RandomStream, distribution: str, shape: Shape) -> Value:
        self.draws.append(stream)
        types = (Type(shape, np.dtype(np.float64)),)
        call = Draw(types=types, distribution=distribution, seed=stream.bits).restarted()
        return call.bound(HOST, ())[0]

    def assume(self, condition: Any) -> None:
        self.assumptions.assume(condition)

    def outputs(self, values: Sequence[Any]) -> list[Value]:
        """Returns the graph's outputs, which must be tensors, with its assumptions attached."""
        if any(x is None or isinstance(x, list) for x in values):
            raise NotStatic("gives a value that is not a tensor")
        return [self.assumptions.attached(self.assumptions.applied(x)) for x in values]


def _pin(read: Sequence[Symbol], operation: Operation, scope: Scope) -> bool:
    """Turns the operands that these sizes came from into sizes. Returns whether there were any."""
    sources = set(upstream([node for symbol in read for node in symbol.origins]))
    given = {name: scope[name] for name in operation.inputs[1:] if name}
    nodes = {name: x for name, x in given.items() if isinstance(x, Node) and x in sources}
    held = {name: x for name, x in nodes.items() if x.dtype.kind == "i" and is_small_integer(x)}
    pinned = {name: x for name, x in held.items() if None in entries(x).ravel().tolist()}
    for name, x in pinned.items():
        scope[name] = cast(reshape(of_sizes(read_sizes(x, name)), x.shape), x.dtype)
    return bool(pinned)


def _has_sizes(value: Any) -> bool:
    nodes = (x for x in as_list(value) if isinstance(x, Node))
    return any(is_symbolic(x.shape) or any(y.symbols for y in (x, *x.operands)) for x in nodes)


class Subgraph(NamedTuple):
    """A graph attribute as a converter receives it. Calling it runs `program`, or inlines it."""

    program: Body
    outer: Mapping[str, Any]
    interpreter: Interpreter

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        return self.interpreter.run(self.program, scope_of(self.program, arguments, self.outer))

    @property
    def tracer(self) -> Tracer | None:
        """What is building the graph around, or None if the model is being run on arrays."""
        return self.interpreter if isinstance(self.interpreter, Tracer) else None

    def as_region(self, *arguments: Any) -> list[Value]:
        """Traces it as a branch or a loop's body. Its assumptions count only where it runs."""
        inner = Tracer(self.tracer)
        return inner.outputs(self._replace(interpreter=inner)(*arguments))
