"""Walks over any directed acyclic graph, at depths beyond Python's recursion limit."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

Recursion: TypeAlias = Generator["Recursion[Any]", Any, T]
"""A recursive function written as a generator: `x = yield f(y)` stands for `x = f(y)`."""


def run(call: Recursion[T]) -> T:
    """Runs a recursive generator to its result, on an explicit stack so that any depth works."""
    stack: list[Recursion[Any]] = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
    return result  # type: ignore[no-any-return]


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yields each node of a DAG once, after its children."""
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(children(node)))
                break
        else:
            pending.pop()
            if path:
                yield path.pop()
