"""Keeps the time that one jitted function spends on compiling near the time that this can save."""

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

INITIAL_SECONDS = 6.0  # seconds that a function may spend before it has earned any

# A derivative is mostly a step of some long loop, so for the first few only a share is counted.
_CHEAP_DERIVATIVES, _DERIVATIVE_WEIGHT = 2, 0.1

_PROGRESS_SECONDS = 1.0  # seconds from which a terminal gets a progress bar

# In seconds. Equal operations share a kernel, and so only the first pays for one.
_SECONDS_PER_NODE = 0.002
_SECONDS_PER_KERNEL = {
    Kind.ELEMENTWISE: 0.04,
    Kind.INJECTIVE: 0.1,
    Kind.REDUCTION: 0.2,
    Kind.CONTRACTION: 0.4,
    Kind.OPAQUE: 0.3,
}


class EagerWarning(UserWarning):
    """The compiler refused some work of a jitted function, which NumPy does in its place."""


class Cost:
    """An estimate of the seconds that compiling the nodes so far would take."""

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
    """Time that runs uncompiled earns as much time to compile."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._balance, self._options, self._derivatives = INITIAL_SECONDS, options, 0
        self._overrun = 0.0  # the most seconds by which a compilation has passed its estimate

    def earn(self, seconds: float) -> None:
        self._balance += seconds

    def affords(self, cost: Cost) -> bool:
        return (cost.seconds + self._overrun) * self._weight(cost) <= self._balance

    def compile(self, graph: Graph, cost: Cost, is_for_gpu: bool) -> Executable | None:
        """None if the compiler refuses the graph."""
        is_shown = (
            cost.seconds > _PROGRESS_SECONDS and sys.stderr is not None and sys.stderr.isatty()
        )
        defaults: dict[str, Any] = {"target": "cuda" if is_for_gpu else None, "progress": is_shown}
        start, weight = time.perf_counter(), self._weight(cost)
        self._derivatives += cost.has_derivative
        self._balance -= (deposit := cost.seconds * weight)  # at once, for other threads to see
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
        return (
            _DERIVATIVE_WEIGHT
            if cost.has_derivative and self._derivatives < _CHEAP_DERIVATIVES
            else 1
        )
