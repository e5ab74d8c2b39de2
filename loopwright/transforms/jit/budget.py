"""Limits the time that a jitted function spends compiling to about the time that this can save."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Hashable
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.graph.graph import Graph
from loopwright.graph.ir.node import Kind, Node
from loopwright.graph.runtime.executable import Executable

INITIAL_SECONDS = 6.0  # a function's starting balance
MAX_SLOW_RUNS = 3  # native code is dropped after losing to NumPy this many times in a row

# A derivative is usually a step of a long training loop, so the first few are charged less.
_CHEAP_DERIVATIVES, _DERIVATIVE_WEIGHT = 2, 0.1

_PROGRESS_SECONDS = 1.0  # a longer compilation shows a progress bar on a terminal

# Estimates of compile time. Equal operations share a kernel, so only the first pays for one.
_SECONDS_PER_NODE = 0.002
_SECONDS_PER_KERNEL = {
    Kind.ELEMENTWISE: 0.04,
    Kind.INJECTIVE: 0.1,
    Kind.REDUCTION: 0.2,
    Kind.CONTRACTION: 0.4,
    Kind.OPAQUE: 0.3,
}


class EagerWarning(UserWarning):
    """Warns that part of a jitted function did not compile, and runs in NumPy instead."""


class Cost:
    """An estimate of the seconds needed to compile the nodes that have been added."""

    def __init__(self) -> None:
        self.seconds, self.has_derivative = 0.0, False
        self._kernels: set[Hashable] = set()

    def add(self, node: Node) -> None:
        self.seconds += _SECONDS_PER_NODE
        kernel = node.primitive, node.dtype, *(x.shape for x in node.operands)
        if kernel not in self._kernels:
            self._kernels.add(kernel)
            self.seconds += _SECONDS_PER_KERNEL.get(node.kind, 0)


class Budget:
    """A balance of seconds to spend on compiling. Each second run in NumPy earns one more."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._balance, self._options, self._derivatives = INITIAL_SECONDS, options, 0
        self._overrun = 0.0  # the most seconds by which a compilation has exceeded its estimate

    def earn(self, seconds: float) -> None:
        self._balance += seconds

    def affords(self, cost: Cost) -> bool:
        return (cost.seconds + self._overrun) * self._weight(cost) <= self._balance

    def compile(self, graph: Graph, cost: Cost, is_for_gpu: bool) -> Executable | None:
        """Compiles `graph` and charges the time. Warns and returns None if it does not compile."""
        is_long = cost.seconds > _PROGRESS_SECONDS
        is_shown = is_long and sys.stderr is not None and sys.stderr.isatty()
        defaults: dict[str, Any] = {"target": "cuda" if is_for_gpu else None, "progress": is_shown}
        start, weight = time.perf_counter(), self._weight(cost)
        self._derivatives += cost.has_derivative
        self._balance -= (deposit := cost.seconds * weight)  # up front, for other threads to see
        try:
            return graph.compile(**defaults | self._options)
        except LoopwrightError as error:
            message = f"lw.jit runs a part of {graph.name} eagerly, as it did not compile: {error}"
            warnings.warn(message, EagerWarning, stacklevel=2)
            return None
        finally:
            took = time.perf_counter() - start
            self._balance += deposit - took * weight
            self._overrun = max(self._overrun, min(took - cost.seconds, INITIAL_SECONDS / 2))

    def _weight(self, cost: Cost) -> float:
        is_cheap = cost.has_derivative and self._derivatives < _CHEAP_DERIVATIVES
        return _DERIVATIVE_WEIGHT if is_cheap else 1


def is_slower(native: float, in_numpy: float) -> bool:
    """Whether native code took longer than NumPy, by more than timing noise."""
    return native > 1.2 * in_numpy + 1e-3
