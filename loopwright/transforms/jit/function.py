"""`jit` itself, which chooses a tier for each call."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from types import MethodType
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.graph.compiling import Options
from loopwright.graph.graph import Graph
from loopwright.numpy import _scopes
from loopwright.numpy._deferred import are_float_errors_watched
from loopwright.runtime.devices import current_gpu
from loopwright.transforms.jit.budget import Budget
from loopwright.transforms.jit.dry_run import dry_run
from loopwright.transforms.jit.guards import Origin
from loopwright.transforms.jit.recording import Recording
from loopwright.transforms.jit.replay import Replay
from loopwright.transforms.jit.segments import Segments

MOST_REPLAYS = 16  # the least recently used is dropped
_FREE_MISSES = 3  # dry runs in a row that lead to no replay, after which they get rarer
_DRY_SHARE = 0.05  # of a function's time that they may then take
_DEFAULTS = {"target": None, "log": None, "threads": None, "exact": True, "progress": False}


def jit(f: Callable[..., Any] | None = None, **options: Any) -> Any:
    """A faster `f`, with the same results, writes, side effects and errors.

    ```python
    @lw.jit
    def step(w, x):
        w -= 0.1 * lw.grad(loss)(w, x)
    ```

    Array operations are fused and compiled once they have come twice. If `f` is proved pure, its
    Python is skipped as well. `options` are those of `Graph.compile`. Without `f`, it returns a
    decorator.

    The result's `explain()` says whether Python is skipped, and if not, which line is the cause.
    Its `graphs` lists the array work that was recorded, to print, tune or export.
    """
    if unknown := options.keys() - _DEFAULTS:
        raise LoopwrightError(f"jit has no option {min(unknown)}. It takes those of Graph.compile.")
    if f is not None and not callable(f):
        raise LoopwrightError(f"jit takes a function, got {f!r}.")
    if options:
        Options.of(**_DEFAULTS | options)  # a bad one is an error now, and not at some later call
    return functools.partial(jit, **options) if f is None else Jitted(f, options)


class Jitted:
    """What `jit` returns. It needs no lock, as a race between threads only costs time."""

    _jitted: Any = None

    def __init__(self, f: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._jitted, self._options = f, options
        self._name, self._budget = str(getattr(f, "__name__", "function")), Budget(options)
        self._segments = Segments(self._name, self._budget)
        self._replays: tuple[Replay, ...] = ()
        self._proved: tuple[Replay, ...] = ()  # the same, oldest first
        self._objection: str | Origin | None = None  # to replaying the last call
        self._calls = self._misses = self._next_dry_run = 0
        self._dry_seconds = 0.0  # that are still to be made up for

    @property
    def graphs(self) -> list[Graph]:
        """That of each call which was proved pure, and of the deferred work that was compiled."""
        return [x.graph for x in self._proved if x.graph.outputs] + self._segments.graphs()

    def explain(self) -> str:
        """Which tier the last call was in, and what kept it from the faster one."""
        if not self._calls:
            return f"{self._name} has not been called yet."
        if (objection := self._objection) is None:
            return f"{self._name} is replayed: it is proved pure, so calls skip its Python."
        if isinstance(objection, Origin):
            objection = objection.explained(f"reads {objection.name}, which keeps changing")
        return f"{self._name} is deferred: its Python runs on every call.\n  {objection}"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"lw.jit({self._jitted!r})"

    def __reduce__(self) -> Any:
        """By its name if that is where it is, as a function is."""
        name = getattr(self, "__qualname__", "")
        found = functools.reduce(
            lambda x, y: getattr(x, y, None), name.split("."), sys.modules.get(self.__module__)
        )
        return name if found is self else (Jitted, (self._jitted, self._options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (scope := _scopes.current()) is None:
            return self._call(args, kwargs)
        if scope.modes or (scope.recorder is not None and scope.recorder.is_dry):
            return self._jitted(*args, **kwargs)  # it is a part of what is being traced
        with _scopes.entered(recorder=None):
            return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        function, device, changed = self._jitted, current_gpu(), None
        self._calls += 1
        if are_float_errors_watched():
            self._objection = "It was asked to report floating-point errors, as only NumPy does."
            return function(*args, **kwargs)
        for replay in (x for x in self._replays if x.device == device):
            if isinstance(found := replay.guards.check(function, args, kwargs), list):
                return self._replayed(replay, found, args, kwargs)
            changed = changed or found
        is_due = self._calls >= self._next_dry_run and self._dry_seconds <= 0
        if not (is_due or self._misses < _FREE_MISSES):
            if changed and not isinstance(self._objection, str):
                self._objection = changed
            return self._deferred(args, kwargs)
        start = time.perf_counter()
        proof = dry_run(function, args, kwargs, self._name, self._budget)
        self._misses += _FREE_MISSES if isinstance(proof, str) else 1
        self._next_dry_run = self._calls + 2 ** min(self._misses, 20)
        self._dry_seconds = time.perf_counter() - start
        if isinstance(proof, str):
            self._objection = proof
            return self._deferred(args, kwargs)
        return self._first(proof, changed, args, kwargs)

    def _first(
        self, replay: Replay, changed: Origin | None, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Python makes the first call, as there may be no second, and it may raise an error."""
        self._objection = changed if self._misses > _FREE_MISSES else None
        start = time.perf_counter()
        if self._objection or replay.device:
            result = self._deferred(args, kwargs)
        else:
            result = self._jitted(*args, **kwargs)
            replay.python_seconds = time.perf_counter() - start
            self._budget.balance += replay.python_seconds
        self._replays = kept = (replay, *self._replays[: MOST_REPLAYS - 1])
        self._proved = tuple(x for x in (*self._proved, replay) if x in kept)
        return result

    def _replayed(self, replay: Replay, found: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if replay is not self._replays[0]:
            self._replays = (replay, *(x for x in self._replays if x is not replay))
        if isinstance(outputs := replay.outputs(found, self._budget), str):
            self._objection = outputs[0].upper() + outputs[1:]
            return self._deferred(args, kwargs)
        self._objection, self._misses = None, 0
        return replay.finish(found, outputs)

    def _deferred(self, args: Any, kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter()
        try:
            return Recording(self._segments).call(self._jitted, args, kwargs)
        finally:
            self._dry_seconds -= (time.perf_counter() - start) * _DRY_SHARE
