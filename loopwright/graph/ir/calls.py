"""The base class of the calls whose results' shapes are not fixed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from loopwright.graph.ir.node import Node, Primitive, Type, Value, as_node, bind_call
from loopwright.graph.ir.tracers import Tracer, primal
from loopwright.ir.sizes import Dim, Symbol, substitute, symbols_in


class SizedCall:
    """A call that takes sizes as well as arrays, and that may find new ones. It is a dataclass."""

    types: tuple[Type, ...]
    defines: tuple[Symbol, ...] = ()  # the extents in `types` that only the results tell
    sizes: tuple[tuple[Symbol, Dim], ...] = ()  # the value for each symbol that it uses inside

    has_effects: ClassVar[bool] = False
    is_random: ClassVar[bool] = False  # whether each run gives other results

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """The symbols that must be known before the call."""
        return tuple(x for x in symbols_in((self.types, self.sizes)) if x not in self.defines)

    @property
    def options(self) -> Mapping[str, Any]:
        """Whatever else the text of a graph must say, to make the call again."""
        return {}

    def verify(self, operands: Sequence[Node]) -> None:
        """Raises a `LoopwrightError` unless the call fits `operands`."""

    def with_sizes(self, values: Mapping[Any, Any]) -> Self:
        """Returns the call with other values for its symbols, and other names for its own."""
        defines = tuple(getattr(values.get(x), "atom", x) for x in self.defines)
        own = {x: value for x, value in values.items() if x not in defines}
        types, sizes = substitute((self.types, self.sizes), own)
        fields = {"types": types, "defines": defines, "sizes": sizes}
        changed = {name: x for name, x in fields.items() if x != getattr(self, name)}
        return replace(self, **changed) if changed else self  # type: ignore[type-var]

    def bound(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        """Applies the call. Known operands give nodes too, if the results are not yet known."""
        if self.symbols or self.is_random:
            operands = [x if type(x) is Tracer else as_node(x) for x in operands]
        if operands or not (self.symbols or self.is_random):
            results = bind_call(primitive, self, operands)
        else:
            count = len(self.types)
            results = [Node.of(primitive, (), {"call": self, "result": n}) for n in range(count)]
        for symbol in self.defines if isinstance(primal(results[0]), Node) else ():
            symbol.origins[:] = symbol.origins or [primal(x) for x in results]
        return results

    def found(self, results: Sequence[Value]) -> dict[Symbol, Dim]:
        """Returns the value of each symbol in `defines`, from the shapes of the results."""
        shapes = zip(self.types, results, strict=True)
        pairs = (pair for x, y in shapes for pair in zip(x.shape, y.shape, strict=True))
        return {x.atom: n for x, n in pairs if getattr(x, "atom", None) in self.defines}


def regions_of(node: Node) -> tuple[Any, ...]:
    """Returns the graphs that a branch or a loop runs. Any other node has none."""
    return getattr(node.params.get("call"), "regions", ())


def defined_by(node: Node) -> tuple[Symbol, ...]:
    """Returns the symbols whose values are found when `node` runs."""
    return call.defines if isinstance(call := node.params.get("call"), SizedCall) else ()
