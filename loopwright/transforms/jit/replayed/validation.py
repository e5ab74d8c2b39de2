"""Checks a new replay against the first call, which Python has made.

A dry run has only Loopwright arrays, so it cannot tell which results are plain NumPy arrays, and it
only models which results are views. The real call shows both.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.numpy._core.access import peek
from loopwright.numpy._core.arrays import BaseArray
from loopwright.transforms.jit.replayed.replay import Replay
from loopwright.transforms.jit.replayed.templates import ReplayState


def matches_real_call(replay: Replay, found: Sequence[Any], result: Any) -> bool:
    """Whether a replay would return and assign objects with the structure of the real call's.

    It also sets `replay.converted`, so that each array comes out as the kind that the real call
    gave.
    """
    blanks = [np.zeros(x.shape, x.dtype) for x in replay.graph.outputs.values()]
    call = ReplayState(found, blanks, {}, frozenset())
    pairs = [(replay.result(call), result)]
    for put, holder, key, value in replay.assignments:
        get = getattr if put is setattr else operator.getitem
        try:
            pairs.append((value(call), get(found[holder], key)))
        except (AttributeError, LookupError, ValueError):  # another thread has removed it
            return False
    outside, seen = set(map(id, found)), dict[int, Any]()
    for made, real in pairs:  # `pairs` grows during the loop
        if made is real or seen.get(id(made), pairs) is real:
            continue
        if not _is_array(made):
            if (parts := _parts(made, real)) is None:
                return False
            pairs += parts
        elif id(made) in seen or {id(made), id(real)} & outside or _kind(made) != _kind(real):
            return False
        seen[id(made)] = real
    replay.converted = frozenset(
        template
        for template, made in call.made.items()
        if _is_array(made) and type(seen.get(id(made), made)) is not type(made)
    )
    return True


def _is_array(x: Any) -> bool:
    return type(x) is np.ndarray or issubclass(type(x), BaseArray)


def _kind(x: Any) -> Any:
    return _is_array(x) and (x.shape, x.dtype, _is_read_only(peek(x)))


def _is_read_only(value: Any) -> bool:
    return type(value) is np.ndarray and not value.flags.writeable


def _parts(made: Any, real: Any) -> list[tuple[Any, Any]] | None:
    """Pairs up the items of two objects. Returns None if their types or keys differ."""
    if type(made) is not type(real):
        return None
    own, other = _items(made), _items(real)
    return [(own[key], other[key]) for key in own] if own.keys() == other.keys() else None


def _items(x: Any) -> dict[Any, Any]:
    if isinstance(x, list | tuple):
        return dict(enumerate(x))
    return x if isinstance(x, dict) else getattr(x, "__dict__", {})
