"""Draws a graph as SVG: a box for each node, in rows from the inputs down to the outputs."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from html import escape
from statistics import fmean
from typing import NamedTuple

from loopwright.files import as_path, write_atomically
from loopwright.graph.ir.calls import defined_by, regions_of
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.node import CONSTANT, Kind
from loopwright.graph.ir.printer import Printer

_WIDTH, _HEIGHT, _GAP, _LONGEST = 200, 40, 24, 28
_COLOURS = {
    Kind.SOURCE: "#e2e8f0",
    Kind.ELEMENTWISE: "#dcfce7",
    Kind.VIEW: "#f8fafc",
    Kind.INDEX: "#f8fafc",
    Kind.INJECTIVE: "#fef9c3",
    Kind.REDUCTION: "#fae8ff",
    Kind.CONTRACTION: "#bfdbfe",
    Kind.OPAQUE: "#fed7aa",
    Kind.CONTROL: "#a5f3fc",
    Kind.HOST: "#fecaca",
}


class _Box(NamedTuple):
    title: str
    type: str
    details: str  # shown on hovering
    kind: Kind
    sources: list[int]


def picture(graph: Dataflow, path: str | os.PathLike[str] | None) -> str:
    boxes = _boxes(graph)
    rows: list[int] = []
    members: dict[int, list[int]] = defaultdict(list)
    for n, box in enumerate(boxes):
        rows.append(1 + max((rows[x] for x in box.sources), default=-1))
        members[rows[n]].append(n)
    widest = max(map(len, members.values()), default=0)
    places: dict[int, tuple[float, float]] = {}  # the top centre of each box
    for row, own in sorted(members.items()):
        own.sort(key=lambda n: fmean([places[x][0] for x in boxes[n].sources] or [0]))
        for column, n in enumerate(own):
            x = (column + (widest - len(own) + 1) / 2) * (_WIDTH + _GAP) + _WIDTH / 2
            places[n] = x, _GAP + row * (_HEIGHT + _GAP)
    width, height = widest * (_WIDTH + _GAP) + _WIDTH, len(members) * (_HEIGHT + _GAP) + _GAP
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
        *(_edge(places[x], places[n]) for n, box in enumerate(boxes) for x in box.sources),
        *(_drawn(box, *places[n]) for n, box in enumerate(boxes)),
        "</svg>\n",
    ]
    if path is not None:
        write_atomically(as_path(path), "\n".join(lines).encode(), 0o666)
    return "\n".join(lines)


def _boxes(graph: Dataflow) -> list[_Box]:
    boxes, printer = list[_Box](), Printer.of(graph)
    made = _add(boxes, graph, printer)
    for (name, node), own in zip(graph.outputs.items(), made, strict=True):
        boxes.append(_Box(name, printer.type(node), name, Kind.SOURCE, own))
    return boxes


def _add(
    boxes: list[_Box], graph: Dataflow, printer: Printer, given: Sequence[list[int]] | None = None
) -> list[list[int]]:
    """Adds a box for each node, and returns the box of each output, or none for a constant.

    A region's inputs come from the `given` boxes, and it lies above the results of its call.
    """
    found: dict[Hashable, list[int]] = defaultdict(list)  # by node, and by the size that it finds
    for n, (name, node) in enumerate(graph.inputs.items()):
        title, own = (name, []) if given is None else (f"{graph.name}: {name}", given[n])
        found[node] = [len(boxes)]
        boxes.append(_Box(title, printer.type(node), "", node.kind, own))
    regions: dict[Hashable, list[list[list[int]]]] = {}
    for node in (x for x in graph.nodes if x.kind is not Kind.SOURCE):
        operands, call = [found[x] for x in node.operands], node.params.get("call")
        if inner := regions_of(node):
            if (key := (call, node.operands)) not in regions:
                start = len(operands) - len(inner[0].inputs)  # after a branch's predicate
                regions[key] = [_add(boxes, x, printer, operands[start:]) for x in inner]
            operands = [*operands[:1], *(x[node.params["result"]] for x in regions[key])]
        passed = {symbol for x in node.operands for symbol in x.symbols}
        operands += (found[x] for x in node.symbols if x not in passed)
        details = [printer.constant(x) for x in node.operands if x.primitive is CONSTANT]
        title = str(call) if node.kind is Kind.CONTROL else node.primitive.name
        own = list(dict.fromkeys(n for x in operands for n in x))
        for made in (node, *defined_by(node)):
            found[made] = found[made] or [len(boxes)]
        text = ", ".join(details + printer.params(node))
        boxes.append(_Box(title, printer.type(node), text, node.kind, own))
    return [found[x] for x in graph.outputs.values()]


def _edge(start: tuple[float, float], end: tuple[float, float]) -> str:
    """Draws an edge. One that skips rows bows outwards, so that their boxes do not hide it."""
    (x, y), (u, v) = (start[0], start[1] + _HEIGHT), end
    bow = _WIDTH * 0.9 * (v - y > _GAP)
    curve = f"M{x},{y} C{x + bow},{y + _GAP / 2} {u + bow},{v - _GAP / 2} {u},{v}"
    return f'<path d="{curve}" fill="none" stroke="#64748b"/>'


def _drawn(box: _Box, x: float, y: float) -> str:
    title, type = (x if len(x) <= _LONGEST else f"{x[: _LONGEST - 1]}…" for x in box[:2])
    details = box.details if type == box.type else f"{box.type} {box.details}"
    return (
        f'<g><title>{_text(details)}</title><rect x="{x - _WIDTH / 2}" y="{y}" rx="6" '
        f'width="{_WIDTH}" height="{_HEIGHT}" fill="{_COLOURS[box.kind]}" stroke="#64748b"/>'
        f'<text x="{x}" y="{y + 17}" font-size="13">{_text(title)}</text>'
        f'<text x="{x}" y="{y + 33}" font-size="11" fill="#475569">{_text(type)}</text></g>'
    )


def _text(text: str) -> str:
    """Escapes text for XML, which cannot hold most control characters at all."""
    return escape("".join(c if c.isprintable() else "\ufffd" for c in text))
