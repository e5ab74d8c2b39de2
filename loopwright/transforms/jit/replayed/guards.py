"""The reads of outside state that a dry run made. A replay needs them to come out the same."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

MISSING: Any = type("Missing", (), {})()

ARGUMENTS, KEYWORDS, FUNCTION = range(3)
"""The positions of the objects from which all reads start."""

Getter = Callable[[Any, Any], Any]
Fingerprint = Callable[[Any], Hashable]
"""All that a dry run can have learnt from an object, without further reads."""


class Origin(NamedTuple):
    """How the program names something, and where."""

    name: str
    file: str
    line: int

    def child(self, step: str) -> Origin:
        return self._replace(name=self.name + step)

    def explained(self, reason: str) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}, line {self.line}: it {reason}." + f"\n    {source}" * bool(source)


class Guard(NamedTuple):
    get: Getter
    holder: int  # the position of what is read from
    key: Any
    kind: type
    fingerprint: Fingerprint
    expected: Hashable


class Guards:
    """Each guard finds an object, which takes the next position."""

    def __init__(self) -> None:
        self._guards: list[Guard] = []
        self._origins: list[Origin] = []
        self.distinct: list[int] = []  # objects that the dry run took to be different ones
        self.same: list[tuple[int, int]] = []

    def add(self, guard: Guard, origin: Origin) -> None:
        self._guards.append(guard)
        self._origins.append(origin)

    def check(self, function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | Origin:
        """The object at each position, or else the first thing that is not as it was."""
        found = [args, kwargs, function]
        for get, holder, key, kind, fingerprint, expected in self._guards:
            if type(x := get(found[holder], key)) is not kind or fingerprint(x) != expected:
                return self.origin_at(len(found))
            found.append(x)
        for n, other in self.same:
            if found[n] is not found[other]:
                return self.origin_at(n)
        if len({id(found[n]) for n in self.distinct}) < len(self.distinct):
            last = {id(found[n]): n for n in self.distinct}
            return self.origin_at(next(n for n in self.distinct if last[id(found[n])] != n))
        return found

    def origin_at(self, position: int) -> Origin:
        return self._origins[position - FUNCTION - 1]
