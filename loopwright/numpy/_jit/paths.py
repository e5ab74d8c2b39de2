"""A compiled trace: one path through a function, with all that a call along it has to do."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loopwright.graph.executable import Executable
from loopwright.graph.node import Array, Shape
from loopwright.numpy._arrays import (
    BaseArray,
    Cell,
    Role,
    assign,
    new_array,
    strides_of,
    value_of,
    viewed,
    whole_of,
)
from loopwright.numpy._jit import slots
from loopwright.numpy._jit.frames import Frame
from loopwright.numpy._jit.tallies import Tally
from loopwright.numpy._jit.trace import Draw, Rewinder, Source
from loopwright.numpy._operands import as_array
from loopwright.numpy._trees import Builder
from loopwright.numpy._views import Strides, View


class Output(NamedTuple):
    position: int
    role: Role


class Leaf(NamedTuple):
    """An array of the frame, handed back as it is."""

    position: int


class Viewed(NamedTuple):
    """A view of an output or of a leaf, which shares its elements."""

    whole: Output | Leaf
    views: tuple[View, ...]


class Template(NamedTuple):
    """A nest whose leaves are outputs, leaves of the frame, or things that stay as they are."""

    leaves: Sequence[Any]
    build: Builder


@dataclass(frozen=True)
class Effects:
    """What a call leaves behind, in terms of the outputs of its graph."""

    result: Template
    writes: Sequence[tuple[int | Cell, int]]  # an array that is written in place, and the output
    bindings: Sequence[tuple[int, Template]]  # a slot, and its new value
    additions: Sequence[tuple[int, Any, Template]]  # a holder, a key that is new to it, its value
    reshapes: Sequence[tuple[int, Shape]]  # a leaf, and what was assigned to its `shape`
    skipped: Sequence[Tally]  # what only the call that is traced changes

    def apply(self, frame: Frame, outputs: Sequence[Array]) -> Any:
        made: dict[int, Any] = {}

        def whole(x: Any) -> Any:
            if type(x) is Output:
                if x.position not in made:
                    made[x.position] = _handed_over(outputs[x.position], x.role)
                return made[x.position]
            return frame.leaves[x.position] if type(x) is Leaf else x

        def value(x: Any) -> Any:  # if it called itself, that cycle would keep the outputs alive
            is_view = type(x) is Viewed
            return (
                functools.reduce(viewed, x.views, as_array(whole(x.whole))) if is_view else whole(x)
            )

        def filled(template: Template) -> Any:
            return template.build(map(value, template.leaves))

        for target, position in self.writes:
            array = frame.leaves[target] if isinstance(target, int) else whole_of(target)
            if isinstance(array, BaseArray):
                assign(array, outputs[position])
            else:
                array[...] = outputs[position]
        for slot, template in self.bindings:
            slots.write(frame.slots[slot], filled(template))
        for holder, key, template in self.additions:
            frame.holders[holder][key] = filled(template)
        result = filled(self.result)
        for position, shape in self.reshapes:  # last, as views start from the old shapes
            frame.leaves[position].shape = shape
        return result


@dataclass(frozen=True)
class Path:
    executable: Executable
    sources: Sequence[Source]  # of each input
    draws: Sequence[Draw]
    guards: list[bytes]  # the values that the first outputs must have
    strides: list[Strides] | None  # those that the leaves must have, if they matter
    is_speculative: bool  # whether a call may turn out not to fit it
    effects: Effects
    kept: Sequence[Any]  # so that no other object takes an identity that is in the key

    def takes(self, frame: Frame) -> bool:
        return self.strides is None or self.strides == list(map(strides_of, frame.leaves))

    def run(self, frame: Frame, rewind: Rewinder | None) -> list[Array]:
        return self.executable.run(list(map(plain, self._inputs(frame, rewind))))

    def _inputs(self, frame: Frame, rewind: Rewinder | None) -> list[Any]:
        """What each source holds for this call, once the draws are made."""
        drawn, leaves = {}, frame.leaves
        for draw in self.draws:
            if rewind:
                rewind.note(draw.state)
            drawn[id(draw)] = draw.function()
        return [leaves[x] if type(x) is int else drawn.get(id(x), x) for x in self.sources]

    def writes_an_alias(self, frame: Frame) -> bool:
        return writes_an_alias(frame, self.effects, self.sources)


def writes_an_alias(frame: Frame, effects: Effects, sources: Sequence[Source]) -> bool:
    """A trace takes its inputs to be apart, which matters if it writes one of them."""
    if not effects.writes:
        return False
    captured = (x for x in sources if isinstance(x, Cell | np.ndarray))
    groups: dict[int, list[tuple[Any, Array]]] = {}
    for key, x in (*enumerate(frame.leaves), *((x, x) for x in captured)):
        array = plain(x)
        groups.setdefault(id(array if array.base is None else array.base), []).append((key, array))
    written = {target if isinstance(target, int) else id(target) for target, _ in effects.writes}
    return any(
        np.may_share_memory(a, b)
        for group in groups.values()
        for n, (key, a) in enumerate(group)
        if len(group) > 1 and (key if isinstance(key, int) else id(key)) in written
        for _, b in (*group[:n], *group[n + 1 :])
    )


def plain(x: Any) -> Array:
    """The NumPy array of anything that can be an input."""
    if type(x) is np.ndarray:
        return x
    if isinstance(x, BaseArray):
        return np.asarray(value_of(x))
    return plain(whole_of(x)) if type(x) is Cell else np.asarray(x)


def _handed_over(array: Array, role: Role) -> Any:
    if role is Role.ARRAY:
        return new_array(array)
    return array.item() if role is Role.NUMBER else array[()]
