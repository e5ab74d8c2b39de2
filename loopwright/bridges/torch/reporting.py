"""Counts what the back end compiled and what stayed in PyTorch, for `report`."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.utils import counters


@dataclass(frozen=True, repr=False)
class Report:
    """What the back end compiled, and what stayed in PyTorch. It prints as a summary.

    A graph counts once, or once for each set of frozen weights that it was compiled for.
    """

    subgraphs: int = 0
    """How many native functions were made."""
    operators: int = 0
    """How many ATen operators are inside them."""
    fallbacks: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """For each operator that stayed in PyTorch, how many times it did so for each reason."""
    uncaptured: Mapping[str, int] = field(default_factory=dict)
    """For each reason, how often Dynamo left code out of its graphs, so that it ran eagerly.

    Dynamo counts these for the whole process, whatever the back end.
    """

    def __repr__(self) -> str:
        rows = [
            f"  {name} ({count}): {reason}"
            for name, reasons in sorted(self.fallbacks.items())
            for reason, count in reasons.items()
        ]
        left = sum(sum(reasons.values()) for reasons in self.fallbacks.values())
        done = f"{_count(self.operators, 'operator')} in {_count(self.subgraphs, 'subgraph')}"
        ending = f"{left} stayed in PyTorch:" if left else "None stayed in PyTorch."
        if self.uncaptured:
            ending = ending if left else ""
            rows.append("Dynamo left code out of its graphs, and PyTorch runs that eagerly:")
            rows += [f"  {reason} ({count})" for reason, count in self.uncaptured.items()]
        elif not left and not self.operators:
            ending = "Whatever ran, ran in PyTorch."
        return "\n".join([f"Loopwright compiled {done}. {ending}".rstrip(), *rows])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


_lock = threading.Lock()
_totals: Counter[str] = Counter()
_fallbacks: dict[str, Counter[str]] = {}
_reported_breaks: Counter[str] = Counter()  # Dynamo's counts at the last clearing


def record(subgraphs: int, operators: int, fallbacks: Iterable[tuple[Any, str]]) -> None:
    """Adds to the counts. `fallbacks` has each operator that stayed in PyTorch, and why."""
    with _lock:
        _totals.update(subgraphs=subgraphs, operators=operators)
        for target, reason in fallbacks:
            _fallbacks.setdefault(_name(target), Counter())[reason] += 1


def _name(target: Any) -> str:
    is_operator = isinstance(target, torch._ops.OpOverload)
    return str(target).removesuffix(".default") if is_operator else str(target.__name__)


def report(clear: bool = False) -> Report:
    """Returns what the back end has done in this process. `clear` then resets the counts."""
    with _lock:
        fallbacks = {name: dict(reasons) for name, reasons in _fallbacks.items()}
        # Dynamo files a skipped function under either key.
        breaks = Counter(counters["graph_break"]) | Counter(counters["unimplemented"])
        uncaptured: Counter[str] = Counter()
        for message, count in (breaks - _reported_breaks).items():
            uncaptured[message.partition("\n")[0]] += count
        made = Report(_totals["subgraphs"], _totals["operators"], fallbacks, dict(uncaptured))
        if clear:
            _totals.clear()
            _fallbacks.clear()
            _reported_breaks.clear()
            _reported_breaks.update(breaks)
    return made
