"""A bounded cache of compiled code by call signature, shared by ONNX, PyTorch and `lw.jit`."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class _Entry(Generic[T]):
    value: T
    last_use: int


class SignatureCache(Generic[T]):
    """Holds at most `capacity` values, and drops the least recently used one to make room.

    A signature is any hashable key, such as the shapes and dtypes of the arguments. One signature
    may have several values. A *guard* then says which of them suits the call in hand:

        code = cache.get(shapes, compile_now, guard=lambda code: code.constants == constants)

    There is no lock, so threads, finalizers and forked children may all use it. Each update is one
    dictionary operation. If two race, one may be lost, which costs at worst another compilation.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._clock, self._additions = itertools.count(), itertools.count()
        self._entries: dict[Hashable, tuple[_Entry[T], ...]] = {}  # the most recently used first
        self._building: dict[tuple[int, Hashable], threading.Event] = {}

    def get(
        self, signature: Hashable, build: Callable[[], T], guard: Callable[[T], bool] | None = None
    ) -> T:
        """Returns the value that `find` would, or else calls `build` and keeps its result.

        Threads that miss on one signature wait for a single `build`, which therefore must not
        `get` that signature itself. Nothing else waits. To never wait, use `find` and `add`.
        """
        if entry := self._lookup(signature, guard):
            return entry.value
        # With the process id in the key, a forked child never waits for a thread of its parent.
        key, done = (os.getpid(), signature), threading.Event()
        try:
            while (other := self._building.setdefault(key, done)) is not done:
                other.wait()
            entry = self._lookup(signature, guard)
            return entry.value if entry else self.add(signature, build())
        finally:
            if self._building.get(key) is done:
                del self._building[key]
            done.set()

    def find(self, signature: Hashable, guard: Callable[[T], bool] | None = None) -> T | None:
        """Returns the most recently used value that `guard` accepts, or None. It counts as used."""
        entry = self._lookup(signature, guard)
        return entry.value if entry else None

    def add(self, signature: Hashable, value: T) -> T:
        """Keeps `value` ahead of the other values of `signature`, and returns it."""
        entry = _Entry(value, next(self._clock))
        self._entries[signature] = (entry, *self._entries.get(signature, ()))
        if next(self._additions) < self._capacity:  # it cannot be full yet, so skip the sort
            return value
        kept = [(key, x) for key, entries in self._entries.copy().items() for x in entries]
        for key, stale in sorted(kept, key=lambda pair: -pair[1].last_use)[self._capacity :]:
            self._keep(key, tuple(x for x in self._entries.get(key, ()) if x is not stale))
        return value

    def discard(self, signature: Hashable, is_stale: Callable[[T], bool] | None = None) -> None:
        """Drops the values of `signature` for which `is_stale` holds, or by default all of them."""
        entries = self._entries.get(signature, ())
        self._keep(signature, tuple(x for x in entries if is_stale and not is_stale(x.value)))

    def values(self) -> list[T]:
        """Returns every value, without counting any as used."""
        return [x.value for entries in self._entries.copy().values() for x in entries]

    def _lookup(self, signature: Hashable, guard: Callable[[T], bool] | None) -> _Entry[T] | None:
        entries = self._entries.get(signature, ())
        for entry in entries:
            if guard is None or guard(entry.value):
                entry.last_use = next(self._clock)
                # Move it to the front. The entries are read again, since a guard may change them.
                if entry is not entries[0] and entry in (now := self._entries.get(signature, ())):
                    n = now.index(entry)
                    self._entries[signature] = (entry, *now[:n], *now[n + 1 :])
                return entry
        return None

    def _keep(self, signature: Hashable, entries: tuple[_Entry[T], ...]) -> None:
        if entries:
            self._entries[signature] = entries
        else:
            self._entries.pop(signature, None)
