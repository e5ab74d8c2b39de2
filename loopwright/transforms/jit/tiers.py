"""Chooses the tier for each call of a jitted function, from how its earlier calls went."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from loopwright.graph.graph import Graph
from loopwright.graph.signature_cache import SignatureCache
from loopwright.runtime.devices import current_gpu
from loopwright.transforms.jit.budget import Budget
from loopwright.transforms.jit.replayed.dry_run import dry_run
from loopwright.transforms.jit.replayed.guards import Origin
from loopwright.transforms.jit.replayed.replay import Replay
from loopwright.transforms.jit.replayed.validation import matches_real_call

MAX_REPLAYS = 16  # per function. One that is not used again within this many calls is dropped too
_FREE_MISSES = 3  # fruitless dry runs in a row, after which they back off exponentially
_DRY_SHARE = 0.05  # the share of a function's time that dry runs may then take

# Recording a node takes about as long as writing this many bytes and reading them back.
_BYTES_PER_NODE = 1 << 15


class TierSelector:
    """Holds a function's replays, and decides when to try another dry run.

    It needs no lock, since a race between threads only costs time. `is_nested` marks a gradient
    inside a deferred call, where a replay has a cost: it cannot fuse with the rest of the call.
    """

    def __init__(self, name: str, budget: Budget, is_nested: bool = False) -> None:
        self.name, self.calls = name, 0
        self.blocker: str | Origin | None = None  # why it is deferred, or which read keeps changing
        self._budget, self._is_nested = budget, is_nested
        self._replays = SignatureCache[Replay](MAX_REPLAYS)  # by device; guards check the rest
        self._is_impure = False  # according to the last dry run
        self._misses = self._next_dry_run = 0
        self._dry_seconds = 0.0  # dry-run time that deferred calls have not yet paid off

    def graphs(self) -> list[Graph]:
        replays = sorted(self._replays.values(), key=lambda x: x.first_call)
        return [x.graph for x in replays if x.graph.outputs]

    def call(
        self, function: Any, args: Any, kwargs: dict[str, Any], deferred: Callable[[], Any]
    ) -> Any:
        """Calls `function` in the best tier. `deferred()` makes the call in the deferred tier."""
        checks: list[Any] = []  # the result of the guards of each replay that was tried
        self.calls += 1

        def passes(replay: Replay) -> bool:
            checks.append(replay.guards.check(function, args, kwargs))
            return type(checks[-1]) is list

        if (replay := self._replays.find(current_gpu(), passes)) is None:
            return self._on_miss(function, args, kwargs, deferred, checks[0] if checks else None)
        replay.is_repeated = True
        if isinstance(outputs := replay.outputs(checks[-1], self._budget), str):
            self.blocker = outputs
            return self._deferred(deferred)
        self.blocker, self._misses = None, 0
        return replay.finish(checks[-1], outputs)

    def _on_miss(
        self, function: Any, args: Any, kwargs: Any, deferred: Callable[[], Any], changed: Any
    ) -> Any:
        """Makes a call that no replay fits. `changed` is the first read whose guard failed."""
        device, oldest = current_gpu(), self.calls - MAX_REPLAYS
        if changed:
            self._replays.discard(device, lambda x: not x.is_repeated and x.first_call <= oldest)
        is_backing_off = self._misses >= _FREE_MISSES
        if is_backing_off and changed and not self._is_impure:
            self.blocker = changed
        is_due = self.calls >= self._next_dry_run and self._dry_seconds <= 0
        if (is_backing_off and not is_due) or not (proved := self._proved(function, args, kwargs)):
            return self._deferred(deferred)
        if not isinstance(found := proved.guards.check(function, args, kwargs), list):
            self.blocker = found
            return self._deferred(deferred)

        # Python makes the first call, as there may be no second, and it may raise an error.
        is_changing = is_backing_off and isinstance(self.blocker, Origin)
        blocker = self.blocker if is_changing else None
        self.blocker, start = "Its last call raised an error.", time.perf_counter()
        if is_changing or device:
            result = self._deferred(deferred)
        else:
            result = function(*args, **kwargs)
            proved.python_seconds = time.perf_counter() - start
            self._budget.earn(proved.python_seconds)
        if not matches_real_call(proved, found, result):
            blocker = proved.blocker = "What it gives back or stores is not as in a dry run."
        self.blocker, proved.first_call = blocker, self.calls
        self._replays.add(device, proved)
        return result

    def _proved(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Replay | None:
        """Makes a dry run, and returns its replay. If there is none, it notes why and backs off."""
        start = time.perf_counter()
        proof = dry_run(function, args, kwargs, self.name, self._budget)
        if self._is_nested and isinstance(proof, Replay) and _is_better_fused(proof.graph):
            proof = "Its results are so large that it is better fused with what reads them."
        self._is_impure = isinstance(proof, str)
        self._misses += _FREE_MISSES if self._is_impure else 1
        self._next_dry_run = self.calls + 2 ** min(self._misses, 20)
        self._dry_seconds = time.perf_counter() - start
        if isinstance(proof, Replay):
            return proof
        self.blocker = proof
        return None

    def _deferred(self, deferred: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        try:
            return deferred()
        finally:
            self._dry_seconds -= (time.perf_counter() - start) * _DRY_SHARE


def _is_better_fused(graph: Graph) -> bool:
    return sum(x.nbytes for x in graph.outputs.values()) > _BYTES_PER_NODE * len(graph.nodes)
