"""Sorts an ONNX graph's nodes topologically, and checks that its functions can be inlined."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import FunctionProto, GraphProto, NodeProto

from loopwright.errors import LoopwrightError

FunctionKey = tuple[str, str, str]

_MAX_NODES = 1_000_000


def label(node: NodeProto) -> str:
    """Names a node for error messages, as in `Conv 'conv1'`."""
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def callee(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def sorted_nodes(nodes: Sequence[NodeProto], visible: Collection[str]) -> Iterator[NodeProto]:
    """Yields the nodes in topological order, keeping the file's order where possible.

    Raises on a cycle, or if a node writes a name that another does or that is in `visible`.
    """
    writers: dict[str, int] = {}
    for n, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in writers or name in visible:
                raise LoopwrightError(f"{label(node)} writes {name!r}, which already has a value.")
            writers[name] = n
    sorter = TopologicalSorter(
        {n: [writers[x] for x in _reads(node) if x in writers] for n, node in enumerate(nodes)}
    )
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " -> ".join(label(nodes[n]) for n in error.args[1][:8])
        raise LoopwrightError(f"the model has a cycle: {cycle}.") from None
    ready: list[int] = []
    while sorter.is_active():
        for n in sorter.get_ready():
            heapq.heappush(ready, n)
        sorter.done(first := heapq.heappop(ready))
        yield nodes[first]


def check_calls(nodes: Iterable[NodeProto], functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Raises if a function of the model is recursive, or inlining would give too many nodes.

    A small file can do that: 40 nested functions that each call the next twice give 2**40 nodes.
    """
    calls = {key: list(map(callee, _nested(x.node))) for key, x in functions.items()}
    sizes: dict[FunctionKey, int] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            sizes[key] = 1 + sum(sizes[x] for x in calls.get(key, ()))
    except CycleError as error:
        cycle = " -> ".join(name for _, name, _ in reversed(error.args[1]))
        raise LoopwrightError(f"a function of the model is recursive: {cycle}.") from None
    if (size := sum(sizes.get(callee(node), 1) for node in _nested(nodes))) > _MAX_NODES:
        raise LoopwrightError(
            f"with its functions inlined the model has {size:,} nodes. The limit is {_MAX_NODES:,}."
        )


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    return [x.g for x in node.attribute if x.HasField("g")]


def _nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _nested(graph.node)


def _reads(node: NodeProto) -> set[str]:
    """Returns the node's inputs, and the outer names that its subgraphs read."""
    names = set(node.input)
    for graph in _subgraphs(node):
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {x.name for x in graph.output}.union(*map(_reads, graph.node)) - own
    return names
