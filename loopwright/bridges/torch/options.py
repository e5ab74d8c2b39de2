"""Checks the `mode` and `options` arguments of `torch.compile`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from loopwright.autotune.database.records import LogPath
from loopwright.errors import LoopwrightError
from loopwright.target import Target

# The seconds of tuning that each of PyTorch's modes stands for.
_MODES = {"default": 0, "reduce-overhead": 0, "max-autotune": 60, "max-autotune-no-cudagraphs": 60}


@dataclass(frozen=True)
class Options:
    """The back end's options, which `backend` describes."""

    target: Target | str | None = None
    log: LogPath = None
    threads: int | None = None
    exact: bool = True
    freeze: bool = False
    tune: float = 0

    @staticmethod
    def of(mode: str | None, given: Mapping[str, Any] | None) -> Options:
        if (mode := mode or "default") not in _MODES:
            raise LoopwrightError(f"unknown mode {mode!r}. Use one of: {', '.join(_MODES)}.")
        names = [field.name for field in fields(Options)]
        if unknown := [name for name in given or {} if name not in names]:
            raise LoopwrightError(f"unknown option {unknown[0]!r}. Use any of: {', '.join(names)}.")
        return Options(**{"tune": _MODES[mode], **(given or {})})

    def __post_init__(self) -> None:
        is_count = type(self.threads) is int and self.threads > 0
        is_time = type(self.tune) in (int, float) and 0 <= self.tune < math.inf
        for name, is_valid, wanted in (
            ("log", isinstance(self.log, str | os.PathLike | None), "a path"),
            ("threads", self.threads is None or is_count, "a positive integer"),
            ("exact", isinstance(self.exact, bool), "True or False"),
            ("freeze", isinstance(self.freeze, bool), "True or False"),
            ("tune", is_time, "a number of seconds"),
        ):
            if not is_valid:
                got = getattr(self, name)
                raise LoopwrightError(f"the option {name} must be {wanted}, got {got!r}.")
