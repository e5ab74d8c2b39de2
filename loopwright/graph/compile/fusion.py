"""Operator fusion: cuts a graph into kernels, by deciding which values are stored in memory.

Any other node is computed inside the one kernel that needs it, and a view or a widening inside
each of its readers. A kernel is an elementwise chain, a product with its epilogue, a mix of
elementwise nodes and reductions such as a norm, or two products with such a mix between them, as in
attention.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.node import CONSTANT, Kind, Node
from loopwright.graph.ops.moves import PAD
from loopwright.graph.ops.pointwise import CAST
from loopwright.graph.ops.views import RESHAPE, TRANSPOSE, is_plain_reshape, runs, storage
from loopwright.graph.ops.widening import constants_of, is_widening
from loopwright.ir.dag import postorder

_LARGEST = 64  # nodes in a kernel, since the time to schedule one grows faster than its size
_INLINED = Kind.VIEW, Kind.INDEX  # computed again in each kernel that reads them


class FusionGroup(NamedTuple):
    """The nodes of one kernel or host step, in order, and the values that it reads and stores."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]


def fuse(graph: Dataflow) -> list[FusionGroup]:
    """Returns the fusion groups, in an order in which they can run."""
    # A value that several kernels read ends its product's epilogue. What follows it can then join
    # its own readers, as the square in a norm does, so the choice is made again.
    first = _with_shared(graph, _materialized(graph, set()))
    shared = {x for x in first if len(graph.readers[x]) > 1 and x.kind is not Kind.SOURCE}
    stored = _with_shared(graph, _materialized(graph, shared))
    results: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node in stored and node.kind is not Kind.SOURCE:
            is_call = "call" in node.params
            results[(node.params["call"], node.operands) if is_call else node].append(node)
    return [_group(outputs, stored) for outputs in results.values()]


def _with_shared(graph: Dataflow, needed: set[Node]) -> set[Node]:
    """Adds the nodes that several kernels would compute, or that would make one too large."""
    stored = set(needed)
    owners: dict[Node, set[Node]] = {}  # the stored nodes whose kernels compute a node
    sizes: Counter[Node] = Counter()
    for node in reversed(graph.nodes):
        own = set() if node in stored else set().union(*(owners[x] for x in graph.readers[node]))
        is_inlined = node.kind in _INLINED or _widens(node)
        if not is_inlined and node.kind is not Kind.SOURCE and len(own) == 1:
            is_full = sizes[owner := next(iter(own))] + _weight(node) > _LARGEST
            sizes[owner] += 0 if is_full else _weight(node)
            own = set() if is_full else own
        if node in stored or (len(own) != 1 and not is_inlined):
            stored.add(node)
            own, sizes[node] = {node}, _weight(node)
        owners[node] = own
    return stored


def _widens(node: Node) -> bool:
    """Whether `node` is wider than its operand, so that its readers had better read that."""
    is_of_halves = node.primitive is CAST and node.operands[0].dtype.name in ("float16", "bfloat16")
    return is_widening(node) or (is_of_halves and node.dtype.name == "float32")


def _weight(node: Node) -> int:
    """Returns how much a node counts towards a kernel's size. An elementwise node counts 1."""
    if node.kind is Kind.INJECTIVE:
        return 2 + 2 * len(node.operands)
    return 10 if node.kind is Kind.REDUCTION else 1


def _group(outputs: Sequence[Node], stored: set[Node]) -> FusionGroup:
    def is_read(node: Node) -> bool:
        source = storage(node)
        return node not in outputs and (source in stored or source.kind is Kind.SOURCE)

    found = list(postorder(outputs, lambda x: () if is_read(x) else x.operands))
    return FusionGroup([x for x in found if not is_read(x)], list(filter(is_read, found)), outputs)


def _materialized(graph: Dataflow, shared: set[Node]) -> set[Node]:
    """Returns the nodes that must be stored even if only one kernel reads them."""
    stored = {storage(x) for x in graph.outputs.values()}
    between = _between_products(graph, stored)
    stored |= shared
    products: dict[Node, int] = {}  # for a node in an epilogue, the position of its product

    def store(node: Node) -> None:
        stored.update({storage(node)} - between)

    def store_narrow(node: Node) -> None:
        while node not in stored and _widens(node):
            node = _under_views(node.operands[0], stored)
        store(node)

    for position, node in enumerate(graph.nodes):
        if node.kind in (Kind.OPAQUE, Kind.CONTROL, Kind.HOST):
            stored.add(node)
        for x in node.operands:
            if "call" in node.params or (_merges_axes(node) and not is_widening(node)):
                store(x)
            elif node.kind in (Kind.CONTRACTION, Kind.OPAQUE):
                source = _under_views(x, stored)
                if not (node in between and _is_scaled(source, stored)):
                    (store if node.kind is Kind.OPAQUE else store_narrow)(source)
        open_ones = [x for x in node.operands if x in products and storage(x) not in stored]
        latest = max((products[x] for x in open_ones), default=None)
        for x in open_ones:
            if products[x] == latest and _is_one_for_one(node, x):
                products[node] = products[x]
            else:
                store_narrow(x)
        if node.kind is Kind.CONTRACTION:
            products[node] = position
    return stored


def _merges_axes(node: Node) -> bool:
    """Whether `node` reshapes several axes into one. That is free only between two kernels."""
    if node.primitive is not RESHAPE or node.size == 0:
        return False
    return not is_plain_reshape(node) or any(
        len(old) > 1 for old, _ in runs(node.operands[0].shape, node.shape)
    )


def _under_views(node: Node, stored: set[Node]) -> Node:
    while node not in stored and (node.kind is Kind.VIEW or node.primitive is PAD):
        (node,) = node.operands
    return node


def _is_scaled(node: Node, stored: set[Node]) -> bool:
    """Whether `node` is a stored value and a number, as a decoder's scaled keys are."""
    arrays = [x for x in node.operands if x.ndim or x.primitive is not CONSTANT]
    return (
        node.kind is Kind.ELEMENTWISE
        and len(arrays) == 1
        and storage(_under_views(arrays[0], stored)) in stored
    )


def _is_one_for_one(node: Node, operand: Node) -> bool:
    """Whether `node` reads each element of `operand` once, with no index arithmetic."""
    extents = [[n for n in x.shape if n != 1] for x in (node, operand)]
    is_plain = node.kind is Kind.ELEMENTWISE or node.primitive is RESHAPE
    return node.primitive is TRANSPOSE or (is_plain and extents[0] == extents[1])


def _between_products(graph: Dataflow, outputs: set[Node]) -> set[Node]:
    """Returns the nodes that lie between two products, as attention's scores and softmax do.

    They are large, and only reductions and the second product read them. So they are not stored,
    and the kernel computes them a few rows at a time.
    """
    found: set[Node] = set()
    seconds: set[Node] = set()
    for first in graph.nodes:
        if first.kind is not Kind.CONTRACTION or first in seconds:
            continue
        if any(map(constants_of, first.operands)):
            continue
        region, exits = [first], set[Node]()
        for node in region:
            for reader in graph.readers[node] if len(region) <= _LARGEST // 2 else ():
                if reader.kind not in (Kind.ELEMENTWISE, Kind.VIEW) or reader.size != first.size:
                    exits.add(reader)
                elif reader not in region:
                    region.append(reader)
        others = [x for x in exits if x.kind is not Kind.REDUCTION]
        is_closed = len(region) <= _LARGEST // 2 and outputs.isdisjoint(region)
        if is_closed and len(exits) > 1 and [x.kind for x in others] == [Kind.CONTRACTION]:
            found.update(region)
            seconds.update(others)
    return found
