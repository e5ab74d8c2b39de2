"""Lays out the values between kernels in one arena. Those never live at once share memory."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from loopwright.graph.compile.fusion import FusionGroup
from loopwright.graph.compile.planning import KernelTask, NativeStep
from loopwright.graph.ir.node import Kind, Node
from loopwright.graph.ops.moves import SCATTER
from loopwright.graph.ops.updates import UPDATE_SLICE
from loopwright.graph.ops.views import storage
from loopwright.ir.sizes import Dim, estimate, maximum

_ALIGNMENT = 64


class Lifetime(NamedTuple):
    """A value's size, the step that writes it, and the last step that reads it."""

    bytes: Dim
    first: int
    last: int


class Arena(NamedTuple):
    offsets: Mapping[Hashable, Dim]
    bytes: Dim
    peak: Dim  # the most bytes that live at once, below which no plan can go


class Liveness:
    """Finds the lifetime of each result of `steps` that is not `external`.

    `owned` are external values that may be overwritten, each with the one that may end up there.
    """

    def __init__(
        self, steps: Sequence[NativeStep], external: Container[Hashable], owned: Mapping[Any, Node]
    ) -> None:
        self._external, self._owned = external, owned
        self._last: dict[Hashable, int] = {
            storage(x): n for n, step in enumerate(steps) for x in step.group.inputs
        }
        self.lifetimes: dict[Hashable, Lifetime] = {}
        self.reused: dict[Hashable, Hashable] = {}  # results that take over an argument's bytes
        self.results: list[list[Hashable]] = []  # for each step; one that is unused has no node
        self.overwrites: list[int | None] = []  # for each step, the position of that argument
        for n, step in enumerate(steps):
            used = {x.params.get("result", 0): x for x in step.group.outputs}
            self.results.append([used.get(k, (n, k)) for k in range(len(step.result_types))])
            self.overwrites.append(self._reuse(n, step) if isinstance(step, KernelTask) else None)
            for key, (shape, dtype) in zip(self.results[n], step.result_types, strict=True):
                if key not in external and key not in self.reused:
                    size = math.prod(shape) * dtype.itemsize
                    self.lifetimes[key] = Lifetime(size, n, self._last.get(key, n))

    def _reuse(self, step: int, task: KernelTask) -> int | None:
        """Gives the kernel's result the memory of an argument that dies in it, if there is one."""
        result = task.group.outputs[0]
        for n, (x, _) in enumerate(task.definition.arguments):
            key = self.reused.get(storage(x), storage(x))
            is_free = key in self.lifetimes or key in self._owned
            is_free &= storage(x) in self._owned or storage(x) not in self._external
            if result in self._external:
                is_free &= self._owned.get(key) is result
            if is_free and self._last.get(storage(x)) == step and x in _overwritable(task.group):
                self.reused[result] = key
                if key in self.lifetimes:
                    self.lifetimes[key] = self.lifetimes[key]._replace(last=self._last[result])
                return n
        return None


def _overwritable(group: FusionGroup) -> Sequence[Node]:
    """Returns the inputs that the kernel's result may overwrite in place.

    That needs an update of the input, or an elementwise kernel, since a reduction may keep partial
    results in its output.
    """
    result, sources = group.outputs[0], [storage(x) for x in group.inputs]
    alike = [x for x in group.inputs if (x.shape, x.dtype) == (result.shape, result.dtype)]
    if result.primitive in (UPDATE_SLICE, SCATTER):
        read = [x for node in group.nodes for x in node.operands]
        alike = [x for x in alike if x is result.operands[0] and read.count(x) == 1]
    elif any(node.kind is not Kind.ELEMENTWISE for node in group.nodes):
        return []
    return [x for x in alike if sources.count(storage(x)) == 1]


def plan(lifetimes: Mapping[Hashable, Lifetime]) -> Arena:
    """Packs the values of a fixed size, and stacks slots for the others on top of them."""
    fixed = _packed({key: x for key, x in lifetimes.items() if type(x.bytes) is int})
    offsets, end = dict(fixed.offsets), fixed.bytes
    for slot in _slots({key: x for key, x in lifetimes.items() if type(x.bytes) is not int}):
        offsets |= dict.fromkeys(slot, end)
        largest = reduce(maximum, dict.fromkeys(lifetimes[key].bytes for key in slot))
        end += (largest + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    return Arena(offsets, end, fixed.peak + end - fixed.bytes)


def _packed(lifetimes: Mapping[Hashable, Lifetime]) -> Arena:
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


def _slots(lifetimes: Mapping[Hashable, Lifetime]) -> list[list[Hashable]]:
    """Groups values that are never live at once. The likely largest go first, so they meet."""
    slots: list[list[Hashable]] = []
    busy: list[int] = []  # for each slot, a bit for each step in which it is taken
    for key in sorted(lifetimes, key=lambda key: -estimate(lifetimes[key].bytes)):
        steps = (2 << lifetimes[key].last) - (1 << lifetimes[key].first)
        if (n := next((n for n, taken in enumerate(busy) if not taken & steps), None)) is None:
            n, slots, busy = len(slots), [*slots, []], [*busy, 0]
        slots[n].append(key)
        busy[n] |= steps
    return slots
