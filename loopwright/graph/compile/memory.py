"""Lays out the values between kernels in one arena. Those never live at once share memory."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from loopwright.graph.compile.fusion import FusionGroup
from loopwright.graph.ir.node import Kind, Node
from loopwright.graph.ops.views import storage

_ALIGNMENT = 64


class Lifetime(NamedTuple):
    """A value's size, the step that writes it, and the last step that reads it."""

    bytes: int
    first: int
    last: int


class Arena(NamedTuple):
    offsets: Mapping[Hashable, int]
    bytes: int
    peak: int  # the most bytes that live at once, below which no plan can go


def plan(lifetimes: Mapping[Hashable, Lifetime]) -> Arena:
    """Places the largest values first, each in the lowest gap that is free during its lifetime."""
    keys = sorted(lifetimes, key=lambda key: -lifetimes[key].bytes)
    table = np.array([lifetimes[key] for key in keys], np.int64).reshape(-1, 3)
    sizes, firsts, lasts = -(-table[:, 0] // _ALIGNMENT) * _ALIGNMENT, table[:, 1], table[:, 2]
    offsets = np.zeros(len(keys), np.int64)
    for n in range(len(keys)):
        overlapping = np.flatnonzero((firsts[:n] <= lasts[n]) & (lasts[:n] >= firsts[n]))
        overlapping = overlapping[np.argsort(offsets[overlapping])]
        free = np.maximum.accumulate(np.append(0, offsets[overlapping] + sizes[overlapping]))
        offsets[n] = free[np.argmax(np.append(offsets[overlapping] - free[:-1] >= sizes[n], True))]
    changes = np.zeros(lasts.max(initial=0) + 2, np.int64)
    np.add.at(changes, firsts, sizes)
    np.add.at(changes, lasts + 1, -sizes)
    size, peak = (offsets + sizes).max(initial=0), changes.cumsum().max()
    return Arena(dict(zip(keys, offsets.tolist(), strict=True)), int(size), int(peak))


def overwritable(group: FusionGroup) -> Sequence[Node]:
    """Returns the inputs that the kernel's result may overwrite in place.

    That needs an elementwise kernel, since a reduction may keep partial results in its output.
    """
    result = group.outputs[0]
    if any(node.kind is not Kind.ELEMENTWISE for node in group.nodes):
        return []
    sources = [storage(x) for x in group.inputs]
    alike = (x for x in group.inputs if (x.shape, x.dtype) == (result.shape, result.dtype))
    return [x for x in alike if sources.count(storage(x)) == 1]
