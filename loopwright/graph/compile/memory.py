"""Plans one arena for the values between kernels. Those that never live at once share bytes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from loopwright.graph.compile.fusion import Group
from loopwright.graph.ir.node import Kind, Node
from loopwright.graph.ops.views import storage

_ALIGNMENT = 64


class Lifetime(NamedTuple):
    """From the step that writes a value to the last that reads it, both included."""

    bytes: int
    first: int
    last: int


class Arena(NamedTuple):
    offsets: Mapping[Hashable, int]
    bytes: int
    peak: int  # the most bytes that live at once, below which no plan can go


def plan(lifetimes: Mapping[Hashable, Lifetime]) -> Arena:
    """The largest values go first, each into the lowest gap among those that it lives beside."""
    keys = sorted(lifetimes, key=lambda key: -lifetimes[key].bytes)
    table = np.array([lifetimes[key] for key in keys], np.int64).reshape(-1, 3)
    sizes, firsts, lasts = -(-table[:, 0] // _ALIGNMENT) * _ALIGNMENT, table[:, 1], table[:, 2]
    offsets = np.zeros(len(keys), np.int64)
    for n in range(len(keys)):
        rivals = np.flatnonzero((firsts[:n] <= lasts[n]) & (lasts[:n] >= firsts[n]))
        rivals = rivals[np.argsort(offsets[rivals])]
        free = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        offsets[n] = free[np.argmax(np.append(offsets[rivals] - free[:-1] >= sizes[n], True))]
    changes = np.zeros(lasts.max(initial=0) + 2, np.int64)
    np.add.at(changes, firsts, sizes)
    np.add.at(changes, lasts + 1, -sizes)
    size, peak = (offsets + sizes).max(initial=0), changes.cumsum().max()
    return Arena(dict(zip(keys, offsets.tolist(), strict=True)), int(size), int(peak))


def overwritable(group: Group) -> Sequence[Node]:
    """The inputs that the result can take the place of: only that element needs each of theirs.

    A reduction or a product rules that out, as its partial results may pass through the output.
    """
    result = group.outputs[0]
    if any(node.kind is not Kind.ELEMENTWISE for node in group.nodes):
        return []
    sources = [storage(x) for x in group.inputs]
    alike = (x for x in group.inputs if (x.shape, x.dtype) == (result.shape, result.dtype))
    return [x for x in alike if sources.count(storage(x)) == 1]
