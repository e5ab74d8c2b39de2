"""Runs an imported model, and finds another way for a call that its graph does not cover.

That is a call which feeds an input that has a default, or whose sizes break an assumption. It goes
to a *variant* of the model, which is traced for what is different about it and compiled on first
use. What no graph covers is interpreted in NumPy.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from loopwright.bridges.onnx.program import Body, ValueInfo
from loopwright.bridges.onnx.tracing import Interpreter, scope_of
from loopwright.bridges.onnx.translation import Translation, translate
from loopwright.errors import LoopwrightError, SizeError
from loopwright.graph.graph import Graph
from loopwright.graph.ir.inputs import Inputs, as_array, checked_inputs, in_order
from loopwright.graph.ir.node import Node, Traced, as_list, type_of
from loopwright.graph.signature_cache import SignatureCache
from loopwright.runtime.transfers import outline, through_host

MAX_VARIANTS = 8
"""How many are kept. Each may hold its own packed copy of the weights."""

Declarations = Mapping[str, ValueInfo]
Function = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True, eq=False)
class Model:
    """A model's declarations. `reread` reads it, with any of the `optional` inputs as inputs."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    optional: Declarations = field(default_factory=dict)
    reread: Callable[[Declarations], Body] | None = None
    read: Body | None = None

    @cached_property
    def body(self) -> Body:
        assert self.read or self.reread
        return self.read or self.reread({})  # type: ignore[misc]

    def __reduce__(self) -> Any:
        return Model, (self.inputs, self.outputs, self.optional, self.reread, self.read)

    def fed(self, inputs: Inputs | None) -> tuple[str, ...]:
        """Returns the names of the inputs with defaults that a call gives."""
        return tuple(x for x in self.optional if x in inputs) if isinstance(inputs, Mapping) else ()


class Runner:
    """Runs a model from any number of threads. `prepare` turns a graph into a function."""

    def __init__(
        self, model: Model, translation: Translation, prepare: Callable[[Graph], Function]
    ) -> None:
        self.model, self.translation, self._prepare = model, translation, prepare
        self._names = [x.name for x in model.inputs]
        self._variants = SignatureCache[Runner](MAX_VARIANTS)
        self._interpreter = Interpreter()

    @cached_property
    def function(self) -> Function:
        return self._prepare(self.translation.graph)

    def run(self, inputs: Inputs) -> list[Any]:
        if fed := self.model.fed(inputs):
            return self.feeding(fed).run(inputs)
        given, broken = in_order(inputs, self._names), ""
        if self.translation.obstacle:
            given = self.checked(given)
        try:
            if self.translation.graph.inputs or not self.translation.obstacle:
                return self._through_graph(given)
        except SizeError as error:
            given, broken = self.checked(given), f"{error}\n  "
        try:
            return self._otherwise(given)
        except LoopwrightError as error:
            error.args = (f"{broken}{error}",)
            raise error from None

    def feeding(self, names: tuple[str, ...]) -> Runner:
        """Returns the variant that takes these inputs in place of their defaults."""

        def build() -> Runner:
            assert self.model.reread
            body = self.model.reread({x: self.model.optional[x] for x in names})
            return Runner(
                Model(body.inputs, body.outputs, read=body),
                translate(body, body.inputs),
                self._prepare,
            )

        return self._variants.get(names, build)

    def checked(self, given: Sequence[Any]) -> list[Any]:
        return list(map(_checked, self.model.inputs, given))

    def _otherwise(self, given: Sequence[Any]) -> list[Any]:
        body, outlines = self.model.body, list(map(outline, given))
        if (types := _specialized(body.inputs, outlines)) != body.inputs:
            variant = self._variants.get(
                types, lambda: Runner(self.model, translate(body, types), self._prepare)
            )
            try:
                if (graph := variant.translation.graph).inputs:
                    checked_inputs(
                        list(graph.inputs.values()), outlines, conditions=graph.requirements
                    )
                    return variant._through_graph(given)
            except SizeError:
                pass
        return through_host(lambda own: self._interpreted(scope_of(body, own, {}), 0, own), given)

    def _through_graph(self, given: Sequence[Any]) -> list[Any]:
        if self.translation.obstacle is None:
            return self.function(given)
        return through_host(self._past_obstacle, given)

    def _past_obstacle(self, given: Sequence[Any]) -> list[Any]:
        graph, _, stop, scope, results = self.translation
        arrays = dict(zip(graph.inputs.values(), given, strict=True))
        if results:
            arrays.update(zip(results, self.function(given), strict=True))
        else:
            checked_inputs(list(graph.inputs.values()), given)

        def value(x: Any) -> Any:
            if isinstance(x, list):
                return list(map(value, x))
            return arrays[x] if isinstance(x, Node) else x

        return self._interpreted({name: value(x) for name, x in scope.items()}, stop, given)

    def _interpreted(self, scope: dict[str, Any], start: int, given: Sequence[Any]) -> list[Any]:
        """Runs the rest. No output shares memory with an input, a constant or another output."""
        taken = [x for value in given for x in as_list(value) if x is not None]

        def unshared(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x and list(map(unshared, x))
            is_plain = x.flags.writeable and x.flags.c_contiguous
            if not is_plain or any(np.may_share_memory(x, other) for other in taken):
                return x.copy()
            taken.append(x)
            return x

        return list(map(unshared, self._interpreter.run(self.model.body, scope, start)))


def _specialized(inputs: Sequence[ValueInfo], given: Sequence[Any]) -> tuple[ValueInfo, ...]:
    """Returns the inputs' types with what may be special about this call written into them.

    That is their ranks, each extent that is 0 or 1, and which extents of one name differ.
    """
    names: dict[Any, list[int]] = {}

    def extent(declared: int | str | None, n: int) -> int | str | None:
        if isinstance(declared, int) or n < 2:
            return n
        values = names.setdefault(declared, [])
        values += [n] * (n not in values)
        return f"{declared}_{values.index(n)}" if declared and values.index(n) else declared

    def typed(x: ValueInfo, array: Any) -> ValueInfo:
        if not isinstance(array, np.ndarray):
            return x
        shape = tuple(map(extent, x.shape or [None] * array.ndim, array.shape))
        return replace(x, shape=shape, is_optional=False)

    return tuple(map(typed, inputs, given))


def _checked(declared: ValueInfo, given: Any) -> Any:
    """Returns an input as an array, a node or a list of them, if it has the declared type.

    An array on a GPU stays there.
    """

    def tensor(x: Any) -> Any:
        seen = x if isinstance(x, Traced) or declared.is_sequence else outline(x)
        value = x if isinstance(x, Traced) else as_array(seen, declared.name)
        if value.dtype != declared.dtype or not declared.admits(value.shape):
            problem = f"the input {declared.name} must be {declared}, got {type_of(value)}."
            raise LoopwrightError(problem) from None
        return value if seen is x else x

    if given is None and declared.is_optional:
        return None
    if declared.is_sequence and not isinstance(given, list | tuple):
        got = type(given).__name__
        raise LoopwrightError(f"the input {declared.name} must be a list of arrays, got {got}.")
    return list(map(tensor, given)) if declared.is_sequence else tensor(given)
