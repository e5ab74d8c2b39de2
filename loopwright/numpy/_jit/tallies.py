"""Logs and counters: what a function changes on each call, but never reads.

A compiled call skips them, as it skips `print`, so they count traces. That is right only while no
result depends on them. So every trace of every function watches them, and the first to read one
makes it ordinary state.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.numpy._jit.slots import Slot, identity

Place = Slot | list[Any]
"""The slot of an integer that is counted up, or a list that is appended to."""

TALLIES: dict[Hashable, weakref.ref[Tally]] = {}
"""By the identity of their places. Each lasts as long as a function that has met it."""


class Tally:
    def __init__(self, place: Place) -> None:
        self.place = place  # so that nothing else takes its identity
        self.is_read = False
        self.skipped_by: str | None = None  # the name of a function that has left it behind

    def note_read(self, reader: str) -> None:
        if self.skipped_by is None:
            self.is_read = True
        elif isinstance(self.place, list):
            raise LoopwrightError(
                f"{reader} reads a list that {self.skipped_by} appends to, but lw.jit took it for "
                "a log, and compiled calls have added nothing to it.\n"
                "  Append to it outside the jitted function."
            )
        else:
            raise LoopwrightError(
                f"{reader} reads an integer that {self.skipped_by} counts up, but lw.jit took it "
                "for a count of traces, and compiled calls have not changed it.\n"
                "  Keep it in an array, in an attribute of an object, or in an argument."
            )


def tally_of(place: Place) -> Tally:
    key = id(place) if isinstance(place, list) else identity(place)
    if (tally := find(key)) is None:
        forget = TALLIES.pop  # the globals may be gone when a program ends
        TALLIES[key] = weakref.ref(tally := Tally(place), lambda _: forget(key, None))
    return tally


def find(key: Hashable) -> Tally | None:
    return TALLIES[key]() if key in TALLIES else None


def _reading(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.__getattr__(name)(*args)


@Sequence.register  # so that it matches the patterns of a list
class WatchedLog:
    """Stands in for a log during a trace, and notes any use of it but adding to its end."""

    __class__ = list  # type: ignore[assignment]

    def __init__(self, log: list[Any]) -> None:
        self._log, self.is_read = log, False
        self.append, self.extend = log.append, log.extend

    def __iadd__(self, items: Any) -> WatchedLog:  # type: ignore[misc]
        self.extend(items)
        return self

    def __radd__(self, other: Any) -> Any:
        return other + self[:]

    def __repr__(self) -> str:
        return repr(self._log)  # as with an array, nothing depends on what is shown

    def __getattr__(self, name: str) -> Any:
        self.is_read = True
        return getattr(self._log, name)

    __len__, __iter__, __reversed__ = map(_reading, ("__len__", "__iter__", "__reversed__"))
    __contains__, __getitem__ = map(_reading, ("__contains__", "__getitem__"))
    __setitem__, __delitem__ = map(_reading, ("__setitem__", "__delitem__"))
    __add__, __mul__, __rmul__ = map(_reading, ("__add__", "__mul__", "__rmul__"))
    __eq__, __ne__, __reduce_ex__ = map(_reading, ("__eq__", "__ne__", "__reduce_ex__"))
