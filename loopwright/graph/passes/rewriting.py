"""The rewrite driver: applies rules until none applies, with constant folding and CSE."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from loopwright.graph.ir.calls import defined_by, regions_of
from loopwright.graph.ir.dataflow import AnyGraph
from loopwright.graph.ir.effects import has_effects
from loopwright.graph.ir.node import CONSTANT, INPUT, Array, Node, Value, as_node, bind, compact
from loopwright.graph.ir.replaying import replay
from loopwright.graph.ops.views import BROADCAST, broadcast_to
from loopwright.graph.ops.widening import is_encoded
from loopwright.ir.dag import postorder

Rule = Callable[[Node], Value | None]
"""Returns a simpler value that equals the node, or None. Its operands are rewritten already."""

_SAMPLE = 256  # elements, by which constants are told apart before they are compared in full


def rewritten(graph: AnyGraph, rules: Sequence[Rule]) -> AnyGraph:
    rewrite = _Rewriter(rules)
    named, kept = {key: rewrite(x) for key, x in graph.outputs.items()}, map(rewrite, graph.kept)
    return graph.like(list(graph.inputs.values()), named, graph.name, list(kept))


def known(node: Node) -> Array | None:
    """Returns the value of `node` if it is a constant, else None."""
    return node.params["array"] if node.primitive is CONSTANT else None


def with_operands(node: Node, *operands: Value) -> Value:
    return bind(node.primitive, *operands, **node.params)


class _Rewriter:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = (_fold, *rules)
        self._done: dict[Node, Node] = {}
        self._alike: dict[Hashable, Node] = {}

    def __call__(self, root: Node) -> Node:
        done = self._done
        for node in postorder([root], lambda x: () if x in done else x.operands):
            if node not in done:
                new = self._shared(node, tuple(done[x] for x in node.operands))
                if new not in done:
                    found = (x for rule in self._rules if (x := rule(new)) is not None)
                    simpler = next(found, None)
                    done[new] = new if simpler is None else self(as_node(simpler))
                done[node] = done[new]
        return done[root]

    def _shared(self, node: Node, operands: tuple[Node, ...]) -> Node:
        """Returns the one node that applies this primitive to these operands (CSE)."""
        if node.primitive is INPUT:
            return node
        if (array := known(node)) is not None:
            return self._shared_constant(node, compact(array))
        # By its text, -0.0 is not 0.0, and NaN is itself.
        params = (repr(x) if isinstance(x, float) else x for _, x in sorted(node.params.items()))
        new = Node.of(node.primitive, operands, node.params)
        return self._alike.setdefault((node.primitive, operands, *params), new)

    def _shared_constant(self, node: Node, array: Array) -> Node:
        sample = array.flat[:: array.size // _SAMPLE + 1].tobytes()
        key = node.shape, node.dtype, array.shape, sample
        first = self._alike.setdefault(key, node)
        if first is node or np.array_equal(_bits(compact(first.params["array"])), _bits(array)):
            return first
        return self._alike.setdefault((key, hashlib.sha256(array.tobytes()).digest()), node)


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _fold(node: Node) -> Value | None:
    if node.primitive in (INPUT, CONSTANT) or has_effects(node) or defined_by(node):
        return None
    if node.size == 0 and not node.symbols:
        return np.empty(node.shape, node.dtype)
    if node.size == 0 and not (node.primitive is BROADCAST and known(node.operands[0]) is not None):
        return broadcast_to(np.zeros((), node.dtype), node.shape)
    if node.symbols or regions_of(node):
        return None
    if not node.operands or not all(known(x) is not None or is_encoded(x) for x in node.operands):
        return None
    return None if is_encoded(node) else with_operands(node, *replay(node.operands, {}))
