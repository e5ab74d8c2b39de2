"""Guards, which check that the outside state read by a dry run is the same before each replay."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

MISSING: Any = type("Missing", (), {})()

ARGUMENTS, KEYWORDS, FUNCTION = range(3)
"""The positions of the objects from which all reads start."""

Getter = Callable[[Any, Any], Any]


class Origin(NamedTuple):
    """The name of an object in the user's program, and the line that uses it, for messages."""

    name: str
    file: str
    line: int

    def child(self, step: str) -> Origin:
        return self._replace(name=self.name + step)

    def explained(self, reason: str) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}, line {self.line}: it {reason}." + f"\n    {source}" * bool(source)


class Guard(NamedTuple):
    """Requires `get(found[holder], key)` to have the type `kind` and the `expected` fingerprint."""

    get: Getter
    holder: int  # the position of the object to read from
    key: Any
    kind: type
    fingerprint: Callable[[Any], Hashable]
    expected: Hashable
    origin: Origin


class Guards:
    """The guards of one replay, in order. The object that each one reads is appended to `found`.

    An object's *position* is its index in that list, which is how the rest of this tier names it.
    """

    def __init__(self) -> None:
        self.reads: list[Guard] = []
        self.distinct: list[int] = []  # positions that must hold different objects
        self.same: list[tuple[int, int]] = []  # pairs of positions that must hold one object

    def check(self, function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | Origin:
        """Returns the object at each position, or else the `Origin` of the first failed guard."""
        found = [args, kwargs, function]
        for get, holder, key, kind, fingerprint, expected, origin in self.reads:
            if type(x := get(found[holder], key)) is not kind or fingerprint(x) != expected:
                return origin
            found.append(x)
        for n, other in self.same:
            if found[n] is not found[other]:
                return self.origin_at(n)
        if len({id(found[n]) for n in self.distinct}) < len(self.distinct):
            last = {id(found[n]): n for n in self.distinct}
            return self.origin_at(next(n for n in self.distinct if last[id(found[n])] != n))
        return found

    def origin_at(self, position: int) -> Origin:
        return self.reads[position - FUNCTION - 1].origin
