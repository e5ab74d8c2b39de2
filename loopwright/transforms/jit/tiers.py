"""Chooses the tier for each call of one function, from how its earlier calls went."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from loopwright.graph.graph import Graph
from loopwright.runtime.devices import current_gpu
from loopwright.transforms.jit.budget import Budget
from loopwright.transforms.jit.replayed.dry_run import dry_run
from loopwright.transforms.jit.replayed.guards import Origin
from loopwright.transforms.jit.replayed.replay import Replay
from loopwright.transforms.jit.replayed.validation import matches_real_call

MAX_REPLAYS = 16  # the least recently used is dropped, as is one that so many calls do not repeat
_FREE_MISSES = 3  # dry runs in a row that lead to no replay, after which they get rarer
_DRY_SHARE = 0.05  # of a function's time that they may then take

# Recording a node takes about as long as a round trip of so many bytes through memory.
_BYTES_PER_NODE = 1 << 15


class TierSelector:
    """It needs no lock, as a race between threads only costs time.

    If the function `is_a_part` of a deferred one, a replay keeps it from fusing with the rest.
    """

    def __init__(self, name: str, budget: Budget, is_nested: bool = False) -> None:
        self.name, self.calls = name, 0
        self.blocker: str | Origin | None = None  # to replaying, or else what keeps changing
        self._budget, self._is_nested = budget, is_nested
        self._replays: tuple[Replay, ...] = ()
        self._is_impure = False  # by the last dry run
        self._misses = self._next_dry_run = 0
        self._dry_seconds = 0.0  # that are still to be made up for

    def graphs(self) -> list[Graph]:
        replays = sorted(self._replays, key=lambda x: x.first_call)
        return [x.graph for x in replays if x.graph.outputs]

    def call(
        self, function: Any, args: Any, kwargs: dict[str, Any], deferred: Callable[[], Any]
    ) -> Any:
        """`deferred` makes the call in that tier."""
        device, changed = current_gpu(), None
        self.calls += 1
        for replay in self._replays:
            if replay.device != device:
                continue
            if isinstance(found := replay.guards.check(function, args, kwargs), list):
                return self._replayed(replay, found, deferred)
            changed = changed or found
        oldest = self.calls - MAX_REPLAYS
        self._replays = tuple(x for x in self._replays if x.is_repeated or x.first_call > oldest)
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
        self._replays = (proved, *self._replays[: MAX_REPLAYS - 1])
        return result

    def _proved(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Replay | None:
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

    def _replayed(self, replay: Replay, found: list[Any], deferred: Callable[[], Any]) -> Any:
        replay.is_repeated = True
        if self._replays[:1] != (replay,):
            self._replays = (replay, *(x for x in self._replays if x is not replay))
        if isinstance(outputs := replay.outputs(found, self._budget), str):
            self.blocker = outputs
            return self._deferred(deferred)
        self.blocker, self._misses = None, 0
        return replay.finish(found, outputs)

    def _deferred(self, deferred: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        try:
            return deferred()
        finally:
            self._dry_seconds -= (time.perf_counter() - start) * _DRY_SHARE


def _is_better_fused(graph: Graph) -> bool:
    return sum(x.nbytes for x in graph.outputs.values()) > _BYTES_PER_NODE * len(graph.nodes)
