"""Draws a graph as SVG: a box for each node, in rows from the inputs down to the outputs."""

from __future__ import annotations

import os
from collections import defaultdict
from html import escape
from statistics import fmean
from typing import NamedTuple

from loopwright.files import as_path, write_atomically
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.node import CONSTANT, INPUT, Kind, type_of
from loopwright.graph.ir.printer import constant_text, params_of

_WIDTH, _HEIGHT, _GAP, _LONGEST = 200, 40, 24, 28
_COLOURS = {
    Kind.SOURCE: "#e2e8f0",
    Kind.ELEMENTWISE: "#dcfce7",
    Kind.VIEW: "#f8fafc",
    Kind.INJECTIVE: "#fef9c3",
    Kind.REDUCTION: "#fae8ff",
    Kind.CONTRACTION: "#bfdbfe",
    Kind.OPAQUE: "#fed7aa",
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
    drawn = dict.fromkeys([*graph.inputs.values(), *graph.nodes])
    numbers = {x: n for n, x in enumerate(x for x in drawn if x.primitive is not CONSTANT)}
    boxes = []
    for node in numbers:
        is_input, sources = node.primitive is INPUT, [x for x in node.operands if x in numbers]
        details = [constant_text(x) for x in node.operands if x not in numbers] + params_of(node)
        title = node.params["name"] if is_input else node.primitive.name
        own = [numbers[x] for x in dict.fromkeys(sources)]
        boxes.append(_Box(title, str(type_of(node)), ", ".join(details), node.kind, own))
    for name, node in graph.outputs.items():
        own = [numbers[node]] if node in numbers else []
        boxes.append(_Box(name, str(type_of(node)), name, Kind.SOURCE, own))
    return boxes


def _edge(start: tuple[float, float], end: tuple[float, float]) -> str:
    """Draws an edge. One that skips rows bows outwards, so that their boxes do not hide it."""
    (x, y), (u, v) = (start[0], start[1] + _HEIGHT), end
    bow = _WIDTH * 0.9 * (v - y > _GAP)
    curve = f"M{x},{y} C{x + bow},{y + _GAP / 2} {u + bow},{v - _GAP / 2} {u},{v}"
    return f'<path d="{curve}" fill="none" stroke="#64748b"/>'


def _drawn(box: _Box, x: float, y: float) -> str:
    title = box.title if len(box.title) <= _LONGEST else f"{box.title[: _LONGEST - 1]}…"
    return (
        f'<g><title>{_text(box.details)}</title><rect x="{x - _WIDTH / 2}" y="{y}" rx="6" '
        f'width="{_WIDTH}" height="{_HEIGHT}" fill="{_COLOURS[box.kind]}" stroke="#64748b"/>'
        f'<text x="{x}" y="{y + 17}" font-size="13">{_text(title)}</text>'
        f'<text x="{x}" y="{y + 33}" font-size="11" fill="#475569">{box.type}</text></g>'
    )


def _text(text: str) -> str:
    """Escapes text for XML, which cannot hold most control characters at all."""
    return escape("".join(c if c.isprintable() else "\ufffd" for c in text))
