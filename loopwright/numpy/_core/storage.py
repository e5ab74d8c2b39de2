"""Memory that has more than one name under `grad`. Plain memory cannot hold a derivative."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.numpy._core.devices import on_host
from loopwright.numpy._core.tracing import Deferred, computed

_BUDGET = 1 << 16  # bytes of an argument to compare at its reads, in all
_LEAST = 1 << 8  # what a comparison counts as at least


def has_aliases(storage: Any) -> bool:
    """Whether anything but `cell` can reach the memory of its `value`.

    The counts of references are set against those of a like array that has no other names.
    """
    if type(storage.value) is not np.ndarray:
        return False
    if storage.value.base is None:
        return _references(storage) != _references(SimpleNamespace(value=np.empty(0)))
    if type(storage.value.base) is not np.ndarray or not storage.value.base.flags.owndata:
        return True
    return _references(storage) != _references(SimpleNamespace(value=np.empty(1)[:]))


def _references(storage: Any) -> tuple[int, int]:
    is_view = storage.value.base is not None
    return sys.getrefcount(storage.value), sys.getrefcount(storage.value.base) if is_view else 0


class Original:
    """The caller's array, while a function that is being differentiated has a traced copy of it.

    If the function changes the one and then reads the other, it would miss the change. So reads
    compare the two. Once that has cost enough, there is only one more comparison, at the end.
    """

    def __init__(self, read: Callable[[], Any], copy: Any) -> None:
        self._read, self._copy, self._budget = read, copy, _BUDGET

    def on_read(self) -> None:
        if self._budget < 0:
            return
        now, old = self._read(), self._copy
        if now is not old and not (isinstance(old, Deferred) and now is old.value):
            self._budget -= max(old.size * old.dtype.itemsize, _LEAST)
            if self._budget >= 0:
                _require_same(now, old)

    def at_end(self) -> None:
        if self._budget < 0:
            _require_same(self._read(), self._copy)


def _is_pending(x: Any) -> bool:
    return isinstance(x, Deferred) and x.value is None


def _require_same(now: Any, old: Any) -> None:
    if now is old or (_is_pending(now) and _is_pending(old) and now.node is old.node):
        return
    now, old = (on_host(computed(x)) for x in (now, old))
    if isinstance(now, np.ndarray) and isinstance(old, np.ndarray):
        now, bits = np.asarray(now, old.dtype), f"u{old.itemsize}"
        if (
            now.tobytes() == old.tobytes()
            if old.nbytes <= _BUDGET
            else np.array_equal(now.view(bits), old.view(bits))
        ):
            return
    raise LoopwrightError(
        "an array was written under another name, while a function was being differentiated by "
        "it.\n  Write through the function's argument, or pass a copy."
    )
