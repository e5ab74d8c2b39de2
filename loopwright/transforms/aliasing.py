"""Detects a write to an argument of `grad` through an alias, which its traced copy would miss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.numpy._core.tracing import Deferred, to_numpy

_BUDGET = 1 << 16  # total bytes of one argument to compare while the function runs
_MIN_CHARGE = 1 << 8  # bytes that even the smallest comparison takes from the budget


class AliasCheck:
    """Compares the caller's array with the traced copy that the differentiated function has.

    Each read of the copy compares the two, until that has used up a budget of bytes. After that
    there is only one more comparison, at the end.
    """

    def __init__(self, read: Callable[[], Any], copy: Any) -> None:
        self._read, self._copy, self._budget = read, copy, _BUDGET

    def on_read(self) -> None:
        if self._budget < 0:
            return
        now, old = self._read(), self._copy
        if now is not old and not (isinstance(old, Deferred) and now is old.value):
            self._budget -= max(old.size * old.dtype.itemsize, _MIN_CHARGE)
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
    now, old = to_numpy(now), to_numpy(old)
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
