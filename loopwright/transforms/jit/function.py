"""The `jit` decorator, and the callable that it returns."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from inspect import signature
from types import MethodType
from typing import Any, overload
from weakref import WeakKeyDictionary

from loopwright.errors import LoopwrightError
from loopwright.graph.compile.compiling import CompileOptions
from loopwright.graph.graph import Graph
from loopwright.numpy._core import tracing
from loopwright.numpy._core.tracing import current_recorder, current_state, updated_state
from loopwright.transforms.jit.budget import Budget
from loopwright.transforms.jit.deferred.recording import Recording
from loopwright.transforms.jit.deferred.segments import Segments
from loopwright.transforms.jit.replayed.guards import Origin
from loopwright.transforms.jit.tiers import TierSelector

# The options of `Graph.compile`, with their defaults.
_DEFAULTS = {x: signature(Graph.compile).parameters[x].default for x in CompileOptions._fields}


@overload
def jit(f: Callable[..., Any], **options: Any) -> Jitted: ...
@overload
def jit(f: None = None, **options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(f: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Returns a faster `f`, with the same results, writes, side effects and errors.

    ```python
    @lw.jit
    def step(w, x):
        w -= 0.1 * lw.grad(loss)(w, x)
    ```

    Array operations are fused and compiled the second time that they run. If `f` is proved pure,
    its Python is skipped as well. `options` are those of `Graph.compile`. Without `f`, this returns
    a decorator.

    The result's `explain()` says whether Python is skipped, and if not, which line is the cause.
    Its `graphs` lists the array work that was recorded, to print, tune or export.
    """
    if unknown := options.keys() - _DEFAULTS:
        raise LoopwrightError(f"jit has no option {min(unknown)}. It takes those of Graph.compile.")
    if f is not None and not callable(f):
        raise LoopwrightError(f"jit takes a function, got {f!r}.")
    if options:
        CompileOptions.of(**_DEFAULTS | options)  # reports a bad option now, not at a later call
    return functools.partial(jit, **options) if f is None else Jitted(f, options)


class Jitted:
    """A jitted function, as `jit` returns it."""

    _jitted: Any = None

    def __init__(self, f: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._jitted, self._options = f, options
        name, self._budget = str(getattr(f, "__name__", "function")), Budget(options)
        self._tiers, self._segments = TierSelector(name, self._budget), Segments(name, self._budget)
        self._callers: set[int] = set()  # the threads that are in a call
        self._parts: Callable[[], Any] = lambda: (f, options)
        self._parts.__module__ = self.__module__
        self._parts.__qualname__ = f"{getattr(self, '__qualname__', '')}._parts"
        self._derivatives = WeakKeyDictionary[Any, TierSelector]()  # by differentiated code

    @property
    def graphs(self) -> list[Graph]:
        """The graph of each call that was proved pure, and of each compiled deferred segment."""
        proved = (self._tiers, *self._derivatives.values())
        graphs = [x for tiers in proved for x in tiers.graphs()]
        return graphs + self._segments.graphs(or_the_largest=not graphs)

    def explain(self) -> str:
        """Says which tier the last call ran in, and what kept it from being replayed."""
        name, blocker = self._tiers.name, self._tiers.blocker
        if not (self._tiers.calls or blocker):
            return f"{name} has not been called yet."
        if blocker is None:
            return f"{name} is replayed: it is proved pure, so calls skip its Python."
        if isinstance(blocker, Origin):
            blocker = blocker.explained(f"reads {blocker.name}, which keeps changing")
        lines = [f"{name} is deferred: its Python runs on every call.", blocker]
        if any(x.blocker is None for x in list(self._derivatives.values())):
            lines.append("A derivative that it takes is proved pure, and is replayed.")
        return "\n  ".join(lines)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"lw.jit({self._jitted!r})"

    def __reduce__(self) -> Any:
        """Pickles by name, as a plain function does, or by value if the name leads elsewhere."""
        name = getattr(self, "__qualname__", "")
        if _found(self.__module__, name) is not self:
            return Jitted, self._parts()
        # joblib and Dask workers cannot import `__main__`, so cloudpickle sends `_parts` by value.
        return (_unpickled, (self._parts,)) if self.__module__ == "__main__" else name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state, thread, function = current_state(), threading.get_ident(), self._jitted
        if thread in self._callers or (
            state and tracing.is_tracing()
        ):  # it is part of a larger call
            return function(*args, **kwargs)

        def deferred() -> Any:
            return Recording(self._segments, self._derivative).call(function, args, kwargs)

        self._callers.add(thread)
        try:
            if tracing.are_float_errors_watched():
                self._tiers.blocker = "It was asked to report floating-point errors, as NumPy does."
                with updated_state(recorder=None):
                    return function(*args, **kwargs)
            if state is None:
                return self._tiers.call(function, args, kwargs, deferred)
            with updated_state(recorder=None):
                return self._tiers.call(function, args, kwargs, deferred)
        finally:
            self._callers.discard(thread)

    def _derivative(self, of: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a gradient inside a deferred call. It may be replayed though its caller is not.

        A training step is often impure only because it logs, while its loss is pure.
        """
        recorder, key = current_recorder(), getattr(of, "__code__", type(of))
        if (tiers := self._derivatives.get(key)) is None:
            tiers = TierSelector(f"{self._tiers.name}_derivative", self._budget, is_nested=True)
            self._derivatives[key] = tiers

        def deferred() -> Any:
            with updated_state(recorder=recorder):
                return function(*args, **kwargs)

        with updated_state(recorder=None):
            return tiers.call(function, args, kwargs, deferred)


def _found(module: str, name: str) -> Any:
    parts = name.split(".")
    return functools.reduce(lambda x, y: getattr(x, y, None), parts, sys.modules.get(module))


def _unpickled(parts: Any) -> Any:
    owner = _found(parts.__module__, parts.__qualname__.rpartition(".")[0])
    return owner if getattr(owner, "_parts", None) is parts else Jitted(*parts())
