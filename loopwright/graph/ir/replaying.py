"""Orders the nodes that some values need, and computes them again from other inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence

from loopwright.graph.ir.calls import SizedCall, defined_by
from loopwright.graph.ir.effects import in_turn, perform
from loopwright.graph.ir.node import CONSTANT, INPUT, Node, Value, bind, bind_call
from loopwright.ir.dag import postorder
from loopwright.ir.sizes import Dim, Symbol, size_of, substitute


def upstream(roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
    """Returns the nodes that `roots` depend on, in running order. It stops at `ends`.

    A node that finds a size comes before those that use the size, if it is there at all.
    """

    def operands(node: Node) -> Sequence[Node]:
        return () if node in ends else node.operands

    def needs(node: Node) -> Sequence[Node]:
        sizes = () if node in ends else (x for x in node.symbols if x not in defined_by(node))
        return (*(definers[x] for x in sizes if x in definers), *operands(node))

    nodes = list(postorder(roots, operands))
    calls = [x for x in reversed(nodes) if "call" in x.params and x not in ends]
    definers = {symbol: x for x in calls for symbol in defined_by(x)}
    if not (effects := in_turn(nodes)) and not definers:
        return nodes
    return list(postorder([*effects, *nodes], needs if definers else operands))


def with_definers(
    roots: Sequence[Node], is_given: Callable[[Symbol], bool], ends: Container[Node] = ()
) -> list[Node]:
    """Like `upstream`, with the nodes that find the sizes in use, apart from the given ones."""
    while True:
        nodes = upstream(roots, ends)
        known = {symbol for x in nodes if x not in ends for symbol in defined_by(x)}
        used = dict.fromkeys(symbol for x in nodes for symbol in x.symbols if symbol not in known)
        missing = [x for symbol in used if not is_given(symbol) for x in symbol.origins]
        if not missing:
            return nodes
        roots = [*missing, *roots]


def _again(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    return perform(node.params["call"], operands)


def replay(
    roots: Sequence[Node],
    given: Mapping[Node, Value],
    effect: Callable[[Node, Sequence[Value]], Sequence[Value]] = _again,
    sizes: dict[Symbol, Dim] | None = None,
    is_running: bool = False,
) -> list[Value]:
    """Computes `roots` again, with the `given` values in place of some nodes.

    An input that is given no value stays a node. `effect` makes a call that has side effects, from
    its node and its new operands. `sizes` replaces symbols, and gains those that calls find. Random
    numbers are drawn only if `is_running`, and else stay nodes.
    """
    nodes = upstream(roots, given)
    uses = Counter([*roots, *(x for node in nodes if node not in given for x in node.operands)])
    values: dict[Node, Value] = dict(given)
    # Then the passes decide what to fold, and they keep narrow weights narrow.
    builds_nodes = any(
        isinstance(given.get(x, x), Node) for x in nodes if x in given or x.primitive is INPUT
    )
    results: dict[Hashable, Sequence[Value]] = {}  # of each call
    for node in (x for x in nodes if x not in given):
        operands, params = [values[x] for x in node.operands], node.params
        if "call" in params:
            if (key := (call := params["call"], node.operands)) in results:
                pass
            elif call.has_effects:
                results[key] = effect(node, operands)
            elif isinstance(call, SizedCall):
                results[key] = _sized_call(node, operands, sizes, is_running)
            else:
                results[key] = bind_call(node.primitive, call, operands)
            values[node] = results[key][params["result"]]
        elif node.primitive is INPUT or (node.primitive is CONSTANT and builds_nodes):
            values[node] = node
        else:
            if sizes:
                substitute(node.requirements, sizes)  # raises if one is false
                params = {name: substitute(x, sizes) for name, x in params.items()}
            values[node] = bind(node.primitive, *operands, **params)
        uses.subtract(node.operands)
        for done in {x for x in node.operands if not uses[x]}:
            del values[done]
    return [values[x] for x in roots]


def _sized_call(
    node: Node, operands: Sequence[Value], sizes: dict[Symbol, Dim] | None, is_running: bool
) -> Sequence[Value]:
    call = old = node.params["call"]
    if sizes is not None:  # each copy of the call finds sizes of its own
        call = old.with_sizes(sizes | {x: size_of(Symbol.fresh(x.name)) for x in old.defines})
    is_drawn = is_running and call.is_random
    results: Sequence[Value] = call(*operands) if is_drawn else call.bound(node.primitive, operands)
    if sizes is not None:
        sizes |= old.found(results)
    return results
