"""Traces a function of arrays into graph nodes, for the body of a loop or of a branch.

Whatever the function reads from outside is *captured* as a further input. So an enclosing
transformation sees all that the body depends on, and equal bodies share their compiled code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import (
    Node,
    Primitive,
    Traced,
    Type,
    Value,
    as_node,
    bind,
    bind_call,
    compact,
    is_float,
    type_of,
)
from loopwright.graph.ir.replaying import replay
from loopwright.graph.ir.tracers import next_level, unwrap_closed
from loopwright.graph.nested import GraphCall
from loopwright.graph.ops.pointwise import stop_gradient
from loopwright.graph.signature_cache import SignatureCache
from loopwright.numpy._core import tracing
from loopwright.numpy._core.arrays import Role, new_array, role_of
from loopwright.numpy._core.pytrees import Builder
from loopwright.transforms.leaves import checked_value, flatten_reals, is_array

_calls = SignatureCache[GraphCall](256)


class Body:
    """What a function computes from `inputs`, and from the `captured` values."""

    def __init__(self, name: str) -> None:
        self.name, self.level, self.is_open = name, next_level(), True
        self.inputs: list[Node] = []  # the function's own, and then one for each captured value
        self.captured: list[Value] = []
        self.outputs: list[Node] = []
        self.steps: list[Hashable] = []  # equal for equal bodies
        self._numbers: dict[Node, tuple[int, int]] = {}  # which result of which step
        self._known: dict[int, Node] = {}  # by the id of a captured value

    def input(self, type: Type, role: Role = Role.ARRAY) -> Any:
        """Returns an array for the next of the function's inputs."""
        is_scalar = role is Role.ARRAY and not type.shape
        return new_array(Staged(self, self._input(type)), Role.SCALAR if is_scalar else role)

    def staged(self, tree: Any) -> Any:
        """Captures the arrays in `tree`, so that all work on them is part of the body."""

        def own(x: Any) -> Any:
            return new_array(Staged(self, self.node(checked_value(x, "an operand"))), role_of(x))

        leaves, build = flatten_reals(tree)
        return build(own(x) if is_array(x) else x for x in leaves)

    def trace(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function`, and takes the leaves of its result as the outputs, except for None."""
        try:
            with tracing.staging():
                result = function(*args)
            values = (checked_value(x, f"a result of {self.name}") for x in arrays_of(result)[0])
            self.outputs = list(map(self.node, values))
            self.note("outputs", self.outputs, [])
            return result
        finally:
            self.is_open = False

    def __call__(self, *values: Value) -> list[Value]:
        """Computes the outputs from a value for each input."""
        return replay(self.outputs, dict(zip(self.inputs, values, strict=True)))

    def node(self, x: Any) -> Node:
        if not self.is_open:
            raise LoopwrightError(f"an array from inside {self.name} is used after it. Return it.")
        if type(x := unwrap_closed(x)) is Staged and x.body is self:
            return x.node
        if isinstance(x, Traced):
            if id(x) not in self._known:
                self._known[id(x)] = self._capture(x)
            return self._known[id(x)]
        small = np.array(compact(x))  # the function may write `x` later
        if is_float(x.dtype) or small.size != 1:
            found = self._capture(small)
        else:
            self.note((small.item(), small.dtype, small.shape), [], [found := G.constant(small)])
        self.note(x.shape, [found], [whole := as_node(G.broadcast_to(found, x.shape))])
        return whole

    def note(self, step: Hashable, operands: Sequence[Node], results: Sequence[Any]) -> None:
        self.steps.append((step, *map(self._numbers.__getitem__, operands)))
        for n, x in enumerate(results):
            self._numbers.setdefault(x, (len(self.steps), n))

    def _capture(self, x: Value) -> Node:
        self.captured.append(x)
        return self._input(type_of(x))

    def _input(self, type: Type) -> Node:
        self.inputs.append(node := G.input(f"x{len(self.inputs)}", *type))
        self.note(type, [], [node])
        return node


class Staged(Traced):
    """A value in a `body` that is being traced."""

    __slots__ = ("body", "dtype", "level", "node", "shape")

    def __init__(self, body: Body, node: Node) -> None:
        self.body, self.node, self.level = body, node, body.level
        self.shape, self.dtype = node.shape, node.dtype

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value:
        if "call" in params:
            return self.record_call(primitive, params["call"], operands)[int(params["result"])]
        nodes = list(map(self.body.node, operands))
        self.body.note(
            (primitive, repr(params)), nodes, [made := bind(primitive, *nodes, **params)]
        )
        return Staged(self.body, as_node(made))

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]:
        if call.has_effects:
            raise LoopwrightError(f"{call} has side effects, so {self.body.name} cannot hold it.")
        nodes = list(map(self.body.node, operands))
        is_graph = isinstance(call, GraphCall)
        made = list(
            map(as_node, call.apply(nodes) if is_graph else bind_call(primitive, call, nodes))
        )
        self.body.note(call, nodes, made)
        return [Staged(self.body, x) for x in made]

    def constant(self) -> Value:
        return stop_gradient(self) if is_float(self.dtype) and self.body.is_open else self

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise LoopwrightError(
            f"{self.body.name} is traced once, so Python cannot have the value of this array.\n"
            "  Use np.where or lw.cond, and only functions that do not fall back to NumPy.\n"
            "  To index a plain NumPy array with it, first convert that with np.asarray."
        )

    __bool__ = __array__


def arrays_of(tree: Any) -> tuple[list[Any], Builder]:
    """Like `flatten_reals`, but None is no leaf."""
    leaves, build = flatten_reals(tree)
    gaps = [x is None for x in leaves]
    return [x for x in leaves if x is not None], lambda rest: build(
        None if is_gap else next(rest) for is_gap in gaps
    )


def run(
    name: str, key: Hashable, build: Callable[..., Sequence[Value]], operands: Sequence[Value]
) -> Sequence[Value]:
    """Applies the graph that `build` makes of nodes for `operands`. Each `key` compiles once."""
    types = tuple(map(type_of, operands))

    def made() -> GraphCall:
        inputs = [G.input(f"x{n}", *x) for n, x in enumerate(types)]
        return GraphCall(G.Graph(inputs, list(build(*inputs)), name, effects=()))

    call = _calls.get((name, key, types), made)
    return call.apply(operands) if call.types else []
