"""Traces a Python function into a region, which takes whatever it reads from outside as inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.calls import SizedCall, defined_by
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.effects import listening
from loopwright.graph.ir.node import (
    INPUT,
    Array,
    Node,
    Type,
    Value,
    as_list,
    as_node,
    as_value,
    input,
    type_of,
)
from loopwright.graph.ir.replaying import replay, with_definers
from loopwright.graph.ops.widening import constants_of
from loopwright.ir.sizes import Dim, Symbol, size_of, substitute

Runner = Callable[[Sequence[Array], Mapping[Symbol, Dim]], Sequence[Any]]
"""Computes a region's outputs from its inputs and the outer sizes."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ControlCall(SizedCall):
    """A call that runs its regions. It is native code on a CPU, unless they call Python."""

    types: tuple[Type, ...]
    defines: tuple[Symbol, ...]
    sizes: tuple[tuple[Symbol, Dim], ...]
    regions: tuple[Dataflow, ...]

    def run(self, arrays: Sequence[Array], runners: Sequence[Runner]) -> Sequence[Array]:
        """Makes the call from Python, with a runner for each region."""
        raise NotImplementedError

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self.run(arrays, [x.evaluate_at for x in self.regions])

    def inlined(self, position: int, operands: Sequence[Value]) -> list[Value]:
        return self.regions[position].evaluate_at(operands, dict(self.sizes))

    def verify_region(
        self, region: Dataflow, inputs: Sequence[Type], own: Sequence[Symbol] = ()
    ) -> None:
        """Checks that a region takes `inputs`, and is told each size apart from its `own`."""
        sizes = dict(self.sizes)
        if missing := [x for x in region.sizes if x not in sizes and x not in own]:
            raise LoopwrightError(f"{region.name} uses the size {missing[0]}, and is not given it.")
        declared = tuple(map(type_of, region.inputs.values()))
        self.require_types(f"the inputs of {region.name}", declared, inputs, own)

    def require_types(
        self, what: str, inner: Sequence[Type], outer: Sequence[Type], free: Sequence[Symbol]
    ) -> None:
        """Compares types in a region with those around it. An extent that is `free` fits any."""
        wanted = substitute(tuple(inner), dict(self.sizes))
        if list(map(_form, wanted)) != list(map(_form, outer)) or any(
            a != b and not any(getattr(n, "atom", None) in free for n in (a, b))
            for x, y in zip(wanted, outer, strict=True)
            for a, b in zip(x.shape, y.shape, strict=True)
        ):
            got, given = (", ".join(map(str, own)) or "nothing" for own in (wanted, outer))
            raise LoopwrightError(f"{what} are {got}, and must be {given}.")


def _form(value: Any) -> tuple[int, Any]:
    return len(value.shape), value.dtype


@dataclass(frozen=True)
class Trace:
    """What a function built: its `outputs`, from its `inputs` and from older nodes."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    start: int  # the serial number of its first node

    def __contains__(self, node: object) -> bool:
        """Whether `node` is captured from outside. Constants are not, so that they get packed."""
        assert isinstance(node, Node)
        is_older = node.serial < self.start or node.primitive is INPUT
        return is_older and not constants_of(node) and node not in self.inputs

    def is_outer(self, symbol: Symbol) -> bool:
        return all(x.serial < self.start for x in symbol.origins)

    def nodes(self) -> list[Node]:
        return with_definers(self.outputs, self.is_outer, self)


def trace(function: Callable[..., Sequence[Any]], types: Sequence[Type]) -> Trace:
    start = input("start", ()).serial
    inputs = [input(f"arg{n}", *x) for n, x in enumerate(types)]
    with listening(journal=(effects := list[Node]())):
        outputs = list(map(as_node, function(*inputs)))
    if effects:
        call = effects[0].params["call"]
        raise LoopwrightError(f"{call} has side effects, so a branch or a loop cannot hold it.")
    return Trace(inputs, outputs, start)


def closed(traces: Mapping[str, Trace]) -> tuple[tuple[Dataflow, ...], list[Node]]:
    """Returns a region for each named trace, and the nodes that they all take as last inputs."""
    found = {name: x.nodes() for name, x in traces.items()}
    captured = list(dict.fromkeys(x for key, own in traces.items() for x in found[key] if x in own))
    regions = []
    for name, own in traces.items():
        added = [input(f"arg{n}", *type_of(x)) for n, x in enumerate(captured, len(own.inputs))]
        definers = [x for x in found[name] if defined_by(x) and x not in own]
        made = replay([*definers, *own.outputs], dict(zip(captured, added, strict=True)))
        kept = [x for x in made[: len(definers)] if isinstance(x, Node)]
        outer = (symbol for x in found[name] for symbol in x.symbols if own.is_outer(symbol))
        regions.append(Dataflow([*own.inputs, *added], made[len(definers) :], name, kept, outer))
    return tuple(regions), captured


def passed_on(symbols: Iterable[Symbol]) -> tuple[tuple[Symbol, Dim], ...]:
    """Returns the `sizes` of a call that gives its regions these symbols as they are."""
    return tuple((x, size_of(x)) for x in dict.fromkeys(symbols))


def flattened(tree: Any) -> list[Value]:
    """Returns the values in None, one value, or a list of them."""
    return [] if tree is None else list(map(as_value, as_list(tree)))


def shaped_like(tree: Any, values: Sequence[Any]) -> Any:
    """Undoes `flattened`."""
    if isinstance(tree, list | tuple):
        return list(values) if isinstance(tree, list) else tuple(values)
    return None if tree is None else values[0]


def require_alike(what: str, first: Sequence[Any], second: Sequence[Any]) -> None:
    """Refuses two lists of values that differ in more than their extents."""
    if list(map(_form, first)) != list(map(_form, second)):
        a, b = (", ".join(str(type_of(x)) for x in own) or "nothing" for own in (first, second))
        raise LoopwrightError(f"{what} must have the same ranks and dtypes, got {a} and {b}.")
